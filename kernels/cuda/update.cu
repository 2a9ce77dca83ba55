// W −= shrink·W + size·s·G. Bytes per element: 12 in fp32, 6 in bf16, and 6 or 4 with int8 weights.
#include "kernels/cuda/common/weights.cuh"
#include "kernels/math/adam.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// A task is a tile in which each warp has a row.
constexpr int kTileCols = 4 * kRunLength;

template <class Format>
struct UpdateTasks {
  static std::int64_t count(const UpdateJob& job) {
    return ceil_div(job.shard.rows, kWarps) * ceil_div(job.shard.cols, kTileCols);
  }

  static SLIMSTEP_INLINE void run(const UpdateJob& job, std::int64_t task) {
    const std::int64_t tiles_across = ceil_div(job.shard.cols, kTileCols);
    const std::int64_t row = task / tiles_across * kWarps + warp_index();
    if (row >= job.shard.rows || *job.skipped != 0) return;
    const Range cols(task % tiles_across, kTileCols, job.shard.cols);
    const std::int64_t row_start = row * job.shard.cols;
    const StepScalars step = job.scalars();
    const bool by_column = job.scales != nullptr && job.side == Side::Left;
    const float row_scale = job.scales != nullptr && !by_column ? job.scales[row] : 1.0F;
    for (std::int64_t run = cols.begin; run < cols.end; run += kRunLength) {
      const Slice slice(row_start + run, row_start + cols.end, stride_for(job.shard.cols));
      const Slice in_row = slice.from(row_start);
      const Pack<Bits> raw_direction = fetch(job.direction, slice);
      const Format weights(job.weights, slice,
                           row * ceil_div(job.shard.cols, kRunLength) + run / kRunLength);
      const Pack<float> scale =
          by_column ? load(job.scales, in_row) : pack_of([&](int /*i*/) { return row_scale; });
      const Pack<float> direction = widen(raw_direction, job.direction.dtype);
      const Pack<float> w = weights.values();

      weights.write(pack_of([&](int i) { return stepped(w[i], scale[i] * direction[i], step); }),
                    Positions(job.shard, row, in_row).all());
    }
  }
};

}  // namespace

void update(std::span<const UpdateJob> jobs, const Queue& queue) {
  for_each_format<UpdateTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

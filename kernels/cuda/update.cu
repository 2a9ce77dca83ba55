// W −= shrink·W + size·s·G. Bytes per element: 12 in fp32, 6 in bf16, and 6 or 4 with int8 weights.
#include "kernels/cuda/common/cases.cuh"
#include "kernels/math/adam.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// A task is a tile in which each warp has a row.
constexpr int kTileCols = 8 * kRunLength;

template <class Case>
struct UpdateTasks {
  using Format = typename Case::Format;
  static constexpr int kRunsAtOnce = Case::kInFlight / 2;

  struct Fetched {
    Slice in_row;
    Pack<Bits> direction;
    Format weights;
  };

  static bool serves(const UpdateJob& job) {
    const float* column_scales = job.side == Side::Left ? job.scales : nullptr;
    return fit<Case>(job.weights, job.direction, job.shard.cols, column_scales);
  }

  static std::int64_t count(const UpdateJob& job) {
    return ceil_div(job.shard.rows, kWarps) * ceil_div(job.shard.cols, kTileCols);
  }

  static SLIMSTEP_INLINE void run(const UpdateJob& job, std::int64_t task) {
    const std::int64_t cols = job.shard.cols;
    const Tile tile(task, ceil_div(cols, kTileCols));
    const std::int64_t row = tile.down * kWarps + warp_index();
    if (row >= job.shard.rows || *job.skipped != 0) return;
    const Range part(tile.across, kTileCols, cols);
    const auto length = static_cast<int>(part.size());
    const std::int64_t first_run = row * ceil_div(cols, kRunLength) + part.begin / kRunLength;
    const Input& input = Case::known(job.direction);
    const Weights& stored = Case::known(job.weights);
    const StepScalars step = job.scalars();
    const bool by_column = job.scales != nullptr && job.side == Side::Left;
    const float row_scale = job.scales != nullptr && !by_column ? job.scales[row] : 1.0F;
    SLIMSTEP_ROLLED
    for (int turn = 0; turn * kRunLength < length; turn += kRunsAtOnce) {
      auto left = [&](int k) { return length - (turn + k) * kRunLength; };
      in_flight<kRunsAtOnce>(
          [&](int k) -> Fetched {
            const Slice in_row = Case::slice(part.end - left(k), left(k), cols);
            const Slice slice = in_row.from(-row * cols);
            return {
                in_row, fetch(input, slice), {stored, slice, first_run + turn + k, left(k) > 0}};
          },
          [&](int k, const Fetched& it) {
            if (k > 0 && left(k) <= 0) return;
            const Pack<float> scale = by_column ? load(job.scales, it.in_row)
                                                : pack_of([&](int /*i*/) { return row_scale; });
            const Pack<float> direction = widen(it.direction, input.dtype);
            const Pack<float> w = it.weights.values();
            it.weights.write(
                pack_of([&](int i) { return stepped(w[i], scale[i] * direction[i], step); }),
                Positions(job.shard, row, it.in_row).all());
          });
    }
  }
};

}  // namespace

void update(std::span<const UpdateJob> jobs, const Queue& queue) {
  for_each_case<UpdateTasks, Bf16Case, OddBf16Case, Int8Case, AnyFloatCase, AnyInt8Case>(jobs,
                                                                                         queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Int8 weights as floats: a byte read and 2 or 4 written per element.
#include "kernels/cuda/common/weights.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// Each warp has a row.
struct DequantizeTasks {
  static std::int64_t count(const DequantizeJob& job) { return ceil_div(job.rows, kWarps); }

  static SLIMSTEP_INLINE void run(const DequantizeJob& job, std::int64_t task) {
    const std::int64_t row = task * kWarps + warp_index();
    if (row >= job.rows) return;
    const Runs runs(job.rows, job.cols);
    float sum = 0;
    for (std::int64_t k = 0; k < runs.per_row; ++k) {
      const Run run = runs.in_row(row, k);
      const Slice slice(run.begin, run.end, stride_for(job.cols));
      const Pack<float> w = ByteWeights(job.from, slice, run.index).values();
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) sum += i < slice.count ? w[i] * w[i] : 0.0F;
      if (job.out != nullptr)
        write_floats({job.out, job.dtype, /*stochastic=*/false}, slice, w, {});
    }
    if (job.squared_norms == nullptr) return;
    sum = sum_lanes(sum);
    if (lane_index() == 0) job.squared_norms[row] = sum;
  }
};

}  // namespace

void dequantize(std::span<const DequantizeJob> jobs, const Queue& queue) {
  for_each_task<DequantizeTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// APOLLO's scales from the channel norms: a few floats per channel, and one block per matrix.
#include "kernels/cuda/common/tasks.cuh"
#include "kernels/math/apollo.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

SLIMSTEP_INLINE NormTotals sum_totals(const ScalesJob& job) {
  NormTotals own{};
  for (std::int64_t i = thread_index(); i < job.channels; i += kThreads) {
    const double scale = channel_scale(job, job.direction_norms[i], job.input_norms[i]);
    own.input += job.input_norms[i];
    own.direction += job.direction_norms[i];
    own.gradient += job.gradient_norms[i];
    own.update += scale * scale * job.gradient_norms[i];
  }
  return {sum_block(own.input), sum_block(own.direction), sum_block(own.gradient),
          sum_block(own.update)};
}

struct ScalesTasks {
  static std::int64_t count(const ScalesJob& /*job*/) { return 1; }

  static SLIMSTEP_INLINE void run(const ScalesJob& job, std::int64_t /*task*/) {
    __shared__ float shared;
    if (*job.skipped != 0) return;
    if (job.sum_totals) {
      const NormTotals totals = sum_totals(job);
      if (thread_index() == 0) *job.totals = totals;
    }
    if (!job.write_scales) return;
    if (thread_index() == 0) shared = shared_scale(job, *job.totals);
    __syncthreads();
    for (std::int64_t i = thread_index(); i < job.channels; i += kThreads) {
      const float own =
          job.per_channel ? channel_scale(job, job.direction_norms[i], job.input_norms[i]) : 1.0F;
      job.scales[i] = own * shared;
    }
  }
};

}  // namespace

void scales(std::span<const ScalesJob> jobs, const Queue& queue) {
  for_each_task<ScalesTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

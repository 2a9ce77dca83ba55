// The conjugate direction's λ, from one read of G and D. Bytes per element: 8 in fp32, 4 in bf16.
#include "kernels/cuda/common/state.cuh"
#include "kernels/math/conjugate.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

struct PartTasks {
  static std::int64_t count(const ConjugateJob& job) {
    return job.sum_totals ? conjugate_parts(job) : 0;
  }

  static SLIMSTEP_INLINE void run(const ConjugateJob& job, std::int64_t part) {
    const Runs runs = Runs::of(job.shard, job.runs_by_row);
    const Range indices(part, kConjugateRuns, runs.count());
    const float clip = job.clip.value();
    ConjugateSums sums;
    const int stride = job.runs_by_row ? stride_for(job.shard.cols) : 1;
    for_each_run(runs, indices, stride, [&](Slice slice, std::int64_t run) {
      const Pack<Bits> raw_gradient = fetch(job.gradient, slice);
      const Pack<MomentPair> pairs = read(job.moments, slice, run);
      const Pack<float> g = widen(raw_gradient, job.gradient.dtype);
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) sums.add(pairs[i].first, g[i], clip);
    });
    const float overlap = sum_block(sums.overlap);
    const float distance = sum_block(sums.distance);
    const float gradient = sum_block(sums.gradient);
    if (thread_index() != 0) return;
    job.partials[2 * part] = overlap;
    job.partials[2 * part + 1] = distance;
    if (!(gradient <= kLargestSquare)) *job.skipped = 1;
  }
};

struct LambdaTasks {
  static std::int64_t count(const ConjugateJob& /*job*/) { return 1; }

  static SLIMSTEP_INLINE void run(const ConjugateJob& job, std::int64_t /*task*/) {
    if (job.sum_totals) {
      ConjugateTotals own{};
      for (std::int64_t part = thread_index(); part < conjugate_parts(job); part += kThreads) {
        own.overlap += job.partials[2 * part];
        own.distance += job.partials[2 * part + 1];
      }
      const ConjugateTotals totals{sum_block(own.overlap), sum_block(own.distance)};
      if (thread_index() == 0) *job.totals = totals;
    }
    if (job.write_lambda && thread_index() == 0) write_lambda(job);
  }
};

}  // namespace

void conjugate(std::span<const ConjugateJob> jobs, const Queue& queue) {
  for_each_task<PartTasks>(jobs, queue);
  for_each_task<LambdaTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

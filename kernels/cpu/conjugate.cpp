// The conjugate direction's λ, from one read of G and D. Bytes per element: 8 in fp32, 4 in bf16.
#include "kernels/math/conjugate.h"

#include "kernels/cpu/common/state.h"
#include "kernels/cpu/common/tasks.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

template <class Gradient>
void sum_part(const ConjugateJob job, const Gradient* gradient, std::int64_t part) {
  const Runs runs = Runs::of(job.shard, job.runs_by_row);
  const float clip = job.clip.value();
  ConjugateSums sums;
  for_each_run(runs, Range(part, kConjugateRuns, runs.count()), [&](Run run) SLIMSTEP_LAMBDA {
    read_run<false>(job.moments, run, [&](auto read) SLIMSTEP_LAMBDA {
      for_each_vector(0, run.size(), [&](std::int64_t j, auto lanes) SLIMSTEP_LAMBDA {
        sums.add(read(j, lanes).first, stream(gradient + run.begin + j, lanes), clip);
      });
    });
  });
  job.partials[2 * part] = sum_lanes(sums.overlap);
  job.partials[2 * part + 1] = sum_lanes(sums.distance);
  if (!(sum_lanes(sums.gradient) <= kLargestSquare)) raise_flag(job.skipped);
}

}  // namespace

void conjugate(std::span<const ConjugateJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const ConjugateJob& job) { return job.sum_totals ? conjugate_parts(job) : 0; },
      [](const ConjugateJob& job, std::int64_t part) {
        visit(job.gradient, [&](const auto* gradient) { sum_part(job, gradient, part); });
      });
  for (const ConjugateJob& job : jobs) {
    if (job.sum_totals) {
      ConjugateTotals totals{};
      for (std::int64_t part = 0; part < conjugate_parts(job); ++part) {
        totals.overlap += job.partials[2 * part];
        totals.distance += job.partials[2 * part + 1];
      }
      *job.totals = totals;
    }
    if (job.write_lambda) write_lambda(job);
  }
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

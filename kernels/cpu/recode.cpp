// Moments from one format to another: one read and one write of each.
#include "kernels/cpu/common/state.h"
#include "kernels/cpu/common/tasks.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

template <bool kBoth>
void recode_task(const RecodeJob job, Range task) {
  const Shard shard = Shard::whole(1, job.count);
  for_each_run(runs_of(job), task, [&](Run run) SLIMSTEP_LAMBDA {
    RunMoments pairs;
    read_run<kBoth>(job.from, run, [&](auto read) SLIMSTEP_LAMBDA { pairs.fill(run, read); });
    write_run<kBoth>(job.to, shard, run, pairs);
  });
}

}  // namespace

void recode(std::span<const RecodeJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const RecodeJob& job) { return ceil_div(runs_of(job).count(), kTaskRuns); },
      [](const RecodeJob& job, std::int64_t task) {
        const Range range(task, kTaskRuns, runs_of(job).count());
        if (job.from.second != nullptr) return recode_task<true>(job, range);
        recode_task<false>(job, range);
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

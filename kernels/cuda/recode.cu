// Moments from one format to another: one read and one write of each.
#include "kernels/cuda/common/state.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

struct RecodeTasks {
  static std::int64_t count(const RecodeJob& job) {
    return ceil_div(runs_of(job).count(), kTaskRuns);
  }

  static SLIMSTEP_INLINE void run(const RecodeJob& job, std::int64_t task) {
    const Runs runs = runs_of(job);
    const Shard shard{1, job.count, 1, job.count, 0, 0};
    const Range indices(task, kTaskRuns, runs.count());
    for_each_run(runs, indices, /*stride=*/1, [&](Slice slice, std::int64_t run) {
      write(job.to, Positions(shard, slice), slice, run, read(job.from, slice, run));
    });
  }
};

}  // namespace

void recode(std::span<const RecodeJob> jobs, const Queue& queue) {
  for_each_task<RecodeTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

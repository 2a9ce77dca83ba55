// Adam's moments on R, with the channel norms of R and N taken while a task is in cache.
// Bytes per element of R: 20 with fp32 state.
#include "kernels/cpu/common/advance.h"
#include "kernels/cpu/common/tasks.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

void squared_norms(const float* values, std::int64_t channels, std::int64_t rank, float* norms) {
  if (rank == 1) {
    return for_each_vector(0, channels, [&](std::int64_t i, auto lanes) {
      const Floats x = load(values + i, lanes);
      store(norms + i, x * x, lanes);
    });
  }
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    const float* row = values + channel * rank;
    Floats sum{};
    Floats other{};
    for_each_vector(0, rank, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
      add_square(sum, other, load(row + i, lanes));
    });
    norms[channel] = sum_lanes(sum + other);
  }
}

void moments_task(const MomentsJob job, Range channels) {
  const std::int64_t rank = job.shard.cols;
  const std::int64_t first = channels.begin * rank;
  // When only its norms are wanted, N stays in cache and is never written back to memory.
  const bool wants_norms = job.input_norms != nullptr;
  const Scratch scratch(wants_norms ? channels.size() * rank : kRunLength);
  float* directions = scratch.data();
  for_each_run(first, channels.end * rank, [&](Run run) SLIMSTEP_LAMBDA {
    RunMoments next;
    advance_run(job.moments, {job.values}, job.adam.clipped(job.clip), run, next,
                wants_norms ? directions + (run.begin - first) : directions);
    write_run(job.moments, job.shard, run, next);
    if (!wants_norms)
      __builtin_memcpy(job.values + run.begin, directions, sizeof(float) * run.size());
  });
  if (!wants_norms) return;
  squared_norms(job.values + first, channels.size(), rank, job.input_norms + channels.begin);
  squared_norms(directions, channels.size(), rank, job.direction_norms + channels.begin);
}

}  // namespace

void moments(std::span<const MomentsJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const MomentsJob& job) -> std::int64_t {
        if (*job.skipped != 0) return 0;
        return ceil_div(job.shard.rows, moments_task_channels(job.shard.cols));
      },
      [](const MomentsJob& job, std::int64_t task) {
        moments_task(job, Range(task, moments_task_channels(job.shard.cols), job.shard.rows));
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Adam's moments on R, with the channel norms of R and N taken while a task is in cache.
// Bytes per element of R: 24 with fp32 state.
#include "kernels/cuda/common/state.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// A channel goes to a thread if it is short, and to a warp otherwise.
SLIMSTEP_INLINE void squared_norms(const float* values, std::int64_t rank, Range channels,
                                   float* norms) {
  const int team = rank < kWarpSize / 2 ? 1 : kWarpSize;
  const int member = thread_index() % team;
  for (std::int64_t channel = channels.begin + thread_index() / team; channel < channels.end;
       channel += kThreads / team) {
    float sum = 0;
    for (std::int64_t j = member; j < rank; j += team) {
      const float x = values[channel * rank + j];
      sum += x * x;
    }
    if (team > 1) sum = sum_lanes(sum);
    if (member == 0) norms[channel] = sum;
  }
}

struct MomentsTasks {
  static std::int64_t count(const MomentsJob& job) {
    return ceil_div(job.shard.rows, moments_task_channels(job.shard.cols));
  }

  static SLIMSTEP_INLINE void run(const MomentsJob& job, std::int64_t task) {
    if (*job.skipped != 0) return;
    const std::int64_t rank = job.shard.cols;
    const Range channels(task, moments_task_channels(rank), job.shard.rows);
    if (job.input_norms != nullptr) {
      squared_norms(job.values, rank, channels, job.input_norms);
      __syncthreads();
    }
    const AdamScalars adam = job.adam.clipped(job.clip);
    for_each_run(channels.begin * rank, channels.end * rank, [&](Slice slice) {
      Pack<float> x = load(job.values, slice);
      const std::int64_t run = slice.index / kRunLength;
      Pack<MomentPair> pairs = read(job.moments, slice, run);
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) {
        x[i] = adam_direction(pairs[i], x[i], is_usable(x[i]), adam);
      }
      store(job.values, slice, x);
      write(job.moments, Positions(job.shard, slice), slice, run, pairs);
    });
    if (job.direction_norms != nullptr) {
      __syncthreads();
      squared_norms(job.values, rank, channels, job.direction_norms);
    }
  }
};

}  // namespace

void moments(std::span<const MomentsJob> jobs, const Queue& queue) {
  for_each_task<MomentsTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

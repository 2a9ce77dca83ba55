// Spreads the tasks of many jobs over the caller's threads.
#pragma once

#include "kernels/math/lanes.h"
#include "kernels/operations.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// About how many elements one task of a streaming kernel covers.
inline constexpr std::int64_t kTaskElements = 16384;
inline constexpr std::int64_t kTaskRuns = kTaskElements / kRunLength;

SLIMSTEP_INLINE std::int64_t task_rows(const Shard& shard) {
  return ceil_div(kTaskElements, greater<std::int64_t>(shard.cols, 1));
}

/// Calls `run(job, task)` for each of the `count(job)` tasks of each job.
template <class Job, class Count, class Run>
void for_each_task(std::span<const Job> jobs, const Queue& queue, Count count, Run run) {
  auto run_range = [&](std::int64_t begin, std::int64_t end) {
    std::int64_t first = 0;
    for (const Job& job : jobs) {
      const std::int64_t tasks = count(job);
      const std::int64_t last = lesser(end - first, tasks);
      for (std::int64_t task = greater<std::int64_t>(begin - first, 0); task < last; ++task)
        run(job, task);
      first += tasks;
    }
  };
  std::int64_t total = 0;
  for (const Job& job : jobs) total += count(job);
  if (total <= 1 || queue.parallel_for == nullptr) return run_range(0, total);
  queue.parallel_for(
      total,
      [](void* context, std::int64_t begin, std::int64_t end) {
        (*static_cast<decltype(run_range)*>(context))(begin, end);
      },
      &run_range);
}

/// A task's own floats, on the stack unless there are very many.
class Scratch {
 public:
  explicit Scratch(std::int64_t size) : data_(size <= kLocal ? local_ : new float[size]) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != local_) delete[] data_;
  }
  [[nodiscard]] float* data() const { return data_; }

 private:
  static constexpr std::int64_t kLocal = 33 * std::int64_t{1024};
  alignas(64) float local_[kLocal];
  float* data_;
};

/// Several threads may raise one flag.
SLIMSTEP_INLINE void raise_flag(float* flag) {
  float one = 1;
  __atomic_store(flag, &one, __ATOMIC_RELAXED);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

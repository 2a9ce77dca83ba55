// Runs the tasks of many jobs in one launch: a task is a block, and the jobs travel as its
// argument.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "kernels/math/lanes.h"
#include "kernels/operations.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
/// Caps a thread at 64 registers, which leaves at least half occupancy.
inline constexpr int kResidentBlocks = 4;

template <class Job>
struct Table {
  /// A sketch generates both its signs and its shifts.
  static constexpr int kCapacity = kTableCapacity * (std::is_same_v<Job, GenerateJob> ? 2 : 1);

  Job jobs[kCapacity];
  unsigned first_block[kCapacity];
  int size;
};

SLIMSTEP_INLINE int thread_index() { return static_cast<int>(threadIdx.x); }
SLIMSTEP_INLINE int lane_index() { return thread_index() % kWarpSize; }
SLIMSTEP_INLINE int warp_index() { return thread_index() / kWarpSize; }

// `__grid_constant__` lets the table be indexed where it lies, without a copy in local memory.
template <class Tasks, class Job>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    run_table(const __grid_constant__ Table<Job> table) {
  int job = 0;
  SLIMSTEP_UNROLL
  for (int stride = Table<Job>::kCapacity / 2; stride > 0; stride /= 2) {
    if (job + stride < table.size && table.first_block[job + stride] <= blockIdx.x) job += stride;
  }
  Tasks::run(table.jobs[job], blockIdx.x - table.first_block[job]);
}

/// Runs `Tasks::run(job, task)` in a block for each of the `Tasks::count(job)` tasks of each job.
template <class Tasks, class Job>
void for_each_task(std::span<const Job> jobs, const Queue& queue) {
  static_assert(sizeof(Table<Job>) <= 32764, "the limit on a kernel's arguments");
  constexpr std::int64_t kMostBlocks = 0x7FFFFFFF;
  Table<Job> table{};
  std::int64_t blocks = 0;
  auto flush = [&] {
    launch(run_table<Tasks, Job>, static_cast<unsigned>(blocks), kThreads, queue.stream, table);
    table.size = 0;
    blocks = 0;
  };
  for (const Job& job : jobs) {
    const std::int64_t count = Tasks::count(job);
    if (count == 0) continue;
    if (count > kMostBlocks) throw std::length_error("a tensor is too large for one CUDA grid");
    if (table.size == Table<Job>::kCapacity || blocks + count > kMostBlocks) flush();
    table.jobs[table.size] = job;
    table.first_block[table.size++] = static_cast<unsigned>(blocks);
    blocks += count;
  }
  if (blocks > 0) flush();
}

/// A task's place in a grid that is `width` tasks wide. A launch has fewer than 2³¹, which spares
/// a 64-bit division.
struct Tile {
  std::int64_t down, across;

  SLIMSTEP_INLINE Tile(std::int64_t task, std::int64_t width)
      : down(static_cast<unsigned>(task) / static_cast<unsigned>(width)),
        across(task - down * width) {}
};

/// The sum of `x` over the block, in one fixed order. Every thread must call it, and gets the sum.
template <class T>
SLIMSTEP_INLINE T sum_block(T x) {
  __shared__ T sums[kWarps];
  x = sum_lanes(x);
  if (lane_index() == 0) sums[warp_index()] = x;
  __syncthreads();
  T total = 0;
  SLIMSTEP_UNROLL
  for (const T sum : sums) total += sum;
  __syncthreads();
  return total;
}

/// The sum of `x` over the block's earlier threads. Every thread must call it, once in a task.
SLIMSTEP_INLINE int sum_before(int x) {
  __shared__ int sums[kWarps];
  int before = 0;
  SLIMSTEP_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int other = exchange(x, distance);
    if ((lane_index() & distance) != 0) before += other;
    x += other;
  }
  if (lane_index() == 0) sums[warp_index()] = x;
  __syncthreads();
  for (int warp = 0; warp < warp_index(); ++warp) before += sums[warp];
  return before;
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

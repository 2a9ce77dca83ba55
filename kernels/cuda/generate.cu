// Entries of P. Bound by arithmetic; writes 4 bytes an entry.
#include "kernels/cuda/common/tasks.cuh"
#include "kernels/math/random.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

constexpr int kTaskBlocks = kThreads / kRandomCounters;

struct GenerateTasks {
  static std::int64_t count(const GenerateJob& job) {
    return ceil_div(random_blocks(job), kTaskBlocks);
  }

  static SLIMSTEP_INLINE void run(const GenerateJob& job, std::int64_t task) {
    const int lane = thread_index() % kRandomCounters;
    const std::int64_t block =
        job.first / kRandomBlock + task * kTaskBlocks + thread_index() / kRandomCounters;
    const Words entries = random_entries(job, block, lane, normal_deviation(job));
    SLIMSTEP_UNROLL
    for (std::int64_t word = 0; word < kRandomWords; ++word) {
      const std::int64_t i = block * kRandomBlock + word * kRandomCounters + lane - job.first;
      if (i >= 0 && i < job.count) static_cast<Bits*>(job.out)[i] = entries.word[word];
    }
  }
};

}  // namespace

void generate(std::span<const GenerateJob> jobs, const Queue& queue) {
  for_each_task<GenerateTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

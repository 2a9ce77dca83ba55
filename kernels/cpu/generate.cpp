// Entries of P. Bound by arithmetic; writes 4 bytes an entry.
#include "kernels/cpu/common/access.h"
#include "kernels/cpu/common/tasks.h"
#include "kernels/math/random.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

constexpr std::int64_t kTaskBlocks = 64;

void generate_task(const GenerateJob job, Range blocks) {
  const float deviation = normal_deviation(job);
  auto* out = static_cast<std::uint32_t*>(job.out);
  for (std::int64_t index = blocks.begin; index < blocks.end; ++index) {
    const std::int64_t block = job.first / kRandomBlock + index;
    const std::int64_t start = block * kRandomBlock - job.first;
    const std::int64_t begin = greater<std::int64_t>(start, 0);
    const std::int64_t end = lesser(start + kRandomBlock, job.count);
    std::uint32_t edge[kRandomBlock];
    std::uint32_t* to = end - begin == kRandomBlock ? out + start : edge;
    for (std::uint32_t lane = 0; lane < kRandomCounters; lane += kLanes) {
      const Words entries = random_entries(job, block, lane + lane_indices(), deviation);
      for (std::int64_t word = 0; word < kRandomWords; ++word) {
        store_raw(to + word * kRandomCounters + lane, entries.word[word], kLanes);
      }
    }
    if (to == edge) __builtin_memcpy(out + begin, edge + (begin - start), 4 * (end - begin));
  }
}

}  // namespace

void generate(std::span<const GenerateJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const GenerateJob& job) { return ceil_div(random_blocks(job), kTaskBlocks); },
      [](const GenerateJob& job, std::int64_t task) {
        generate_task(job, Range(task, kTaskBlocks, random_blocks(job)));
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

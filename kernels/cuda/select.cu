// A pass of Radius's selection. Bytes per element: 12 in fp32, and 6 with 8-bit state.
#include "kernels/cuda/common/state.cuh"
#include "kernels/math/mask.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

static_assert(kThreads * kPack == kChunkLength && kThreads == kScoreBins && kPack == 8,
              "a thread has one byte of its block's chunk, and one bin");

SLIMSTEP_INLINE void add_to_histogram(const SelectJob& job, const Pack<Bits>& scores, int count) {
  __shared__ int bins[kScoreBins];
  bins[thread_index()] = 0;
  __syncthreads();
  SLIMSTEP_UNROLL
  for (int i = 0; i < kPack; ++i) {
    const Bits bin = bin_of(job, scores[i]);
    if (i < count && bin < kScoreBins) add_atomically(bins + bin, 1);
  }
  __syncthreads();
  if (bins[thread_index()] != 0) add_atomically(job.counts + thread_index(), bins[thread_index()]);
}

// One kernel for all passes, which must round each score alike.
struct SelectTasks {
  static std::int64_t count(const SelectJob& job) { return ceil_div(job.count, kChunkLength); }

  static SLIMSTEP_INLINE void run(const SelectJob& job, std::int64_t chunk) {
    const Slice slice(chunk * kChunkLength + std::int64_t{thread_index()} * kPack, job.count);
    const Pack<Bits> raw_weights = fetch(job.weights, slice);
    const Pack<MomentPair> pairs =
        read(job.moments, slice, lesser(slice.index, job.count - 1) / kRunLength);
    const Pack<float> weights = widen(raw_weights, job.weights.dtype);
    const Pack<Bits> scores = pack_of([&](int i) { return score_of(job, pairs[i], weights[i]); });
    if (job.pass == SelectJob::Pass::Histogram) return add_to_histogram(job, scores, slice.count);

    Bits above = 0;
    Bits ties = 0;
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (i < slice.count && scores[i] > job.floor) above |= 1U << i;
      if (i < slice.count && scores[i] == job.floor) ties |= 1U << i;
    }
    if (job.pass == SelectJob::Pass::Count) {
      const int above_count = sum_block(count_bits(above));
      const int tie_count = sum_block(count_bits(ties));
      if (thread_index() != 0) return;
      job.counts[2 * chunk] = above_count;
      job.counts[2 * chunk + 1] = tie_count;
      return;
    }
    std::int64_t room = job.counts[2 * chunk + 1] - sum_before(count_bits(ties));
    for (; room > 0 && ties != 0; --room, ties &= ties - 1) above |= ties & (0 - ties);
    if (slice.count > 0) job.bits[slice.index / 8] = static_cast<std::uint8_t>(above);
  }
};

}  // namespace

void select(std::span<const SelectJob> jobs, const Queue& queue) {
  for_each_task<SelectTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

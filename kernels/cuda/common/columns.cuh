// What the left reductions share: each warp sums whole rows of a strip one run wide.
#pragma once

#include "kernels/cuda/common/access.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {

static_assert(kThreads == kRunLength, "a block has one thread for each column of a strip");

/// A thread's sums over rows, for its 8 columns.
struct ColumnSums {
  Pack<float> squares{}, products{};

  SLIMSTEP_INLINE void add(const Pack<Bits>& raw, Dtype dtype, float factor) {
    const Pack<float> g = widen(raw, dtype);
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      squares[i] += g[i] * g[i];
      products[i] += g[i] * factor;
    }
  }
};

/// This thread's slice of `row`, which is empty if the row is not `present`.
SLIMSTEP_INLINE Slice strip_slice(const Shard& shard, Range strip, std::int64_t row, bool present) {
  const std::int64_t start = present ? row * shard.cols : 0;
  return {start + strip.begin, present ? start + strip.end : 0, stride_for(shard.cols)};
}

/// Adds the warps' sums in order, and writes one value for each column of the strip.
SLIMSTEP_INLINE void store_column_totals(const Pack<float>& own, const Shard& shard, Range strip,
                                         float* out) {
  alignas(16) __shared__ float sums[kWarps][kRunLength];
  stage(sums[warp_index()], stride_for(shard.cols), own);
  __syncthreads();
  float total = 0;
  SLIMSTEP_UNROLL
  for (const auto& warp : sums) total += warp[thread_index()];
  if (thread_index() < strip.size()) out[strip.begin + thread_index()] = total;
  __syncthreads();
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

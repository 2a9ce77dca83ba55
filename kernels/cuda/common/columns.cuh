// What the reductions share. On the left side, each warp sums whole rows of a strip one run wide.
#pragma once

#include "kernels/cuda/common/cases.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {

static_assert(kThreads == kRunLength, "a block has one thread for each column of a strip");

template <class Case>
bool fits_reduction(const ReduceJob& job) {
  return fit<Case>(job.gradient, job.shard.cols, job.side == Side::Right ? job.factors : nullptr);
}

struct FetchedRow {
  Pack<Bits> raw;
  float factor;
};

/// This thread's slice of `row`, or zeros if the row is not `present`.
SLIMSTEP_INLINE FetchedRow fetch_row(const ReduceJob& job, const Input& gradient, Slice in_row,
                                     std::int64_t row, bool present) {
  return {fetch(gradient, in_row.from(-row * job.shard.cols).only_if(present)),
          present && job.factors != nullptr ? job.factors[row] : 0.0F};
}

/// A thread's sums over rows, for its 8 columns.
struct ColumnSums {
  Pack<float> squares{}, products{};

  SLIMSTEP_INLINE void add(const FetchedRow& row, Dtype dtype) {
    const Pack<float> g = widen(row.raw, dtype);
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      squares[i] += g[i] * g[i];
      products[i] += g[i] * row.factor;
    }
  }
};

/// Adds the warps' sums in order, and writes one value for each column of the strip. `sums` is
/// shared memory for a run from each warp.
SLIMSTEP_INLINE void store_column_totals(const Pack<float>& own, const Shard& shard, Range strip,
                                         float* out, float* sums) {
  const int offset = warp_index() * kRunLength;
  stage(sums + offset, stride_for(shard.cols), own);
  __syncthreads();
  float total = 0;
  SLIMSTEP_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) total += sums[warp * kRunLength + thread_index()];
  if (thread_index() < strip.size()) out[strip.begin + thread_index()] = total;
  __syncthreads();
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Packing by a mask, and unpacking. Bytes per fp32 element at density 0.4: 10.5 and 5.7.
//
// A block sorts its chunk in shared memory, so that all accesses to global memory are coalesced.
#include "kernels/cuda/common/weights.cuh"
#include "kernels/math/mask.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// A thread's elements of a chunk, and where they go among the kept ones and among the others.
struct Share {
  Slice slice;
  Bits bits;
  int kept_before, left_before;

  SLIMSTEP_INLINE Share(const BitMask& mask, const Chunk& chunk)
      : slice(chunk.dense.begin + std::int64_t{thread_index()} * kPack, chunk.dense.end),
        bits(slice.count > 0 ? mask.bits[slice.index / 8] : 0),
        kept_before(sum_before(count_bits(bits))),
        left_before(thread_index() * kPack - kept_before) {}

  [[nodiscard]] SLIMSTEP_INLINE bool keeps(int i) const { return (bits >> i & 1U) != 0; }
};

// Packed arrays start anywhere, so they are moved an element at a time.
SLIMSTEP_INLINE float load_one(const Input& input, std::int64_t index) {
  if (input.dtype == Dtype::F32) return static_cast<const float*>(input.data)[index];
  const Bits code = static_cast<const std::uint16_t*>(input.data)[index];
  return input.dtype == Dtype::BF16 ? from_bf16(code) : from_f16(code);
}

SLIMSTEP_INLINE void store_one(const Weights& out, std::int64_t index, float x) {
  if (out.dtype == Dtype::F32) {
    static_cast<float*>(out.data)[index] = x;
  } else {
    static_cast<std::uint16_t*>(out.data)[index] =
        static_cast<std::uint16_t>(encode_weight(x, out.dtype, /*stochastic=*/false, 0));
  }
}

struct PackTasks {
  static std::int64_t count(const PackJob& job) { return ceil_div(job.mask.count, kChunkLength); }

  static SLIMSTEP_INLINE void run(const PackJob& job, std::int64_t index) {
    __shared__ float sorted[kChunkLength];
    const Chunk chunk(job.mask, index);
    Share share(job.mask, chunk);
    const Pack<float> g = widen(fetch(job.gradient, share.slice), job.gradient.dtype);
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      sorted[share.keeps(i) ? share.kept_before++ : chunk.kept + share.left_before++] = g[i];
    }
    __syncthreads();
    for (int i = thread_index(); i < chunk.kept; i += kThreads) {
      store_one(job.packed, chunk.packed_start + i, job.scale * sorted[i]);
    }
    float* residual = job.residual + chunk.residual_start;
    for (int i = thread_index(); i < chunk.left_out; i += kThreads) {
      residual[i] = with_left_out(residual[i], sorted[chunk.kept + i]);
    }
  }
};

struct UnpackTasks {
  static std::int64_t count(const UnpackJob& job) { return ceil_div(job.mask.count, kChunkLength); }

  static SLIMSTEP_INLINE void run(const UnpackJob& job, std::int64_t index) {
    __shared__ float values[kChunkLength];
    const Chunk chunk(job.mask, index);
    Share share(job.mask, chunk);
    const bool adds_residual = job.residual != nullptr;
    for (int i = thread_index(); i < (adds_residual ? chunk.left_out : chunk.kept); i += kThreads) {
      values[i] = adds_residual ? job.residual[chunk.residual_start + i]
                                : load_one(job.packed, chunk.packed_start + i);
    }
    __syncthreads();
    Pack<float> g{};
    if (adds_residual) g = FloatWeights(job.gradient, share.slice, 0).values();
    int next = adds_residual ? share.left_before : share.kept_before;
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (i < share.slice.count && share.keeps(i) != adds_residual) g[i] += values[next++];
    }
    write_floats(job.gradient, share.slice, g, {});
  }
};

}  // namespace

void pack(std::span<const PackJob> jobs, const Queue& queue) {
  for_each_task<PackTasks>(jobs, queue);
}

void unpack(std::span<const UnpackJob> jobs, const Queue& queue) {
  for_each_task<UnpackTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

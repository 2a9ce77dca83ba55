// The types that math/ is written in: a vector on a CPU, and one number in a CUDA thread.
#pragma once

#ifdef SLIMSTEP_CUDA_LANES
#include "kernels/cuda/common/lanes.cuh"
#else
#include "kernels/cpu/common/lanes.h"
#endif
#include "kernels/partition.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr std::uint32_t kSignBit = 0x80000000U;

// Subtracting zero broadcasts and, unlike adding it, compiles to nothing more.
SLIMSTEP_INLINE Floats splat(float x) { return x - Floats{}; }
SLIMSTEP_INLINE Bits splat(std::uint32_t x) { return x - Bits{}; }
/// x, negated where `source` has its sign set.
SLIMSTEP_INLINE Floats with_sign_of(Floats x, Floats source) {
  return as_floats(as_bits(x) ^ (as_bits(source) & kSignBit));
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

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
SLIMSTEP_INLINE Floats magnitude(Floats x) { return as_floats(as_bits(x) & ~kSignBit); }
SLIMSTEP_INLINE Floats with_sign_of(Floats positive, Floats source) {
  return as_floats(as_bits(positive) | (as_bits(source) & kSignBit));
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// In a CUDA thread, the "vectors" of math/ are single numbers.
#pragma once

#include "kernels/cuda/common/runtime.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {

using Floats = float;
using Doubles = double;
using Bits = std::uint32_t;
using Mask = bool;

struct WideProduct {
  Bits high, low;
};

SLIMSTEP_INLINE Bits as_bits(float x) { return __float_as_uint(x); }
SLIMSTEP_INLINE float as_floats(Bits x) { return __uint_as_float(x); }
SLIMSTEP_INLINE float to_floats(Bits x) { return static_cast<float>(static_cast<std::int32_t>(x)); }
SLIMSTEP_INLINE float rounded_to_floats(double x) { return static_cast<float>(x); }
SLIMSTEP_INLINE Bits truncated(float x) { return static_cast<Bits>(static_cast<std::int32_t>(x)); }
SLIMSTEP_INLINE Bits scalar_bits(float x) { return as_bits(x); }
SLIMSTEP_INLINE float scalar_float(Bits x) { return as_floats(x); }
SLIMSTEP_INLINE float square_root(float x) { return sqrtf(x); }

SLIMSTEP_INLINE float magnitude(float x) { return fabsf(x); }
SLIMSTEP_INLINE float larger_of(float a, float b) { return fmaxf(a, b); }
SLIMSTEP_INLINE Bits zero_with(Bits x, Bits source) { return source == 0 ? 0 : x; }

/// Only the low byte counts. Beside this number a float's last place is 1, so the addition rounds.
SLIMSTEP_INLINE Bits nearest_byte(float x) { return as_bits(x + 0x1.8p23F); }

SLIMSTEP_INLINE WideProduct multiply_wide(Bits a, Bits b) {
  const std::uint64_t product = static_cast<std::uint64_t>(a) * b;
  return {static_cast<Bits>(product >> 32), static_cast<Bits>(product)};
}

/// Combines the warp's values as a tree, in one fixed order. Every lane gets the result.
template <class T, class Combine>
SLIMSTEP_INLINE T across_lanes(T x, Combine combine) {
  SLIMSTEP_UNROLL
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    x = combine(x, exchange(x, distance));
  }
  return x;
}

SLIMSTEP_INLINE float most_of_lanes(float x) {
  return across_lanes(x, [](float a, float b) { return fmaxf(a, b); });
}

template <class T>
SLIMSTEP_INLINE T sum_lanes(T x) {
  return across_lanes(x, [](T a, T b) { return a + b; });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Rounding noise, and the 16-bit float formats.
#pragma once

#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// 32 bits of noise for the element at `position`, the low word of its global index.
/// The seed is fresh and uniform at each step and this is a bijection of it, so every element's
/// noise is exactly uniform. The hash only has to decorrelate neighbours, and can be this cheap.
class Noise {
 public:
  SLIMSTEP_INLINE Noise(Bits position, std::uint32_t seed) : state_(position * kStride + seed) {}
  [[nodiscard]] SLIMSTEP_INLINE Bits bits() const {
    return (state_ ^ (state_ >> 15)) * 0x846CA68BU;
  }
  SLIMSTEP_INLINE void advance(std::uint32_t elements) { state_ += elements * kStride; }

 private:
  static constexpr std::uint32_t kStride = 0x9E3779B1U;
  Bits state_;
};

SLIMSTEP_INLINE Bits rounding_noise(Bits position, std::uint32_t seed) {
  return Noise(position, seed).bits();
}

SLIMSTEP_INLINE Floats from_bf16(Bits code) { return as_floats(code << 16); }

/// Rounds the magnitude up with probability equal to the dropped fraction, given 16 noise bits.
SLIMSTEP_INLINE Bits finite_to_bf16(Floats x, Bits noise) { return (as_bits(x) + noise) >> 16; }

/// The noise that makes `finite_to_bf16` round to nearest, ties to even.
SLIMSTEP_INLINE Bits nearest_bf16_noise(Floats x) { return 0x7FFFU + ((as_bits(x) >> 16) & 1U); }

/// The code is the result's high half.
SLIMSTEP_INLINE Bits bf16_above(Floats x, Bits noise) {
  // The carry out of a NaN's mantissa would turn it into a zero.
  return x == x ? as_bits(x) + noise : splat(0x7FC00000U);
}

#ifndef SLIMSTEP_HARDWARE_F16
SLIMSTEP_INLINE Floats from_f16(Bits code) {
  const Bits size = code & 0x7FFFU;
  const Floats subnormal = to_floats(size) * 0x1p-24F;
  const Bits bias = size >= 0x7C00U ? splat(224U << 23) : splat(112U << 23);
  const Floats value = size < 0x0400U ? subnormal : as_floats((size << 13) + bias);
  return with_sign_of(value, as_floats(code << 16));
}

SLIMSTEP_INLINE Bits nearest_f16(Floats x) {
  const Floats size = magnitude(x);
  const Bits bits = as_bits(size);
  // Beside 0.5, fp32's last place is fp16's subnormal step, so the addition does the rounding.
  const Bits subnormal = as_bits(size + 0.5F) - as_bits(splat(0.5F));
  const Bits normal = (bits - (112U << 23) + 0xFFFU + ((bits >> 13) & 1U)) >> 13;
  const Bits finite = size < 0x1p-14F ? subnormal : lesser(normal, splat(0x7C00U));
  return (x == x ? finite : splat(0x7E00U)) | ((as_bits(x) & kSignBit) >> 16);
}
#endif

/// Stochastic rounding from 16 noise bits. It never rounds a finite value up to infinity.
SLIMSTEP_INLINE Bits to_f16(Floats x, Bits noise) {
  const Floats size = magnitude(x);
  // Subnormals have the spacing of the first normal binade, so they are rounded up there.
  const Floats lift = size < 0x1p-14F ? splat(0x1p-14F) : Floats{};
  const Floats rounded = as_floats((as_bits(size + lift) + (noise >> 3)) & ~0x1FFFU) - lift;
  return nearest_f16(size < 65504.0F ? with_sign_of(rounded, x) : x);
}

SLIMSTEP_INLINE Bits bf16_weight_above(Floats x, bool stochastic, Bits noise) {
  return bf16_above(x, stochastic ? noise >> 16 : nearest_bf16_noise(x));
}

/// The code that a 16-bit weight is stored as.
SLIMSTEP_INLINE Bits encode_weight(Floats x, Dtype dtype, bool stochastic, Bits noise) {
  if (dtype == Dtype::BF16) return bf16_weight_above(x, stochastic, noise) >> 16;
  return stochastic ? to_f16(x, noise >> 16) : nearest_f16(x);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

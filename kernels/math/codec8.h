// 8-bit moments. A run of 256 elements has a byte per element for each moment, and three floats.
//
// M is its sign and the square root of its share of the run's largest. V is logarithmic between
// the run's own smallest and largest values, with code 0 kept for an exact zero. Both are rounded
// stochastically and without bias, so that V keeps decaying and M reaches zero.
#pragma once

#include "kernels/math/adam.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr float kLargestRoot = 127;
inline constexpr float kLargestSquared = kLargestRoot * kLargestRoot;
static_assert(kLargestSquared * (1 / kLargestSquared) == 1, "the largest M must decode exactly");

inline constexpr std::uint32_t kSecondSteps = 254;

/// The extremes of the moments seen so far. Those of V are bits, which order as the sizes do.
struct MomentRange {
  Floats first_most{};
  Bits second_most{};
  Bits second_least_less_one = ~Bits{};  ///< A zero wraps round to the top, and so never counts.

  SLIMSTEP_INLINE void add(const MomentPair& pair) {
    first_most = larger_of(first_most, magnitude(pair.first));
    second_most = greater(second_most, as_bits(pair.second));
    second_least_less_one = lesser(second_least_less_one, as_bits(pair.second) - 1U);
  }
};

/// What a run's codes mean. A float's bits are a piecewise linear logarithm of it, so V's codes
/// are evenly spaced in bits, and need neither a table nor `exp`.
class Codebook {
 public:
  SLIMSTEP_INLINE explicit Codebook(const MomentScales& scales)
      : first_most_(scales.first_most),
        top_(scalar_bits(scales.second_most)),
        spacing_(spacing(top_, scalar_bits(scales.second_least))) {}

  /// Covers the lanes' ranges together. On a GPU the whole warp must call it.
  static SLIMSTEP_INLINE MomentScales scales_for(const MomentRange& range) {
    constexpr std::uint32_t kWidest = 32U << 23;  // a factor of 2^32
    const float first = scalar_float(most_of_lanes(as_bits(range.first_most)));
    const std::uint32_t top = most_of_lanes(range.second_most);
    std::uint32_t bottom = ~most_of_lanes(~range.second_least_less_one) + 1;
    if (top - bottom > kWidest) bottom = top - kWidest;
    // On a code exactly, so that encoding what was decoded gives the same codes and scales.
    bottom = greater(bottom, top - lesser(top, kSecondSteps * spacing(top, bottom)));
    // The reciprocal of a smaller M could overflow, and beside the least eps it is nothing.
    return {first < 1e-30F ? 0 : first, scalar_float(top), scalar_float(bottom)};
  }

  /// M's codes come sign-extended.
  [[nodiscard]] SLIMSTEP_INLINE MomentPair decode(const CodePair& codes) const {
    const MomentPair pair = decode_in_units(codes);
    return {pair.first * (1 / kLargestSquared) * first_most_, pair.second};
  }

  /// The same with M in `first_unit`s. Folding that into β1 spares two products an element.
  [[nodiscard]] SLIMSTEP_INLINE MomentPair decode_in_units(const CodePair& codes) const {
    const Floats root = to_floats(codes.first);
    const Bits second = codes.second * spacing_ + (top_ - (kSecondSteps + 1) * spacing_);
    return {root * magnitude(root), as_floats(zero_with(second, codes.second))};
  }

  [[nodiscard]] SLIMSTEP_INLINE float first_unit() const {
    return first_most_ * (1 / kLargestSquared);
  }

  [[nodiscard]] SLIMSTEP_INLINE CodePair encode(const MomentPair& pair, Bits noise) const {
    // With c within ±½, √(x + c² − ¼) + c rounds up with a chance that is linear in x, where √x + c
    // would be biased. c stays clear of ½, so that no rounding error takes the largest M up a code.
    // Here all is in shares of the largest code.
    const Floats c = to_floats(noise) * (0x1.FFEp-33F / kLargestRoot);
    const Floats share = magnitude(pair.first) * (first_most_ > 0 ? quotient(1, first_most_) : 0) +
                         (c * c - 0.25F / kLargestSquared);
    const Floats root = rough_root(positive_share(share)) + c;

    // The noise's low bits, as a number in [1, 2), count the steps from 1.
    const Bits bits = as_bits(pair.second);
    const Floats steps = to_floats(top_ - bits) * quotient(1, static_cast<float>(spacing_)) +
                         as_floats((noise & 0x7FFF80U) | 0x3F800000U);
    const Bits second = (kSecondSteps + 2) - saturated_byte(steps);
    return {nearest_byte(root * with_sign_of(splat(kLargestRoot), pair.first)),
            zero_with(second, bits)};
  }

 private:
  static SLIMSTEP_INLINE std::uint32_t spacing(std::uint32_t top, std::uint32_t bottom) {
    return greater((top - bottom) / kSecondSteps, 1U);
  }

  float first_most_;
  std::uint32_t top_, spacing_;
};

/// The noise that makes `Codebook::encode` round to nearest: both chances are a half.
inline constexpr std::uint32_t kNearestCodeNoise = 0x00400000U;

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Adam's arithmetic for one element.
#pragma once

#include "kernels/math/rounding.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

struct MomentPair {
  Floats first, second;
};

SLIMSTEP_INLINE Mask is_usable(Floats x) { return x * x <= kLargestSquare; }

SLIMSTEP_INLINE MomentPair advanced(const MomentPair& last, Floats x, const AdamScalars& adam) {
  return {adam.beta1 * last.first + adam.one_minus_beta1 * x,
          adam.beta2 * last.second + adam.one_minus_beta2 * (x * x)};
}

/// N
SLIMSTEP_INLINE Floats direction_of(const MomentPair& moments, const AdamScalars& adam) {
  return quotient(moments.first, square_root(moments.second) + adam.eps);
}

/// Advances the moments and returns N. Lanes that are not `usable` keep theirs, and give zero.
SLIMSTEP_INLINE Floats adam_direction(MomentPair& moments, Floats x, Mask usable,
                                      const AdamScalars& adam) {
  const MomentPair next = advanced(moments, x, adam);
  moments = {usable ? next.first : moments.first, usable ? next.second : moments.second};
  return usable ? direction_of(next, adam) : Floats{};
}

/// The two small terms are added first, so that the weight is rounded only once.
SLIMSTEP_INLINE Floats stepped(Floats weight, Floats direction, const StepScalars& step) {
  return weight - (step.shrink * weight + step.size * direction);
}

struct CodePair {
  Bits first, second;
};

SLIMSTEP_INLINE CodePair encode_bf16(const MomentPair& pair, bool stochastic, Bits noise) {
  if (!stochastic) {
    return {finite_to_bf16(pair.first, nearest_bf16_noise(pair.first)),
            finite_to_bf16(pair.second, nearest_bf16_noise(pair.second))};
  }
  return {finite_to_bf16(pair.first, noise & 0xFFFFU), finite_to_bf16(pair.second, noise >> 16)};
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Int8 weights. Each run of a row has 256 even levels, from its least value to its largest.
#pragma once

#include "kernels/math/rounding.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr float kTopLevel = 255;

SLIMSTEP_INLINE Floats level_value(Bits code, const AffineRange& range) {
  return to_floats(code) * range.scale + range.offset;
}

/// The levels that cover a run's new values.
class Levels {
 public:
  /// Takes each lane's extremes. On a GPU the whole warp must call it.
  SLIMSTEP_INLINE Levels(Floats least, Floats most)
      : least_(-most_of_lanes(-least)),
        span_(most_of_lanes(most) - least_),
        // The reciprocal of a smaller span could overflow, so such a run is taken as constant.
        density_(span_ > 1e-30F ? quotient(kTopLevel, span_) : 0) {}

  [[nodiscard]] SLIMSTEP_INLINE AffineRange range() const {
    return {span_ * (1 / kTopLevel), least_};
  }

  /// Rounds up with probability equal to the dropped fraction, or else to the nearest level.
  [[nodiscard]] SLIMSTEP_INLINE Bits encode(Floats x, bool stochastic, Bits noise) const {
    // The noise is read as signed, so it lies either side of the half that rounds to nearest.
    const Floats shift = to_floats(noise) * (stochastic ? 0x1p-32F : 0) + 0.5F;
    return saturated_byte((x - least_) * density_ + shift);
  }

 private:
  float least_, span_, density_;
};

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

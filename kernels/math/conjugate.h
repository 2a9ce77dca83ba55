// The arithmetic of the conjugate direction: the shortest vector between D and G.
#pragma once

#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// Sums of the differences themselves, since ‖G‖² − ⟨D, G⟩ would cancel where D is near G.
struct ConjugateSums {
  Floats overlap{}, distance{};
  Floats gradient{};  ///< ‖G‖², which only tells whether G is finite.

  SLIMSTEP_INLINE void add(Floats d, Floats g, float clip) {
    const Floats difference = g * clip - d;
    overlap += g * clip * difference;
    distance += difference * difference;
    gradient += g * g;
  }
};

SLIMSTEP_INLINE void write_lambda(const ConjugateJob& job) {
  const ConjugateTotals totals = *job.totals;
  const double lambda = totals.distance > 0 ? totals.overlap / totals.distance : 0;
  *job.lambda = static_cast<float>(lesser<double>(greater(lambda, 0.0), job.max_lambda));
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Adafactor's arithmetic (Shazeer and Stern 2018).
#pragma once

#include <cmath>

#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// The next moving average of a row's or a column's mean square.
SLIMSTEP_INLINE Floats next_mean_square(const AdafactorJob& job, Floats last, Floats mean_square) {
  const float clip = job.clip.value();
  return job.beta2 * last + job.one_minus_beta2 * (mean_square * clip * clip + job.eps);
}

/// The clipping of X goes with it.
SLIMSTEP_INLINE Floats column_factor(const AdafactorJob& job, Floats moment) {
  return job.clip.value() / square_root(moment);
}

/// X over the root of its factored second moment. In this order, a zero X gives zero even where
/// the product of the two factors would overflow.
SLIMSTEP_INLINE Floats normalized(Floats x, Floats row_factor, Floats col_factor) {
  return x * col_factor * row_factor;
}

/// Sets the step's size from the squared norms of the normalized update and of the weights.
SLIMSTEP_INLINE void write_step_size(const AdafactorJob& job, double update_norm,
                                     double weight_norm) {
  double lr = job.lr;
  if (job.weight_norms != nullptr) {
    const double weight_rms = sqrt(weight_norm / static_cast<double>(job.weight_count));
    lr *= greater<double>(job.least_weight_rms, weight_rms);
  }
  const double rms = sqrt(update_norm / static_cast<double>(job.shard.size()));
  *job.step = {static_cast<float>(lr / greater(rms / job.clip_threshold, 1.0)),
               static_cast<float>(lr * job.weight_decay)};
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

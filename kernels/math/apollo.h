// APOLLO's scales and its norm-growth limiter.
#pragma once

#include <cmath>

#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr float kNormEps = 1e-8F;
inline constexpr double kLargestGrowth = 1.01;

/// s = ‖N‖ / (‖R‖ + 1e-8), from the squared norms.
SLIMSTEP_INLINE Floats channel_scale(const ScalesJob& job, Floats direction_norm,
                                     Floats input_norm) {
  return square_root(direction_norm) / (square_root(input_norm) * job.clip.value() + kNormEps);
}

/// Advances the limiter. Returns the factor that all channels share, which with one scale for the
/// tensor includes that scale.
SLIMSTEP_INLINE float shared_scale(const ScalesJob& job, const NormTotals& totals) {
  const double clip = job.clip.value();
  const double input = clip * sqrt(totals.input) + kNormEps;
  double factor = job.before_limiter * clip;
  if (!job.per_channel) factor *= sqrt(totals.direction) / input;
  const double norm = factor * sqrt(job.per_channel ? totals.update : totals.gradient);
  // An idle matrix, such as an unused expert, goes on where it left off.
  if (job.limit && norm > 0) {
    const double last = *job.update_norm;
    const double gain = clip * sqrt(totals.gradient) / input;
    const double floor = job.floor * greater(lesser<double>(gain, job.most_floor_gain), 1.0);
    const double growth = norm / (greater(last, floor) + kNormEps);
    const double limit = last < 0 ? 1 : greater(growth, +kLargestGrowth) / kLargestGrowth;
    factor /= limit;
    *job.update_norm = static_cast<float>(lesser(norm / limit, 3e38));
  }
  return static_cast<float>(factor * job.after_limiter);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

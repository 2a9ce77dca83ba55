// The clipping factor, as `clip_grad_norm_` has it.
#pragma once

#include <cmath>

#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

SLIMSTEP_INLINE void add_term_and_clip(const ClipJob& job, double sum_of_squares) {
  const double term = sum_of_squares + (job.summed != nullptr ? *job.summed : 0);
  job.so_far->whole += term;
  // One bad gradient is skipped, and must not clip all the others to nothing.
  if (term * 0 == 0) job.so_far->finite += term;
  const double squared = job.is_exact ? job.so_far->whole : job.so_far->finite;
  double norm = sqrt(squared < 0 ? 0 : squared);
  if (job.least_norm != nullptr) norm = greater(*job.least_norm, norm);
  constexpr double kLeast = 1e-18;  // The kernels square it in fp32.
  const double factor = lesser(greater(job.max_norm / (norm + 1e-6), kLeast), 1.0);
  *job.factor = static_cast<float>(factor + norm * 0);  // 0·∞ is NaN.
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

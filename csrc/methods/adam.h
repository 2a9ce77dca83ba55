// Adam's moments and step size, which the projected methods share with AdamW.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

/// `exp_avg` and `exp_avg_sq`: of the parameter's shape, or of R's if it is projected.
Slots moment_slots(const Parameter& param);

kernels::AdamScalars adam_scalars(std::tuple<double, double> betas, double eps);
kernels::AdamScalars adam_scalars(const Parameter& param);

/// W −= η·scale·direction, and then W ×= 1 − lr·weight_decay.
kernels::StepScalars step_then_decay(const Parameter& param, double scale = 1);

/// The step of a parameter that a projected method does not project.
void plan_unprojected(const Matrix& matrix, Bucket& bucket);

/// η over lr.
double bias_correction(const Parameter& param);

}  // namespace slimstep::detail

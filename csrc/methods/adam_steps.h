// Adam's options and step sizes, which several rules share.
#pragma once

#include "csrc/formats/moments.h"

namespace slimstep::detail {

/// `lr`, `betas` and `eps`, and how the moments are stored.
void list_adam_options(Options& options, AdamFields& adam, OptionList& list);

kernels::AdamScalars adam_scalars(std::tuple<double, double> betas, double eps);

/// √(1 − β2^t)
double root_of_second_correction(const Param& param, double beta2);

/// η over lr.
double bias_correction(const Param& param, const AdamFields& adam);

/// η
double step_size(const Param& param, const AdamFields& adam);

/// W −= η·scale·direction, and then W ×= 1 − lr·weight_decay.
kernels::StepScalars step_then_decay(const Param& param, const AdamFields& adam, double scale = 1);

/// W ×= 1 − lr·weight_decay, and then W −= size·direction.
kernels::StepScalars decay_then_step(const Param& param, double size);

/// The moments and the weights in one pass.
kernels::AdamWJob elementwise_job(const Matrix& matrix, kernels::AdamScalars adam,
                                  kernels::StepScalars step);

/// By torch's convention: decay comes first, and eps is added after the bias correction.
void plan_adamw(const Matrix& matrix, const AdamFields& adam, Bucket& bucket);

/// The step of a parameter that a projected method does not project.
void plan_unprojected(const Matrix& matrix, const AdamFields& adam, Bucket& bucket);

}  // namespace slimstep::detail

// What a step does for the outliers of int8 weights, which the kernels do not see.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

/// Decays them as the codes are: by `on_device` if there is one, and else by lr·weight_decay.
void plan_outlier_decay(const Matrix& matrix, const kernels::StepScalars* on_device,
                        Bucket& bucket);

/// Now and then, takes the weights that have grown into outliers out of the codes.
void separate_outliers_if_due(const Parameter& param);

}  // namespace slimstep::detail

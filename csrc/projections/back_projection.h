#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

/// Plans W −= shrink·W + size·B, where B is `direction`, of R's shape, projected back.
/// `on_device`, if given, holds a `shrink` that an earlier kernel works out, in place of `step`'s.
void plan_back_projection(const Matrix& matrix, float* direction, kernels::StepScalars step,
                          const kernels::StepScalars* on_device, Bucket& bucket);

}  // namespace slimstep::detail

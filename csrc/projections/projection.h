// From G to R: where P comes from, and which kernel applies it.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

struct Projected {
  float* values;          ///< R, as channels × rank, or rank × rank if two-sided.
  float* gradient_norms;  ///< ‖G_c‖², of this shard alone.
};

/// Plans the reduce phase, which also raises the matrix's flag if G is not finite.
Projected plan_projection(const Matrix& matrix, Bucket& bucket);

/// An upper estimate of the workspace that one matrix takes, the same on every shard.
std::int64_t workspace_estimate(const Parameter& param);

/// The P on one side of the parameter's last step, for the whole of each matrix.
at::Tensor dense_projection(Parameter param, kernels::Side side);

}  // namespace slimstep::detail

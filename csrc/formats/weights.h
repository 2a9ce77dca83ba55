// The formats of weights, and which one a tensor is in.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

/// Null unless the tensor stands in for int8 weights.
const WeightFormat* int8_format(const at::Tensor& weights);

/// Collects what a tensor carries: its gradient, its name and its weights' format.
Param param_of(const at::Tensor& weights, std::int64_t position, const Options& options,
               State& state, const Placement* placement = nullptr);

/// Leaves the name on the tensor itself, so that it survives regrouping.
void set_parameter_name(const at::Tensor& param, const std::string& name);

/// The squared norm of each channel of floats. It raises the matrix's flag if they are not finite.
void plan_squared_norms(const Matrix& matrix, kernels::Input input, const kernels::Shard& shard,
                        kernels::Side side, float* norms, int stage, Bucket& bucket);

}  // namespace slimstep::detail

// Forms a linear layer's R from its input and its output's gradient, so that G never exists.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

/// output = input·Wᵀ + bias, or input·W + bias if the weight is stored transposed.
struct LinearCall {
  at::Tensor input, output;
  std::optional<at::Tensor> bias;
  bool is_transposed;
};

/// Gets R, and the parameter's step at the forward pass.
using Deliver = std::function<void(const at::Tensor&, std::int64_t)>;

/// The call's output in a new graph, whose backward pass gives the weight no gradient and calls
/// `deliver`. The parameter must have a stored basis.
at::Tensor with_projected_gradient(const Param& param, const LinearCall& call, Deliver deliver);

}  // namespace slimstep::detail

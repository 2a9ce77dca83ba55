#pragma once

#include <ATen/core/Tensor.h>

namespace slimstep::ops {

/// input·weightᵀ + bias, with gradients. The weight is decoded for each product and only its stored
/// form is saved. On a CPU that happens in fp32 tiles, which is also the fast way for 16-bit
/// weights where there are no instructions for them.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias);

/// What a backward pass saves of a weight: itself, or the tensors that it is stored in.
std::vector<at::Tensor> stored_parts(const at::Tensor& weight);

/// x·W or x·Wᵀ, for a matrix x and the `stored_parts` of W. It records no graph.
at::Tensor times_weight(const at::Tensor& x, at::TensorList parts, bool transposed);

}  // namespace slimstep::ops

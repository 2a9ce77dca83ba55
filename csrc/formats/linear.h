#pragma once

#include <ATen/core/Tensor.h>

namespace slimstep::ops {

/// input·weightᵀ + bias, with gradients. The weight is decoded for each product and only its stored
/// form is saved. On a CPU that happens in fp32 tiles, which is also the fast way for 16-bit
/// weights where there are no instructions for them.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias);

}  // namespace slimstep::ops

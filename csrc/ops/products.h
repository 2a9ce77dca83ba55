// Dense products, the one part of a step that goes to ATen.
#pragma once

#include "csrc/ops/device.h"
#include "csrc/ops/workspace.h"

namespace slimstep::ops {

/// The type in which `gradient`'s products take their operands: its own where a GPU can
/// accumulate that in fp32, and else fp32. On a CPU, ATen's 16-bit products are slow and round
/// early.
at::ScalarType operand_type(const at::Tensor& gradient);

/// `matrix` in `type`, converted into the workspace if it has another.
at::Tensor converted(const at::Tensor& matrix, at::ScalarType type, Workspace& workspace);

/// How many of a matrix's rows to take at once where it is handled in fp32 tiles.
std::int64_t tile_rows(std::int64_t rows, std::int64_t cols, const Device& device);

/// out (fp32) = a·b, for operands of one type.
void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b);

/// out (fp32) = gradient·basis, without a whole copy of `gradient`, which may be transposed.
void project(const at::Tensor& out, const at::Tensor& gradient, const at::Tensor& basis,
             const Device& device, Workspace& workspace);

}  // namespace slimstep::ops

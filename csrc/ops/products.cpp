#include "csrc/ops/products.h"

#include <ATen/ops/mm.h>

#include "kernels/partition.h"

namespace slimstep::ops {

at::ScalarType operand_type(const at::Tensor& gradient) {
  return has_mixed_products(gradient.device(), gradient.scalar_type()) ? gradient.scalar_type()
                                                                       : at::kFloat;
}

at::Tensor converted(const at::Tensor& matrix, at::ScalarType type, Workspace& workspace) {
  if (matrix.scalar_type() == type) return matrix;
  // A transposed matrix stays so, since copying across the grain is several times slower.
  if (matrix.stride(1) > matrix.stride(0)) {
    return workspace.take({matrix.size(1), matrix.size(0)}, type).t().copy_(matrix);
  }
  return workspace.take(matrix.sizes(), type).copy_(matrix);
}

std::int64_t tile_rows(std::int64_t rows, std::int64_t cols, const Device& device) {
  if (device.backend != nullptr && device.backend->has_launches) {
    // 256 MB. A renewal takes the whole of a 16-bit gradient in fp32, and so no less.
    constexpr std::int64_t kMostElements = 1 << 26;
    const std::int64_t tiles =
        std::max<std::int64_t>(kernels::ceil_div(rows * cols, kMostElements), 1);
    return kernels::ceil_div(rows, 16 * tiles) * 16;
  }
  // An eighth of a 16-bit matrix is a quarter of its bytes in fp32. The bounds keep products fast.
  return std::clamp<std::int64_t>((rows + 127) / 128 * 16, 32, 1024);
}

void multiply(at::Tensor out, const at::Tensor& a, const at::Tensor& b) {
  if (a.scalar_type() == at::kFloat) {
    at::mm_out(out, a, b);
  } else {
    at::mm_out(out, a, b, at::kFloat);
  }
}

void project(const at::Tensor& out, const at::Tensor& gradient, const at::Tensor& basis,
             const Device& device, Workspace& workspace) {
  const Workspace::Scope scope(workspace);
  const at::ScalarType type = operand_type(gradient);
  const at::Tensor factor = converted(basis, type, workspace);
  if (gradient.scalar_type() == type) return multiply(out, gradient, factor);
  const std::int64_t rows = gradient.size(0);
  const std::int64_t tile = tile_rows(rows, gradient.size(1), device);
  for (std::int64_t row = 0; row < rows; row += tile) {
    const Workspace::Scope tile_scope(workspace);
    multiply(out.slice(0, row, row + tile),
             converted(gradient.slice(0, row, row + tile), type, workspace), factor);
  }
}

}  // namespace slimstep::ops

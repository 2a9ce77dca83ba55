#include "csrc/ops/subspace.h"

#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/zeros.h>

namespace slimstep::ops {
namespace {

/// Eigenvectors of MᵀM. Squaring loses half the digits, so it is done in fp64, which leaves it as
/// accurate as an fp32 SVD, and faster. Tiles of rows avoid an fp64 copy of the whole.
at::Tensor gram_eigenvectors(const at::Tensor& matrix, std::int64_t rank) {
  constexpr std::int64_t kTileRows = 1024;
  const std::int64_t cols = matrix.size(1);
  const at::Tensor gram = at::zeros({cols, cols}, matrix.options().dtype(at::kDouble));
  for (std::int64_t row = 0; row < matrix.size(0); row += kTileRows) {
    const at::Tensor tile = matrix.slice(0, row, row + kTileRows).to(at::kDouble);
    gram.addmm_(tile.t(), tile);
  }
  return std::get<1>(at::linalg_eigh(gram)).slice(1, cols - rank).flip(1).to(at::kFloat);
}

}  // namespace

at::Tensor orthonormalized(const at::Tensor& columns) {
  return std::get<0>(at::linalg_qr(columns));
}

at::Tensor exact_subspace(const at::Tensor& matrix, std::int64_t rank) {
  if (matrix.size(0) >= matrix.size(1)) return gram_eigenvectors(matrix, rank);
  return orthonormalized(matrix.t().mm(gram_eigenvectors(matrix.t(), rank)));
}

at::Tensor randomized_subspace(const at::Tensor& matrix, std::int64_t rank,
                               const at::Tensor& start) {
  auto pass = [&](const at::Tensor& columns) { return matrix.t().mm(matrix.mm(columns)); };
  // The second pass's own leading vectors are the answer, which saves a product with the matrix.
  return exact_subspace(pass(orthonormalized(pass(start))).t(), rank);
}

std::int64_t subspace_bytes(std::int64_t rows, std::int64_t cols, std::int64_t width) {
  // eigh holds four fp64 squares: its input, its vectors and twice that as work space.
  if (width == 0) return 32 * std::min(rows, cols) * std::min(rows, cols);
  return 4 * width * (3 * cols + std::max(rows, 8 * width));
}

}  // namespace slimstep::ops

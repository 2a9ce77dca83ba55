// The leading singular vectors of a gradient. Only a renewal comes here; it may allocate and wait.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimstep::ops {

/// The top `rank` right singular vectors of an fp32 matrix, as columns, the largest first.
at::Tensor exact_subspace(const at::Tensor& matrix, std::int64_t rank);

/// The same by subspace iteration from `start`, random columns of which there are at least `rank`.
at::Tensor randomized_subspace(const at::Tensor& matrix, std::int64_t rank,
                               const at::Tensor& start);

/// About the most that either allocates, by the terms that grow with two sizes. `width` is the
/// number of random columns, and 0 for the exact way.
std::int64_t subspace_bytes(std::int64_t rows, std::int64_t cols, std::int64_t width);

/// Orthonormal columns that span the same space.
at::Tensor orthonormalized(const at::Tensor& columns);

}  // namespace slimstep::ops

// A matrix of int8 weights, and the float tensor that stands in for it.
#pragma once

#include "csrc/formats/outliers.h"
#include "csrc/ops/device.h"

namespace slimstep::ops {

struct Int8Matrix {
  at::Tensor codes;   ///< uint8, rows × cols. A stack's matrices lie one above the other.
  at::Tensor ranges;  ///< fp32, rows × runs × 2: a scale and an offset.
  Outliers outliers;

  static Int8Matrix zeros(std::int64_t rows, std::int64_t cols, at::Device device);

  /// Throws a ValueError unless the tensors' types and shapes fit each other.
  void check() const;

  /// The same, and that the outliers lie inside the matrix. It waits for a GPU.
  void check_stored() const;

  /// As the kernels take it, from `first_row` on.
  [[nodiscard]] kernels::Weights weights(std::int64_t first_row = 0) const;

  /// Rounds stochastically if there is a seed. Throws, and changes nothing, unless `values` are
  /// finite.
  void encode(const at::Tensor& values, std::optional<std::uint32_t> seed = std::nullopt) const;

  /// Moves the weights that have grown into outliers out of the codes.
  void separate_outliers() const;

  /// Fills `out`, which is contiguous, with the rows from `first_row` on.
  void decode_into(const at::Tensor& out, std::int64_t first_row = 0) const;

  [[nodiscard]] at::Tensor decoded(at::ScalarType type) const;

  /// Tells autograd that the weights have changed, since the kernels write through pointers.
  void bump_version() const { codes.unsafeGetTensorImpl()->bump_version(); }
};

/// `stand_in` reports a float type and the shape, takes the gradient, and holds no values.
void attach_int8(const at::Tensor& stand_in, const Int8Matrix& matrix);

/// Null unless the tensor stands in for int8 weights.
const Int8Matrix* int8_of(const at::Tensor& tensor);

}  // namespace slimstep::ops

// How a stored P is held: in 32, 16 or 4 bits.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

/// The basis on one side of one matrix. It has a row for each position that the side reduces,
/// on every rank that holds a part of the matrix.
struct Basis {
  const Layout& layout;
  const State& state;
  std::int64_t matrix;
  kernels::Side side;

  /// As a matrix, decoded into the workspace unless it is stored in `type`.
  at::Tensor read_whole(at::ScalarType type, const ops::Device& device,
                        ops::Workspace& workspace) const;

  /// The rows of it that this shard's positions have.
  at::Tensor read(at::ScalarType type, Bucket& bucket) const;

  void write(const at::Tensor& values) const;
};

/// The sides that have a basis: one, or with `proj_type="full"` left and right.
c10::SmallVector<kernels::Side, 2> basis_sides(const Layout& layout);

Option basis_bits_option(ProjectionFields& fields);
void list_basis_slots(const Param& param, Slots& slots);

}  // namespace slimstep::detail

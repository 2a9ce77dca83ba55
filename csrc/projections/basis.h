// How a stored P is held: in 32, 16 or 4 bits.
#pragma once

#include "csrc/engine/param.h"
#include "csrc/ops/device.h"
#include "csrc/ops/workspace.h"

namespace slimstep::detail {

/// How many renewals' cosines the state keeps for `lazy_renewal`.
inline constexpr std::int64_t kCosineWindow = 5;

/// The basis on one side of one matrix. It has a row for each position that the side reduces,
/// on every rank that holds a part of the matrix.
struct Basis {
  const Parameter& param;
  std::int64_t matrix;
  kernels::Side side;
};

/// The sides that have a basis: one, or with `proj_type="full"` left and right.
c10::SmallVector<kernels::Side, 2> basis_sides(const Layout& layout);

void add_basis_slots(const Layout& layout, Slots& slots);

/// The format that the state's basis is in, whatever the options say.
std::int64_t stored_basis_bits(const ParamState& state);

/// The basis as a matrix, decoded into the workspace unless it is stored in `type`.
at::Tensor read_whole_basis(const Basis& basis, at::ScalarType type, const ops::Device& device,
                            ops::Workspace& workspace);

/// The rows of it that this shard's positions have.
at::Tensor read_basis(const Basis& basis, at::ScalarType type, const ops::Device& device,
                      ops::Workspace& workspace);

void write_basis(const Basis& basis, const at::Tensor& values);

/// Copies one matrix's bases between two formats of a parameter's state.
void copy_bases(const Parameter& from, const Parameter& to, std::int64_t matrix);

}  // namespace slimstep::detail

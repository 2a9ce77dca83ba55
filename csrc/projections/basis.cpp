#include "csrc/projections/basis.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/cat.h>

#include "csrc/ops/products.h"
#include "kernels/partition.h"

namespace slimstep::detail {
namespace {

using kernels::kHalfRun;
using kernels::kRunLength;
using kernels::Side;

struct Members {
  at::Tensor ParamState::*values;
  at::Tensor ParamState::*ranges;
};

Members members_of(const Layout& layout, Side side) {
  if (side == layout.side) return {&ParamState::basis, &ParamState::basis_ranges};
  return {&ParamState::left_basis, &ParamState::left_basis_ranges};
}

/// Sixteen even levels between each group's least and largest value. It runs once per renewal.
void encode_4_bits(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& ranges) {
  const at::Tensor flat = values.reshape(-1);
  const std::int64_t padding = codes.size(0) * kRunLength - flat.numel();
  const at::Tensor groups =
      at::cat({flat, flat.slice(0, -1).expand(padding)}).view({-1, kRunLength});
  const auto [least, most] = at::aminmax(groups, 1, /*keepdim=*/true);
  const at::Tensor scale = most.sub(least).div(15);
  const at::Tensor levels = groups.sub(least).div_(scale.clamp_min(1e-30)).round_().clamp_(0, 15);
  codes.copy_(levels.slice(1, 0, kHalfRun).add(levels.slice(1, kHalfRun), 16));
  ranges.copy_(at::cat({scale, least}, 1));
}

}  // namespace

c10::SmallVector<Side, 2> basis_sides(const Layout& layout) {
  if (layout.two_sided) return {Side::Left, Side::Right};
  return {layout.side};
}

void add_basis_slots(const Layout& layout, Slots& slots) {
  for (const Side side : basis_sides(layout)) {
    const auto [values, ranges] = members_of(layout, side);
    const std::int64_t rows = layout.whole().reduced(side);
    if (layout.basis_bits == 4) {
      const std::int64_t groups = kernels::ceil_div(rows * layout.rank, kRunLength);
      slots.push_back({values, {layout.matrices, groups, kHalfRun}, at::kByte});
      slots.push_back({ranges, {layout.matrices, groups, 2}, at::kFloat});
    } else {
      slots.push_back({values,
                       {layout.matrices, rows, layout.rank},
                       layout.basis_bits == 32 ? at::kFloat : at::kBFloat16});
    }
  }
  slots.push_back({&ParamState::basis_stale, {layout.matrices}, at::kBool});
  slots.push_back({&ParamState::basis_cosines, {kCosineWindow}, at::kFloat, -1, Slot::Cut::Never});
}

std::int64_t stored_basis_bits(const ParamState& state) {
  if (state.basis_ranges.defined()) return 4;
  return state.basis.defined() && state.basis.scalar_type() == at::kBFloat16 ? 16 : 32;
}

at::Tensor read_whole_basis(const Basis& basis, at::ScalarType type, const ops::Device& device,
                            ops::Workspace& workspace) {
  const Layout& layout = basis.param.layout;
  const auto [values, ranges] = members_of(layout, basis.side);
  const at::Tensor stored = (basis.param.state->*values)[basis.matrix];
  if (layout.basis_bits != 4) return ops::converted(stored, type, workspace);
  const at::Tensor decoded =
      workspace.take({layout.whole().reduced(basis.side), layout.rank}, at::kFloat);
  device.run_one(&kernels::Backend::decode,
                 {.codes = stored.data_ptr<std::uint8_t>(),
                  .ranges = static_cast<kernels::AffineRange*>(
                      (basis.param.state->*ranges)[basis.matrix].data_ptr()),
                  .count = decoded.numel(),
                  .out = decoded.data_ptr<float>()});
  return ops::converted(decoded, type, workspace);
}

at::Tensor read_basis(const Basis& basis, at::ScalarType type, const ops::Device& device,
                      ops::Workspace& workspace) {
  const kernels::Shard& shard = basis.param.layout.shard;
  return read_whole_basis(basis, type, device, workspace)
      .narrow(0, shard.reduced_offset(basis.side), shard.reduced(basis.side));
}

void write_basis(const Basis& basis, const at::Tensor& values) {
  const Members members = members_of(basis.param.layout, basis.side);
  const at::Tensor stored = (basis.param.state->*members.values)[basis.matrix];
  if (basis.param.layout.basis_bits == 4) {
    encode_4_bits(values, stored, (basis.param.state->*members.ranges)[basis.matrix]);
  } else {
    stored.copy_(values);
  }
}

void copy_bases(const Parameter& from, const Parameter& to, std::int64_t matrix) {
  const ops::Device device = ops::Device::open(from.tensor.device());
  ops::Workspace workspace(device.id);
  for (const Side side : basis_sides(from.layout)) {
    write_basis({to, matrix, side},
                read_whole_basis({from, matrix, side}, at::kFloat, device, workspace));
  }
}

}  // namespace slimstep::detail

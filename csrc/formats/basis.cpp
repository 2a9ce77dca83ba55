#include "csrc/formats/basis.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/cat.h>

#include "csrc/formats/moments.h"
#include "csrc/ops/products.h"

namespace slimstep::detail {
namespace {

using kernels::kHalfRun;
using kernels::kRunLength;
using kernels::Side;

struct Names {
  std::string_view values, ranges;
};

Names names_of(const Layout& layout, Side side) {
  return side == layout.side ? Names{"basis", "basis_ranges"}
                             : Names{"left_basis", "left_basis_ranges"};
}

std::int64_t basis_bits_in(const State& state) {
  if (state.tensor("basis_ranges").defined()) return 4;
  const at::Tensor& basis = state.tensor("basis");
  return basis.defined() && basis.scalar_type() == at::kBFloat16 ? 16 : 32;
}

std::int64_t basis_bits_of(const Param& param) {
  return param.options->projection()->basis_bits.value_or(natural_bits(param));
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

void load_bases(const Param& param, const State& saved, State& state) {
  if (basis_bits_in(saved) == basis_bits_of(param)) return;
  State source;
  Slots before, after;
  before.as_in = &saved;
  list_basis_slots(param, before);
  list_basis_slots(param, after);
  for (const Slot& slot : before.tensors) {
    source.tensors.at(slot.name) =
        saved.tensor(slot.name).detach().to(param.device(), slot.type).contiguous();
  }
  for (const Slot& slot : after.tensors) state.tensors.at(slot.name) = slot.make(param.device());
  const ops::Device device = ops::Device::open(param.device());
  for (std::int64_t matrix = 0; matrix < param.layout.matrices; ++matrix) {
    for (const Side side : basis_sides(param.layout)) {
      ops::Workspace workspace(device.id);
      const Basis from{param.layout, source, matrix, side};
      Basis{param.layout, state, matrix, side}.write(
          from.read_whole(at::kFloat, device, workspace));
    }
  }
}

constexpr Conversion kBasisConversion{load_bases};

}  // namespace

c10::SmallVector<Side, 2> basis_sides(const Layout& layout) {
  if (layout.two_sided) return {Side::Left, Side::Right};
  return {layout.side};
}

Option basis_bits_option(ProjectionFields& fields) {
  const Allowed bits{"None, 32, 16 or 4", [](double x) { return x == 32 || x == 16 || x == 4; }};
  return {"basis_bits", &fields.basis_bits, bits, /*survives_loading=*/true};
}

void list_basis_slots(const Param& param, Slots& slots) {
  const Layout& layout = param.layout;
  const std::int64_t bits =
      slots.as_in != nullptr ? basis_bits_in(*slots.as_in) : basis_bits_of(param);
  auto add = [&](std::string_view name, std::int64_t rows, std::int64_t cols, at::ScalarType type) {
    slots.tensors.push_back({name, {layout.matrices, rows, cols}, type, layout.matrix_dims()});
  };
  for (const Side side : basis_sides(layout)) {
    const auto [values, ranges] = names_of(layout, side);
    const std::int64_t rows = layout.whole().reduced(side);
    if (bits == 4) {
      const std::int64_t groups = kernels::ceil_div(rows * layout.rank, kRunLength);
      add(values, groups, kHalfRun, at::kByte);
      add(ranges, groups, 2, at::kFloat);
    } else {
      add(values, rows, layout.rank, bits == 32 ? at::kFloat : at::kBFloat16);
    }
  }
  slots.conversions.push_back(&kBasisConversion);
}

at::Tensor Basis::read_whole(at::ScalarType type, const ops::Device& device,
                             ops::Workspace& workspace) const {
  const auto [values, ranges] = names_of(layout, side);
  const at::Tensor stored = state.tensor(values)[matrix];
  if (stored.is_floating_point()) return ops::converted(stored, type, workspace);
  const at::Tensor decoded =
      workspace.take({layout.whole().reduced(side), layout.rank}, at::kFloat);
  device.run_one(&kernels::Backend::decode,
                 {.codes = ops::element<std::uint8_t>(stored),
                  .ranges = ops::element<kernels::AffineRange>(state.tensor(ranges)[matrix]),
                  .count = decoded.numel(),
                  .out = ops::element<float>(decoded)});
  return ops::converted(decoded, type, workspace);
}

at::Tensor Basis::read(at::ScalarType type, Bucket& bucket) const {
  return read_whole(type, bucket.device, bucket.workspace)
      .narrow(0, layout.shard.reduced_offset(side), layout.shard.reduced(side));
}

void Basis::write(const at::Tensor& values) const {
  const Names names = names_of(layout, side);
  const at::Tensor stored = state.tensor(names.values)[matrix];
  if (!stored.is_floating_point())
    return encode_4_bits(values, stored, state.tensor(names.ranges)[matrix]);
  stored.copy_(values);
}

}  // namespace slimstep::detail

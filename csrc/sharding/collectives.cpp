#include "csrc/sharding/collectives.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/split_with_sizes_copy.h>

#include <map>

namespace slimstep::detail {
namespace {

struct Message {
  const Axis* axis = nullptr;
  std::vector<at::Tensor> parts;
  std::vector<std::int64_t> lengths;

  void send() const {
    if (parts.size() == 1) return axis->sum(parts.front());
    const at::Tensor joined = at::cat(parts);
    axis->sum(joined);
    at::split_with_sizes_copy_out(parts, joined, lengths);
  }
};

}  // namespace

void sum_over_ranks(std::span<const Partial> partials) {
  // Sorted, so that all ranks go through a mesh's axes, and through their groups, in one order.
  std::map<std::tuple<std::size_t, std::string_view, at::ScalarType>, Message> messages;
  for (const auto& [placement, over, values] : partials) {
    if (over.none() || values.numel() == 0) continue;
    const std::vector<Axis>& axes = placement->axes;
    for (std::size_t index = 0; index < axes.size(); ++index) {
      if (!over[index]) continue;
      Message& message = messages[{index, axes[index].group, values.scalar_type()}];
      message.axis = &axes[index];
      message.parts.push_back(values.view(-1));
      message.lengths.push_back(values.numel());
    }
  }
  for (const auto& entry : messages) entry.second.send();
}

std::optional<at::Tensor> gathered(const Placement& placement, const Cuts& cuts,
                                   at::IntArrayRef sizes, const at::Tensor& part) {
  if (cuts.empty()) return part;
  const Cut& last = cuts.back();
  Cuts earlier = cuts;
  earlier.pop_back();
  const std::int64_t total = block_of(sizes, earlier).sizes[last.dim];
  // Collectives want parts of one size, and the last ones may be short.
  at::Tensor sent = part.transpose(0, last.dim);
  at::DimVector padding(2 * part.dim(), 0);
  padding.back() = (total + last.parts - 1) / last.parts - sent.size(0);
  if (padding.back() > 0) sent = at::constant_pad_nd(sent, padding);
  const std::optional<at::Tensor> all = placement.axes[last.axis].gather(sent.contiguous());
  if (!all) return std::nullopt;
  return gathered(placement, earlier, sizes,
                  all->flatten(0, 1).narrow(0, 0, total).transpose(0, last.dim));
}

void broadcast(const Placement& placement, Axes over, const at::Tensor& values) {
  for (std::size_t index = 0; index < placement.axes.size(); ++index) {
    if (over[index] && is_first_on(placement, over.reset(index))) {
      placement.axes[index].broadcast(values);
    }
  }
}

bool is_first_on(const Placement& placement, Axes axes) {
  for (std::size_t index = 0; index < placement.axes.size(); ++index) {
    if (axes[index] && placement.axes[index].coordinate != 0) return false;
  }
  return true;
}

}  // namespace slimstep::detail

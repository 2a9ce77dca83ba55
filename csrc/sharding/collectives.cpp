#include "csrc/sharding/collectives.h"

#include <ATen/ops/cat.h>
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
  for (const auto& [layout, values, over] : partials) {
    if (layout->placement == nullptr || values.numel() == 0) continue;
    const std::vector<Axis>& axes = layout->placement->axes;
    for (std::size_t index = 0; index < axes.size(); ++index) {
      if ((layout->ranks_along(axes[index]) & over) == 0) continue;
      Message& message = messages[{index, axes[index].group, values.scalar_type()}];
      message.axis = &axes[index];
      message.parts.push_back(values.view(-1));
      message.lengths.push_back(values.numel());
    }
  }
  for (const auto& entry : messages) entry.second.send();
}

}  // namespace slimstep::detail

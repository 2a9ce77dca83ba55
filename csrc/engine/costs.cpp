#include "csrc/engine/report.h"

namespace slimstep::detail {
namespace {

/// Replaces each axis's collectives by ones that only count.
void count_bytes(Placement& placement, Costs& costs) {
  costs.summed = costs.sent_in_renewal = std::vector<std::int64_t>(placement.axes.size());
  for (std::size_t index = 0; index < placement.axes.size(); ++index) {
    Axis& axis = placement.axes[index];
    auto counter = [index](std::vector<std::int64_t>& totals) {
      return [index, &totals](const at::Tensor& it) {
        totals[index] += it.numel() * it.element_size();
      };
    };
    axis.sum = counter(costs.summed);
    axis.broadcast = counter(costs.sent_in_renewal);
    axis.gather = [&axis](const at::Tensor& part) {
      axis.broadcast(part);
      at::DimVector sizes(part.sizes());
      sizes.insert(sizes.begin(), axis.size);
      return part.new_empty(sizes);
    };
  }
}

}  // namespace

Costs costs_of(Param param) {
  TORCH_CHECK_VALUE(param.weights.is_meta(), "costs are predicted on the meta device");
  const at::NoGradGuard no_grad;
  Layout& layout = param.layout;
  Costs costs;
  std::optional<Placement> placement;
  if (layout.placement != nullptr) {
    layout.placement = &placement.emplace(*layout.placement);
    count_bytes(*placement, costs);
  }
  State state = make_state(param);
  state.step = 1;
  param.state = &state;
  costs.state = state_bytes(param);
  if (layout.matrices == 0) return costs;

  // One matrix stands for all of a stack.
  ops::Workspace workspace(at::kMeta);
  Bucket bucket(ops::Device::rehearsal(), workspace, placement.has_value());
  const at::Tensor gradients = param.weights.new_empty(param.weights.sizes());
  float skipped = 0;
  param.rule().plan({param, 0, param.weights, gradients, &skipped}, bucket);
  costs.in_bucket = layout.matrices * workspace.peak_bytes();
  bucket.run();
  costs.workspace = workspace.peak_bytes();
  costs.renewal = param.rule().rehearse_prepare(param);
  for (auto* totals : {&costs.summed, &costs.sent_in_renewal}) {
    for (std::int64_t& bytes : *totals) bytes *= layout.matrices;
  }
  const at::Tensor flags = workspace.view(&skipped, {layout.global_matrices});
  sum_over_ranks(std::array{layout.partial(flags, kOtherMatrices | kOtherParts)});
  return costs;
}

}  // namespace slimstep::detail

#include "csrc/sharding/resharding.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "csrc/engine/storage.h"

namespace slimstep::detail {
namespace {

Parameter without_codes(Parameter param) {
  if (param.layout.state_format == kernels::StateFormat::Int8) {
    param.layout.state_format = kernels::StateFormat::F32;
    param.layout.runs_by_row = false;
  }
  return param;
}

std::vector<std::int64_t> dims_followed(const Parameter& param, Slot::Cut cut) {
  const Layout& layout = param.layout;
  auto first_dims = [](std::int64_t count) {
    std::vector<std::int64_t> dims(count);
    std::iota(dims.begin(), dims.end(), 0);
    return dims;
  };
  if (cut == Slot::Cut::Never) return {};
  if (cut == Slot::Cut::Batches) return first_dims(param.tensor.dim() - 2);
  if (cut == Slot::Cut::Moments && !layout.projected()) return first_dims(param.tensor.dim());
  if (cut == Slot::Cut::Stack || layout.two_sided) return first_dims(layout.is_stack ? 1 : 0);
  const std::int64_t channels = layout.side == kernels::Side::Right ? 0 : 1;
  if (layout.is_stack) return {0, 1 + channels};
  return {channels};
}

}  // namespace

ParamState decoded_state(const Parameter& param, const ParamState& state) {
  return state.moment_scales.defined() ? converted_state(without_codes(param), state) : state;
}

std::vector<StateCut> cuts_of(const Parameter& param) {
  const Placement* placement = param.layout.placement;
  if (placement == nullptr) return {};
  const at::Tensor shape = at::empty(placement->sizes, param.tensor.options().device(at::kMeta));
  const Parameter whole{shape, param.position, param.settings, Layout(shape, *param.settings)};
  std::vector<StateCut> cuts;
  for (const Slot& slot : slots_of(without_codes(whole))) {
    cuts.push_back(
        {slot.name(), {slot.sizes.begin(), slot.sizes.end()}, dims_followed(whole, slot.cut)});
  }
  return cuts;
}

}  // namespace slimstep::detail

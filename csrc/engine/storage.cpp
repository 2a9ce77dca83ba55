#include "csrc/engine/storage.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/engine/rule.h"
#include "csrc/ops/memory.h"

namespace slimstep::detail {
namespace {

/// The numbers of a state that has had no step.
State initial_numbers(const Param& param, const Slots& slots) {
  State state;
  state.version = slots.version;
  state.method = param.rule().id;
  state.key = parameter_key(param.options->common.seed, param.name, param.position);
  state.step = state.skipped = state.consecutive_skips = 0;
  state.has_new_tensors = true;
  for (const NumberSlot& slot : slots.numbers) {
    if (slot.value != kAbsent) state.numbers.at(slot.name) = slot.value;
  }
  return state;
}

/// Returns whether the formats are those wanted.
bool check_numbers(const Param& param, const State& state, const Slots& slots) {
  const bool is_torchs = state.version == kAbsent && param.rule().takes_torch_state;
  TORCH_CHECK_VALUE(state.version <= kFormatVersion, "the state of ", param.describe(),
                    " has format version ", state.version, ", which is newer than this slimstep's ",
                    kFormatVersion, "; upgrade slimstep");
  TORCH_CHECK_VALUE(is_torchs ? state.step >= 0 : state.method == param.rule().id, "the state of ",
                    param.describe(), " is of another method: slimstep's ", param.rule().name,
                    " did not write it");
  if (is_torchs) return false;
  auto check_count = [&](std::string_view name, std::int64_t value) {
    TORCH_CHECK_VALUE(value >= 0, "the state of ", param.describe(), " lacks a valid '", name, "'");
  };
  state.for_each_number([&](std::string_view name, std::int64_t value) {
    if (value < 0 && state.numbers.find(name) == nullptr) check_count(name, value);
  });
  bool has_formats = state.version == slots.version;
  for (const auto& [name, kind, wanted] : slots.numbers) {
    const std::int64_t value = state.number(name);
    if (kind == NumberSlot::Counter) check_count(name, value);
    if (kind == NumberSlot::Counter || value == wanted) continue;
    TORCH_CHECK_VALUE(kind != NumberSlot::Option, name,
                      " cannot change once state exists: ", param.describe(),
                      " has state for another ", name, "; restore it, or make a new optimizer");
    TORCH_CHECK_VALUE(kind != NumberSlot::Shape, "the state of ", param.describe(),
                      " is for another shape: its '", name, "' is ", value, ", and should be ",
                      wanted);
    has_formats = false;
  }
  return has_formats;
}

void check_tensor(const Param& param, const at::Tensor& tensor, const Slot& slot) {
  TORCH_CHECK_VALUE(tensor.defined(), "the state of ", param.describe(), " lacks '", slot.name,
                    "'");
  ops::check_plain(
      tensor, [&] { return c10::str("'", slot.name, "' in the state of ", param.describe()); });
  TORCH_CHECK_VALUE(tensor.sizes() == at::IntArrayRef(slot.sizes), "the state of ",
                    param.describe(), " is for another shape: its '", slot.name, "' is ",
                    tensor.sizes(), ", and should be ", at::IntArrayRef(slot.sizes));
  // Codes that a wrapper has cast to floats are still exact, but floats cast to codes are not.
  TORCH_CHECK_VALUE(tensor.is_floating_point() || tensor.scalar_type() == slot.type,
                    "the state of ", param.describe(), " has '", slot.name, "' as ",
                    tensor.scalar_type(), ", without the scales that go with codes");
}

bool is_usable(const at::Tensor& tensor, const Slot& slot, at::Device device) {
  return tensor.defined() && ops::is_plain(tensor) && tensor.scalar_type() == slot.type &&
         tensor.device() == device && tensor.is_contiguous() &&
         tensor.sizes() == at::IntArrayRef(slot.sizes) && is_tight_or_shared(tensor);
}

at::Tensor taken_over(const Param& param, const State& saved, const Slot& slot) {
  const at::Tensor& own = param.state->tensor(slot.name);
  const at::Tensor& tensor = saved.tensor(slot.name);
  if (is_usable(own, slot, param.device()) && own.scalar_type() == tensor.scalar_type() &&
      own.device() == tensor.device() && own.is_set_to(tensor)) {
    return own;
  }
  return ops::allocate(slot.sizes, slot.type, param.device()).copy_(tensor.detach());
}

}  // namespace

bool is_tight_or_shared(const at::Tensor& tensor) {
  return tensor.storage().nbytes() <= tensor.nbytes() || !tensor.storage().unique();
}

at::Tensor Slot::make(at::Device device) const {
  return ops::allocate(sizes, type, device).fill_(initial);
}

Slots slots_of(const Param& param, const State* as_in) {
  Slots slots;
  slots.as_in = as_in;
  param.rule().list_slots(param, slots);
  return slots;
}

void check_storable(const Param& param) {
  for (const Conversion* conversion : slots_of(param).conversions) {
    if (conversion->check != nullptr) conversion->check(param);
  }
}

State make_state(const Param& param) {
  const Slots slots = slots_of(param);
  State state = initial_numbers(param, slots);
  for (const Slot& slot : slots.tensors) state.tensors.at(slot.name) = slot.make(param.device());
  return state;
}

bool check_state(const Param& param, const State& state) {
  const Slots slots = slots_of(param);
  if (check_numbers(param, state, slots) &&
      std::all_of(slots.tensors.begin(), slots.tensors.end(), [&](const Slot& slot) {
        return is_usable(state.tensor(slot.name), slot, param.device());
      })) {
    return true;
  }
  for (const Slot& slot : slots_of(param, &state).tensors) {
    check_tensor(param, state.tensor(slot.name), slot);
  }
  return false;
}

State converted_state(const Param& param, const State& saved) {
  check_state(param, saved);
  check_storable(param);
  const c10::DeviceGuard guard(param.device());
  const Slots slots = slots_of(param);
  State state = initial_numbers(param, slots);
  saved.for_each_number([&](std::string_view name, std::int64_t value) {
    std::int64_t* common = state.common_number(name);
    if (common != nullptr && common != &state.version && value != kAbsent) *common = value;
  });
  for (const NumberSlot& slot : slots.numbers) {
    if (slot.kind == NumberSlot::Counter) state.numbers.at(slot.name) = saved.number(slot.name);
  }
  for (const Conversion* conversion : slots.conversions) conversion->load(param, saved, state);
  for (const Slot& slot : slots.tensors) {
    if (state.tensor(slot.name).defined()) continue;
    state.tensors.at(slot.name) = taken_over(param, saved, slot);
  }
  const Slots before = slots_of(param, &saved);
  for (const Slot& slot : before.tensors) {
    if (state.tensors.find(slot.name) == nullptr) state.outdated.push_back(slot.name);
  }
  for (const NumberSlot& slot : before.numbers) {
    if (state.numbers.find(slot.name) == nullptr) state.outdated.push_back(slot.name);
  }
  return state;
}

State stored_state(const Param& param) {
  State stored = *param.state;
  for (const Conversion* conversion : slots_of(param).conversions) {
    if (conversion->store != nullptr) conversion->store(param, stored);
  }
  return stored;
}

std::vector<StateCut> cuts_of(const Param& param, const State* as_in) {
  const Placement* placement = param.layout.placement;
  if (placement == nullptr) return {};
  const Placement uncut(placement->sizes, {});
  Param whole = param;
  whole.weights = at::empty(placement->sizes, param.weights.options().device(at::kMeta));
  whole.layout = Layout(whole.weights, *param.options, &uncut);
  std::vector<StateCut> cuts;
  for (const Slot& slot : slots_of(whole, as_in).tensors) {
    cuts.push_back({std::string(slot.name), slot.sizes, placement->cuts(slot.dims)});
  }
  return cuts;
}

}  // namespace slimstep::detail

#include "csrc/engine/storage.h"

#include <ATen/ops/aminmax.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/engine/rule.h"
#include "csrc/ops/device.h"
#include "csrc/ops/memory.h"
#include "csrc/projections/basis.h"
namespace slimstep::detail {
namespace {

using kernels::StateFormat;

/// The numbers of a state that has had no step.
ParamState initial_numbers(const Parameter& param) {
  const Settings& settings = *param.settings;
  ParamState state;
  state.version = kFormatVersion;
  state.method = static_cast<std::int64_t>(settings.method);
  state.key = state.step = state.skipped = state.consecutive_skips = 0;
  if (!param.layout.projected()) return state;
  state.rows = param.layout.shard.global_rows;
  state.cols = param.layout.shard.global_cols;
  state.rank = settings.rank.value_or(kAbsent);
  state.proj = static_cast<std::int64_t>(settings.proj);
  state.proj_type = static_cast<std::int64_t>(settings.proj_type);
  state.stacked = settings.stacked ? 1 : 0;
  state.renewals = state.renewed_at = 0;
  if (param.layout.basis_bits != 0) state.gap_doublings = state.stale_count = 0;
  return state;
}

/// Gives the state of `torch.optim.AdamW` the numbers that ours has.
ParamState adopted(const Parameter& param, const ParamState& foreign) {
  TORCH_CHECK_VALUE(param.settings->method == Method::AdamW && foreign.step >= 0 &&
                        foreign.exp_avg.defined() && foreign.exp_avg_sq.defined(),
                    "the state of ", param.describe(), " is of another method: slimstep's ",
                    rule_for(param.settings->method).name, " did not write it");
  ParamState state = initial_numbers(param);
  state.key = param.make_key();
  state.step = foreign.step;
  state.exp_avg = foreign.exp_avg;
  state.exp_avg_sq = foreign.exp_avg_sq;
  return state;
}

void check_numbers(const Parameter& param, const ParamState& state) {
  const ParamState wanted = initial_numbers(param);
  TORCH_CHECK_VALUE(state.version <= kFormatVersion, "the state of ", param.describe(),
                    " has format version ", state.version, ", which is newer than this slimstep's ",
                    kFormatVersion, "; upgrade slimstep");
  TORCH_CHECK_VALUE(state.method == wanted.method, "the state of ", param.describe(),
                    " is of another method: ", method_name(state.method), ", not ",
                    method_name(wanted.method));
  auto check_unchanged = [&](const char* option, std::int64_t ParamState::*member) {
    TORCH_CHECK_VALUE(state.*member == wanted.*member, option,
                      " cannot change once state exists: ", param.describe(),
                      " has state for another ", option, "; restore it, or make a new optimizer");
  };
  check_unchanged("rank", &ParamState::rank);
  check_unchanged("proj", &ParamState::proj);
  check_unchanged("proj_type", &ParamState::proj_type);
  check_unchanged("stacked", &ParamState::stacked);
  TORCH_CHECK_VALUE(state.rows == wanted.rows && state.cols == wanted.cols, "the state of ",
                    param.describe(), " is for a matrix of shape [", state.rows, ", ", state.cols,
                    "], but the parameter's has shape [", wanted.rows, ", ", wanted.cols, "]");
  for (const auto& [name, member] : kNumberFields) {
    TORCH_CHECK_VALUE(wanted.*member == kAbsent || state.*member >= 0, "the state of ",
                      param.describe(), " lacks a valid '", name, "'");
  }
}

/// The parameter with the formats that `state` is in, in place of those that its options ask for.
Parameter as_stored(Parameter param, const ParamState& state) {
  const bool is_bf16 = state.exp_avg.defined() && state.exp_avg.scalar_type() == at::kBFloat16;
  param.layout.state_format = is_bf16 ? StateFormat::BF16 : StateFormat::F32;
  if (state.moment_scales.defined()) param.layout.state_format = StateFormat::Int8;
  param.layout.runs_by_row =
      state.moment_scales.defined() && state.moment_scales.dim() == 3 && !param.layout.is_stack;
  if (param.layout.basis_bits != 0) param.layout.basis_bits = stored_basis_bits(state);
  return param;
}

ParamState numbers_of(const ParamState& state) {
  ParamState numbers;
  for (const auto& field : kNumberFields) numbers.*field.member = state.*field.member;
  return numbers;
}

at::Tensor make_tensor(const Slot& slot, at::Device device) {
  return ops::allocate(slot.sizes, slot.type, device).fill_(slot.initial);
}

void check_tensors(const Parameter& param, const ParamState& state) {
  for (const Slot& slot : slots_of(param)) {
    const at::Tensor& tensor = state.*slot.member;
    TORCH_CHECK_VALUE(tensor.defined(), "the state of ", param.describe(), " lacks '", slot.name(),
                      "'");
    ops::check_plain(
        tensor, [&] { return c10::str("'", slot.name(), "' in the state of ", param.describe()); });
    TORCH_CHECK_VALUE(tensor.sizes() == at::IntArrayRef(slot.sizes), "the state of ",
                      param.describe(), " is for another shape: its '", slot.name(), "' is ",
                      tensor.sizes(), ", and should be ", at::IntArrayRef(slot.sizes));
    // Codes that a wrapper has cast to floats are still exact, but floats cast to codes are not.
    TORCH_CHECK_VALUE(tensor.is_floating_point() || tensor.scalar_type() == slot.type,
                      "the state of ", param.describe(), " has '", slot.name(), "' as ",
                      tensor.scalar_type(), ", without the scales that go with codes");
  }
}

/// torch.distributed.checkpoint casts what it loads to the type that it is offered. Codes that
/// arrive so have lost their scales, and show by their largest ones, which every run has.
void refuse_cast_codes(const Parameter& param, const ParamState& state) {
  const at::Tensor& first = state.exp_avg;
  if (!first.defined() || state.moment_scales.defined() || first.numel() == 0) return;
  const auto [least, most] = at::aminmax(first);
  TORCH_CHECK_VALUE(
      least.neg().maximum(most).item<double>() != 127 || first.frac().any().item<bool>(),
      "the state of ", param.describe(),
      " holds 8-bit codes without their scales. "
      "With torch.distributed.checkpoint, save and load what get_state_dict gives, "
      "and not the optimizer's own state_dict");
}

}  // namespace

void check_method(std::int64_t saved, Method method) {
  TORCH_CHECK_VALUE(saved == static_cast<std::int64_t>(method),
                    "the checkpoint is of another method: ", method_name(saved), ", not ",
                    rule_for(method).name);
}

Slots slots_of(const Parameter& param) {
  Slots slots = rule_for(param.settings->method).slots(param);
  if (param.layout.basis_bits != 0) add_basis_slots(param.layout, slots);
  return slots;
}

ParamState make_state(const Parameter& param) {
  ParamState state = initial_numbers(param);
  state.key = param.make_key();
  for (const Slot& slot : slots_of(param)) {
    state.*slot.member = make_tensor(slot, param.tensor.device());
  }
  return state;
}

bool check_state(const Parameter& param, const ParamState& state) {
  if (state.version == kAbsent) {
    check_state(param, adopted(param, state));
    return false;
  }
  check_numbers(param, state);
  const Slots slots = slots_of(param);
  const bool usable = std::all_of(slots.begin(), slots.end(), [&](const Slot& slot) {
    const at::Tensor& tensor = state.*slot.member;
    return tensor.defined() && ops::is_plain(tensor) && tensor.scalar_type() == slot.type &&
           tensor.device() == param.tensor.device() && tensor.is_contiguous() &&
           tensor.sizes() == at::IntArrayRef(slot.sizes);
  });
  if (!usable) check_tensors(as_stored(param, state), state);
  return usable;
}

ParamState converted_state(const Parameter& param, const ParamState& state) {
  check_state(param, state);
  const at::Device device = param.tensor.device();
  const c10::DeviceGuard guard(device);
  const ParamState original = state.version == kAbsent ? adopted(param, state) : state;
  ParamState source = numbers_of(original);
  Parameter stored = as_stored(param, original);
  stored.state = &source;
  for (const Slot& slot : slots_of(stored)) {
    source.*slot.member =
        ops::allocate(slot.sizes, slot.type, device).copy_((original.*slot.member).detach());
  }
  refuse_cast_codes(param, source);
  if (stored.layout.state_format == param.layout.state_format &&
      stored.layout.runs_by_row != param.layout.runs_by_row) {
    // The kernel cuts both sides into the same runs, so this takes two conversions.
    Parameter floats = param;
    floats.layout.state_format = StateFormat::F32;
    floats.layout.runs_by_row = false;
    return converted_state(param, converted_state(floats, source));
  }
  const bool recode_moments =
      source.exp_avg.defined() && stored.layout.state_format != param.layout.state_format;
  const bool recode_basis = stored.layout.basis_bits != param.layout.basis_bits;
  if (!recode_moments && !recode_basis) return source;

  ParamState result = numbers_of(source);
  for (const Slot& slot : slots_of(param)) {
    const at::Tensor& tensor = source.*slot.member;
    result.*slot.member =
        tensor.defined() && tensor.scalar_type() == slot.type ? tensor : make_tensor(slot, device);
  }
  Parameter target = param;
  target.state = &result;
  for (std::int64_t matrix = 0; matrix < param.layout.matrices; ++matrix) {
    if (recode_basis) copy_bases(stored, target, matrix);
    if (!recode_moments) continue;
    kernels::RecodeJob job{
        .from = moments_of(source, stored.layout, matrix),
        .to = moments_of(result, param.layout, matrix),
        .count = param.layout.moments_shard().size(),
        .rows = std::max(stored.layout.moment_runs().rows, param.layout.moment_runs().rows)};
    job.to.stochastic = false;
    ops::Device::open(device).run_one(&kernels::Backend::recode, job);
  }
  return result;
}

kernels::Moments moments_of(const ParamState& state, const Layout& layout, std::int64_t matrix) {
  const std::int64_t size = layout.moments_shard().size();
  kernels::Moments moments{.first = ops::element(state.exp_avg, matrix * size),
                           .format = layout.state_format};
  if (state.method != static_cast<std::int64_t>(Method::GaLoreAdafactor)) {
    moments.second = ops::element(state.exp_avg_sq, matrix * size);
  }
  if (layout.state_format == StateFormat::Int8) {
    moments.scales = static_cast<kernels::MomentScales*>(state.moment_scales.data_ptr()) +
                     matrix * layout.moment_runs().count();
  }
  return moments;
}

}  // namespace slimstep::detail

#include "csrc/engine/engine.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/engine/clipping/norms.h"
#include "csrc/ops/self_check.h"

namespace slimstep::detail {
namespace {

/// A step records no graph, and its products keep their types.
struct StepScope {
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

bool is_row_major(const at::Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_neg(); }

/// A parameter's weights and gradients as the kernels take them: themselves, or row-major copies.
struct Operands {
  const Param& param;
  at::Tensor weights_copy, gradients_copy;

  explicit Operands(const Param& parameter) : param(parameter) {
    const at::Tensor& stored = param.format->memory(param.weights);
    // The kernels write through pointers, which autograd would not notice.
    param.weights.unsafeGetTensorImpl()->bump_version();
    if (!stored.is_same(param.weights)) stored.unsafeGetTensorImpl()->bump_version();
    if (!is_row_major(stored)) weights_copy = param.weights.resolve_neg().contiguous();
    if (!param.accumulated && !is_row_major(param.gradient)) {
      gradients_copy = param.gradient.resolve_neg().contiguous();
    }
  }

  [[nodiscard]] Matrix matrix(std::int64_t index, float* skipped) const {
    return {param, index, weights_copy.defined() ? weights_copy : param.weights,
            gradients_copy.defined() ? gradients_copy : param.gradient, skipped};
  }

  [[nodiscard]] bool has_copies() const {
    return weights_copy.defined() || gradients_copy.defined();
  }

  void write_back() const {
    if (weights_copy.defined()) param.weights.copy_(weights_copy);
  }
};

/// `flags` has one for each matrix of the whole parameter.
template <class Plan>
void plan_matrices(const Operands& operands, float* flags, Bucket& bucket, Plan plan) {
  const Param& param = operands.param;
  const Layout& layout = param.layout;
  // Larger buckets share out better between threads.
  const std::int64_t elements = layout.whole().size() / (param.rule().reads_once ? 32 : 1);
  for (std::int64_t global = 0; global < layout.global_matrices; ++global) {
    // For other ranks' matrices too, so that buckets end at the same places on all.
    bucket.make_room(elements, param.rule().most_scratch(param));
    const std::int64_t index = global - layout.first_matrix;
    if (index >= 0 && index < layout.matrices) plan(operands.matrix(index, flags + global));
  }
}

/// No kernel has checked an R that came without G.
void flag_unchecked(const Param& param) {
  const Accumulated& sum = *param.accumulated;
  if (sum.outside.defined() || param.layout.placement != nullptr) return;
  sum.skipped.add_(sum.values.square().sum(1).le(kernels::kLargestSquare).logical_not());
}

}  // namespace

void Engine::step(Params all) {
  if (backward.ticket() != 0) return backward.step(all);
  const std::optional<double> max_norm = max_grad_norm_of(all);
  const std::vector<Param*> params = prepare(all);
  update(params, max_norm ? exact_clipper(*max_norm, all.front().device()) : Clipper{});
  count_skips(all, params);
}

Clipper Engine::exact_clipper(double max_norm, at::Device device) {
  return {[this, max_norm, device](const std::vector<at::Tensor>& terms) {
    const at::Device where = terms.empty() ? device : terms.front().device();
    const at::Tensor total = at::zeros({}, at::dtype(at::kDouble).device(where));
    for (const at::Tensor& term : terms) total.add_(term.sum(at::kDouble).to(where));
    if (sum_with_others) sum_with_others(total);
    grad_norm = total.sqrt();
    return NormSum().add(total, max_norm, /*is_exact=*/true);
  }};
}

std::vector<Param*> Engine::prepare(Params params) {
  const StepScope scope;
  std::vector<Param*> due, unready;
  ska::flat_hash_set<const void*> seen(params.size());
  ska::flat_hash_set<at::Device> devices;
  for (Param& param : params) {
    const auto sum = accumulated_.find(param.id());
    const bool has_sum = sum != accumulated_.end();
    if (!has_sum && (!param.gradient.defined() || is_marker(param.gradient))) continue;
    due.push_back(&param);
    check_step_inputs(param);
    TORCH_CHECK_VALUE(seen.insert(param.id()).second, param.describe(),
                      " is in the optimizer twice");
    if (!param.state->exists() || !check_state(param, *param.state)) {
      check_storable(param);
      unready.push_back(&param);
    }
    TORCH_CHECK_VALUE(
        !has_sum || (param.state->exists() && sum->second->values.device() == param.device()),
        param.describe(), " moved or lost its state in the middle of a step; call zero_grad()");
    if (devices.insert(param.device()).second) ops::self_check(ops::Device::open(param.device()));
  }

  for (const Param* param : unready) {
    State& state = *param->state;
    state = state.exists() ? converted_state(*param, state) : make_state(*param);
  }
  for (Param* param : due) {
    auto sum = accumulated_.extract(param->id());
    if (sum.empty()) continue;
    if (param->gradient.defined()) add_gradient(*param, *sum.mapped());
    param->accumulated = std::move(sum.mapped());
    flag_unchecked(*param);
  }
  return due;
}

at::Tensor Engine::zero_flags(std::int64_t count, at::Device device) {
  constexpr std::int64_t kSpareCount = 256;
  const auto floats = at::dtype(at::kFloat).device(device);
  if (!backward.is_in_backward() || count > kSpareCount) return at::zeros({count}, floats);
  SpareFlags& spare = spare_flags_[device];
  if (!spare.all.defined() || spare.used + count > kSpareCount)
    spare = {at::zeros({kSpareCount}, floats)};
  const at::AutoDispatchBelowADInplaceOrView cheap_view;
  return spare.all.as_strided({count}, {1}, std::exchange(spare.used, spare.used + count));
}

std::vector<Engine::Batch> Engine::batches_of(const std::vector<Param*>& params) {
  std::vector<Batch> batches;
  for (Param* param : params) {
    auto found = std::find_if(batches.begin(), batches.end(), [&](const Batch& batch) {
      const Param& first = *batch.params.front();
      return first.device() == param->device() &&
             (first.layout.placement == nullptr) == (param->layout.placement == nullptr);
    });
    (found == batches.end() ? batches.emplace_back() : *found).params.push_back(param);
  }
  for (Batch& batch : batches) {
    std::int64_t matrices = 0;
    for (const Param* param : batch.params) matrices += param->layout.global_matrices;
    batch.flags = zero_flags(matrices, batch.params[0]->device());
  }
  return batches;
}

void Engine::update(const std::vector<Param*>& params, const Clipper& clipper) {
  const StepScope scope;
  for (const Param* param : params) {
    if (!param->accumulated) param->rule().prepare(*param);
    param->format->prepare(*param);
  }
  std::vector<Batch> batches = batches_of(params);
  std::optional<Norms> norms;
  at::Tensor factor;
  if (clipper.factor) {
    norms.emplace(params, /*apart=*/!clipper.is_exact);
    for (const Batch& batch : batches) {
      const auto is_measured = [](const Param* param) { return param->measured.has_value(); };
      if (std::any_of(batch.params.begin(), batch.params.end(), is_measured))
        run(batch, Phase::Measuring);
    }
    factor = clipper.factor(norms->terms());
  }
  for (Batch& batch : batches) {
    if (factor.defined()) {
      const at::Device device = batch.flags.device();
      batch.factor = factor.device() == device ? factor : factor.to(device);
      if (clipper.is_exact) batch.flags.add_(batch.factor.isnan());
      for (Param* param : batch.params) param->clip = {batch.factor.data_ptr<float>()};
    }
    run(batch, Phase::Stepping);
    record_skips(batch);
  }
}

void Engine::count_skips(Params all, const std::vector<Param*>& stepped) {
  spare_flags_.clear();
  skips.end_step(all);
  for (const Param* param : stepped) check_skip_limit(*param);
}

std::int64_t Engine::skipped_updates(Params all) {
  skips.settle(all);
  std::int64_t total = 0;
  for (const Param& param : all) total += std::max<std::int64_t>(param.state->skipped, 0);
  return total;
}

bool Engine::takes_projection(const Param& param) const {
  return param.rule().is_linear(param) && param.state->exists() &&
         check_state(param, *param.state) &&
         (accumulated_.contains(param.id()) || !param.rule().needs_gradient(param));
}

bool Engine::accumulate_if_linear(Param& param, bool holds_nothing) {
  if (!param.rule().is_linear(param)) return false;
  if (param.state->exists() && !check_state(param, *param.state)) {
    *param.state = converted_state(param, *param.state);
  }
  if (!takes_projection(param)) {
    if (!holds_nothing) return false;
    const StepScope scope;
    for (const Param* due : prepare({&param, 1})) due->rule().prepare(*due);
  }
  check_step_inputs(param);
  add_gradient(param, sum_of(param, /*with_outside=*/!holds_nothing));
  return true;
}

void Engine::add_projection(const Param& param, const at::Tensor& projected) {
  const StepScope scope;
  sum_of(param, /*with_outside=*/false).values.add_(projected.view({1, -1}));
}

const Accumulated& Engine::sum_of(const Param& param, bool with_outside) {
  if (!accumulated_.contains(param.id())) {
    const Layout& layout = param.layout;
    const auto floats = at::dtype(at::kFloat).device(param.device());
    Accumulated sum{param.leaf, at::zeros({layout.matrices, layout.moments_shard().size()}, floats),
                    at::zeros({layout.matrices}, floats),
                    with_outside ? at::zeros({}, floats.dtype(at::kDouble)) : at::Tensor()};
    accumulated_[param.id()] = std::make_shared<Accumulated>(std::move(sum));
  }
  return *accumulated_[param.id()];
}

void Engine::add_gradient(const Param& param, const Accumulated& sum) {
  const StepScope scope;
  const c10::DeviceGuard guard(param.device());
  Bucket bucket(ops::Device::open(param.device()), fresh_workspace(param.device()),
                param.layout.placement != nullptr);
  const at::Tensor gradients = param.gradient.resolve_neg().contiguous();
  for (std::int64_t index = 0; index < param.layout.matrices; ++index) {
    float* skipped = sum.skipped.data_ptr<float>() + index;
    param.rule().accumulate({param, index, param.weights, gradients, skipped}, sum, bucket);
    bucket.run();
  }
  bucket.workspace.rest();
}

void Engine::note_load(double last_grad_norm) {
  skips.clear();
  discard_sums();
  backward.restart();
  backward.finite_norm = at::scalar_tensor(last_grad_norm, at::kDouble);
}

ops::Workspace& Engine::fresh_workspace(at::Device device) {
  ops::Workspace& workspace = workspaces_.try_emplace(device, device).first->second;
  workspace.reset();
  return workspace;
}

void Engine::run(const Batch& batch, Phase phase) {
  const ops::Device device = ops::Device::open(batch.flags.device());
  const c10::DeviceGuard guard(device.id);
  const at::AutoDispatchBelowADInplaceOrView cheap_views;
  Bucket bucket(device, fresh_workspace(device.id), batch.params[0]->layout.placement != nullptr);
  std::deque<Operands> planned;
  auto run_planned = [&] {
    bucket.run();
    for (const Operands& operands : planned) operands.write_back();
    planned.clear();
  };
  auto plan = [&](const Matrix& matrix) {
    const Rule& rule = matrix.param.rule();
    if (phase == Phase::Measuring) return rule.plan_measuring(matrix, bucket);
    rule.plan(matrix, bucket);
    if (!rule.decays_on_device) matrix.param.format->plan_decay(matrix, nullptr, bucket);
  };
  std::int64_t next = 0;
  for (const Param* param : batch.params) {
    const std::int64_t count = param->layout.global_matrices;
    const std::int64_t first = std::exchange(next, next + count);
    if (phase == Phase::Measuring && !param->measured) continue;
    if (param->accumulated) {
      batch.flags.narrow(0, first + param->layout.first_matrix, param->layout.matrices)
          .add_(param->accumulated->skipped);
    }
    const Operands& operands = planned.emplace_back(*param);
    if (phase == Phase::Stepping) ++param->state->step;
    plan_matrices(operands, batch.flags.data_ptr<float>() + first, bucket, plan);
    // So that one parameter's copies exist at a time. Shards cannot, since not all may need any.
    if (!bucket.is_sharded && operands.has_copies()) run_planned();
  }
  run_planned();
  bucket.workspace.rest();
}

/// All ranks must count the same skips, and raise at the same step.
void Engine::record_skips(const Batch& batch) {
  std::vector<Partial> all_flags;
  std::int64_t first = 0;
  for (const Param* param : batch.params) {
    if (param->layout.placement == nullptr) break;
    const at::Tensor own = batch.flags.narrow(0, first, param->layout.global_matrices);
    all_flags.push_back(param->layout.partial(own, kOtherMatrices | kOtherParts));
    first += own.numel();
  }
  const c10::DeviceGuard guard(batch.flags.device());
  sum_over_ranks(all_flags);
  skips.record(batch.params, batch.flags);
}

std::int64_t Engine::workspace_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& entry : workspaces_) bytes += entry.second.peak_bytes();
  return bytes;
}

void review(Params all, bool has_bare_tensors) {
  if (all.empty() || all.front().options->projection() == nullptr) return;
  const Rule& rule = all.front().rule();
  if (std::none_of(all.begin(), all.end(),
                   [](const Param& param) { return param.layout.projected(); })) {
    TORCH_WARN(rule.name, " projects nothing here, so it saves no memory. Pass the model itself, ",
               "or param_groups(model), or give the group of its matrices a rank.");
  } else if (has_bare_tensors) {
    TORCH_WARN(
        rule.name, " was given bare tensors of no module, so it projects every matrix, ",
        "embeddings and the output head too, which trains worse. Pass the module itself, or ",
        "param_groups(model), to avoid that.");
  }
}

}  // namespace slimstep::detail

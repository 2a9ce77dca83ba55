#include "csrc/engine/engine.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/ops/self_check.h"

namespace slimstep::detail {
namespace {

void check_gradient(const Param& param) {
  const at::Tensor& weights = param.weights;
  const at::Tensor& gradient = param.gradient;
  auto describe = [&] { return "the gradient of " + param.describe(); };
  ops::check_supported(gradient, describe);
  TORCH_CHECK_VALUE(gradient.sizes() == weights.sizes(), describe(), " has shape ",
                    gradient.sizes(), ", but the parameter has ", weights.sizes());
  TORCH_CHECK_VALUE(gradient.device() == weights.device(), describe(), " is on ", gradient.device(),
                    ", but the parameter is on ", weights.device());
}

/// Some cuts of a tensor with more than two dimensions are no block of the matrix that it is seen
/// as.
void check_cuts(const Param& param) {
  const Placement& placement = *param.layout.placement;
  const std::int64_t dims = param.weights.dim();
  if (dims <= 2 || param.layout.is_stack) return;
  for (std::int64_t dim = 1; dim < dims; ++dim) {
    TORCH_CHECK_VALUE(placement.parts(dim) == 1 || param.rule().follows_cut(param, dim),
                      param.describe(), " of shape ", at::IntArrayRef(placement.sizes),
                      " is sharded along dimension ", dim, ", which ", param.rule().name,
                      " cannot work with. Shard it along dimension 0 or, if it is a stack of "
                      "matrices, give it a rank and stacked=True");
  }
}

void check_step_inputs(const Param& param) {
  const at::Tensor& weights = param.weights;
  const at::Tensor& stored = param.format->memory(weights);
  auto describe = [&] { return param.describe(); };
  ops::check_device_and_type(weights, describe);
  ops::check_plain(stored, describe);
  if (param.gradient.defined()) check_gradient(param);
  param.rule().check_for_step(*param.options, /*is_first=*/param.state->step <= 0);
  if (param.layout.placement != nullptr) check_cuts(param);
  TORCH_CHECK_VALUE(
      stored.is_contiguous() || at::has_internal_overlap(stored) != at::MemOverlap::Yes, describe(),
      " is an expanded view, whose elements share memory; clone it");
  TORCH_CHECK_VALUE(!weights.is_inference() && !stored.is_inference(), describe(),
                    " was made under inference mode, so it cannot be trained");
}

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
void plan_matrices(const Operands& operands, float* flags, Bucket& bucket) {
  const Param& param = operands.param;
  const Layout& layout = param.layout;
  const Rule& rule = param.rule();
  ++param.state->step;
  for (std::int64_t global = 0; global < layout.global_matrices; ++global) {
    // For other ranks' matrices too, so that buckets end at the same places on all.
    bucket.make_room(layout.whole().size(), rule.most_scratch(param));
    const std::int64_t index = global - layout.first_matrix;
    if (index < 0 || index >= layout.matrices) continue;
    const Matrix matrix = operands.matrix(index, flags + global);
    rule.plan(matrix, bucket);
    if (!rule.decays_on_device) param.format->plan_decay(matrix, nullptr, bucket);
  }
}

}  // namespace

void Engine::step(Params all) {
  if (backward.ticket() != 0) return backward.step(all);
  const std::vector<Param*> params = prepare(all);
  update(params);
  count_skips(all, params);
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
  }
  return due;
}

void Engine::update(const std::vector<Param*>& params) {
  const StepScope scope;
  for (const Param* param : params) {
    if (!param->accumulated) param->rule().prepare(*param);
    param->format->prepare(*param);
  }
  using Batch = std::vector<Param*>;
  std::vector<Batch> batches;
  for (Param* param : params) {
    auto found = std::find_if(batches.begin(), batches.end(), [&](const Batch& batch) {
      return batch.front()->device() == param->device() &&
             (batch.front()->layout.placement == nullptr) == (param->layout.placement == nullptr);
    });
    (found == batches.end() ? batches.emplace_back() : *found).push_back(param);
  }
  for (const Batch& batch : batches) run(ops::Device::open(batch.front()->device()), batch);
}

void Engine::count_skips(Params all, const std::vector<Param*>& stepped) {
  skips.end_step(all);
  for (const Param* param : stepped) check_skip_limit(*param);
}

std::int64_t Engine::skipped_updates(Params all) {
  skips.settle(all);
  std::int64_t total = 0;
  for (const Param& param : all) total += std::max<std::int64_t>(param.state->skipped, 0);
  return total;
}

bool Engine::accumulate_if_linear(const Param& param) {
  if (!param.rule().is_linear(param) || !param.state->exists()) return false;
  if (!check_state(param, *param.state)) *param.state = converted_state(param, *param.state);
  if (!accumulated_.contains(param.id()) && param.rule().needs_gradient(param)) return false;
  check_step_inputs(param);
  if (!accumulated_.contains(param.id())) {
    const Layout& layout = param.layout;
    const auto floats = at::dtype(at::kFloat).device(param.device());
    Accumulated sum{param.weights,
                    at::zeros({layout.matrices, layout.moments_shard().size()}, floats),
                    at::zeros({layout.matrices}, floats), at::zeros({}, floats.dtype(at::kDouble))};
    accumulated_[param.id()] = std::make_shared<Accumulated>(std::move(sum));
  }
  add_gradient(param, *accumulated_[param.id()]);
  return true;
}

void Engine::add_gradient(const Param& param, const Accumulated& sum) {
  const StepScope scope;
  const c10::DeviceGuard guard(param.device());
  Bucket bucket(ops::Device::open(param.device()), fresh_workspace(param.device()));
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

void Engine::run(const ops::Device& device, const std::vector<Param*>& params) {
  const c10::DeviceGuard guard(device.id);
  const at::AutoDispatchBelowADInplaceOrView cheap_views;
  std::int64_t matrices = 0;
  for (const Param* param : params) matrices += param->layout.global_matrices;
  const at::Tensor flags = at::zeros({matrices}, at::dtype(at::kFloat).device(device.id));

  Bucket bucket(device, fresh_workspace(device.id), params.front()->layout.placement != nullptr);
  std::deque<Operands> planned;
  std::vector<Partial> all_flags;
  auto run_planned = [&] {
    bucket.run();
    for (const Operands& operands : planned) operands.write_back();
    planned.clear();
  };
  std::int64_t first = 0;
  for (const Param* param : params) {
    const std::int64_t count = param->layout.global_matrices;
    if (param->accumulated) flags.narrow(0, first, count).copy_(param->accumulated->skipped);
    float* own_flags = flags.data_ptr<float>() + first;
    plan_matrices(planned.emplace_back(*param), own_flags, bucket);
    if (bucket.is_sharded) {
      all_flags.push_back(
          param->layout.partial(flags.narrow(0, first, count), kOtherMatrices | kOtherParts));
    }
    // So that one parameter's copies exist at a time. Shards cannot, since not all may need any.
    if (!bucket.is_sharded && planned.back().has_copies()) run_planned();
    first += count;
  }
  run_planned();
  bucket.workspace.rest();
  // All ranks must count the same skips, and raise at the same step.
  sum_over_ranks(all_flags);
  skips.record(params, flags);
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
    TORCH_WARN(rule.name, " was given bare tensors, so it projects every matrix, embeddings and ",
               "the output head too, which trains worse. Pass the module itself, or ",
               "param_groups(model), to avoid that.");
  }
}

}  // namespace slimstep::detail

#include "csrc/engine/engine.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/engine/options.h"
#include "csrc/engine/storage.h"
#include "csrc/formats/int8.h"
#include "csrc/formats/weights.h"
#include "csrc/ops/self_check.h"
#include "csrc/projections/projection.h"
#include "csrc/projections/renewal.h"

namespace slimstep::detail {
namespace {

void check_gradient(const Parameter& param) {
  const at::Tensor& weights = param.tensor;
  const at::Tensor& gradient = weights.grad();
  auto describe = [&] { return "the gradient of " + param.describe(); };
  ops::check_supported(gradient, describe);
  TORCH_CHECK_VALUE(gradient.sizes() == weights.sizes(), describe(), " has shape ",
                    gradient.sizes(), ", but the parameter has ", weights.sizes());
  TORCH_CHECK_VALUE(gradient.device() == weights.device(), describe(), " is on ", gradient.device(),
                    ", but the parameter is on ", weights.device());
}

/// Some cuts of a tensor with more than two dimensions are no block of the matrix that it is seen
/// as.
void check_cuts(const Parameter& param) {
  const Placement& placement = *param.layout.placement;
  const std::int64_t dims = param.tensor.dim();
  if (dims <= 2 || param.layout.is_stack) return;
  for (std::int64_t dim = 1; dim < dims; ++dim) {
    const bool fits = param.layout.projected()
                          ? dim == 1 && placement.sizes[dim] % placement.parts(dim) == 0
                          : param.settings->method != Method::GaLoreAdafactor || dim < dims - 2;
    TORCH_CHECK_VALUE(fits || placement.parts(dim) == 1, param.describe(), " of shape ",
                      at::IntArrayRef(placement.sizes), " is sharded along dimension ", dim,
                      ", which ", rule_for(param.settings->method).name,
                      " cannot work with. Shard it along dimension 0 or, if it is a stack of "
                      "matrices, give it a rank and stacked=True");
  }
}

void check_step_inputs(const Parameter& param) {
  const at::Tensor& weights = param.tensor;
  const ops::Int8Matrix* int8 = ops::int8_of(weights);
  const at::Tensor& stored = int8 != nullptr ? int8->codes : weights;
  auto describe = [&] { return param.describe(); };
  ops::check_device_and_type(weights, describe);
  ops::check_plain(stored, describe);
  if (weights.grad().defined()) check_gradient(param);
  // torch.distributed.checkpoint makes state by a first step at lr 0, which Adafactor obeys.
  const bool is_first_step = param.state == nullptr || param.state->step == 0;
  if (!is_first_step || param.settings->manual_lr != 0) check_rate_is_used(*param.settings);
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
  const Parameter& param;
  at::Tensor weights, gradients;

  explicit Operands(const Parameter& parameter)
      : param(parameter), weights(param.tensor), gradients(weights.grad()) {
    // The kernels write through pointers, which autograd would not notice.
    weights.unsafeGetTensorImpl()->bump_version();
    if (const ops::Int8Matrix* int8 = ops::int8_of(weights)) {
      int8->bump_version();
    } else if (!is_row_major(weights)) {
      weights = weights.resolve_neg().contiguous();
    }
    if (!param.accumulated && !is_row_major(gradients)) {
      gradients = gradients.resolve_neg().contiguous();
    }
  }

  [[nodiscard]] bool has_copies() const {
    return !weights.is_same(param.tensor) || !gradients.is_same(param.tensor.grad());
  }

  void write_back() const {
    if (!weights.is_same(param.tensor)) param.tensor.copy_(weights);
  }
};

/// `flags` has one for each matrix of the whole parameter.
void plan_matrices(const Operands& operands, float* flags, Bucket& bucket) {
  const Parameter& param = operands.param;
  const Layout& layout = param.layout;
  ++param.state->step;
  for (std::int64_t global = 0; global < layout.global_matrices; ++global) {
    // For other ranks' matrices too, so that buckets end at the same places on all.
    bucket.make_room(layout.whole().size(), workspace_estimate(param));
    const std::int64_t index = global - layout.first_matrix;
    if (index < 0 || index >= layout.matrices) continue;
    const Matrix matrix{param, index, operands.weights, operands.gradients, flags + global};
    const Rule& rule = rule_for(param.settings->method);
    rule.plan(matrix, bucket);
    if (!rule.decays_on_device) plan_outlier_decay(matrix, nullptr, bucket);
  }
}

const Settings& group_settings(const Optimizer& optimizer,
                               const torch::optim::OptimizerParamGroup& group) {
  return checked_settings(group.has_options() ? group.options() : optimizer.defaults(),
                          settings_of(optimizer.defaults()).method);
}

}  // namespace

const Settings& checked_settings(const torch::optim::OptimizerOptions& options, Method method) {
  const Settings& settings = settings_of(options);
  TORCH_CHECK_TYPE(settings.method == method, "a group has ", rule_for(settings.method).name,
                   "'s options, but the optimizer is ", rule_for(method).name);
  check_settings(settings);
  return settings;
}

std::vector<Parameter> Engine::parameters(const Optimizer& optimizer) const {
  std::vector<Parameter> all;
  for (const auto& group : optimizer.param_groups()) {
    const Settings& settings = group_settings(optimizer, group);
    for (const at::Tensor& tensor : group.params()) {
      all.push_back({tensor, std::ssize(all), &settings, Layout(tensor, settings),
                     find_state(optimizer.state(), tensor)});
    }
  }
  return all;
}

std::optional<Parameter> Engine::find(const Optimizer& optimizer, const at::Tensor& tensor) const {
  std::int64_t position = 0;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& member : group.params()) {
      if (member.is_same(tensor)) {
        const Settings& settings = group_settings(optimizer, group);
        return Parameter{tensor, position, &settings, Layout(tensor, settings),
                         find_state(optimizer.state(), tensor)};
      }
      ++position;
    }
  }
  return std::nullopt;
}

Parameter Engine::projected_parameter(const Optimizer& optimizer, const at::Tensor& tensor) const {
  const std::optional<Parameter> found = find(optimizer, tensor);
  TORCH_CHECK_VALUE(found, "the tensor is not one of this optimizer's parameters");
  const Parameter& param = *found;
  TORCH_CHECK_VALUE(param.layout.projected(), param.describe(), " is not projected");
  TORCH_CHECK_VALUE(param.state != nullptr, param.describe(), " has had no step yet");
  if (!check_state(param, *param.state)) *param.state = converted_state(param, *param.state);
  return param;
}

void Engine::step(Optimizer& optimizer) {
  if (backward.ticket() != 0) return backward.step(optimizer);
  std::vector<Parameter> params = parameters(optimizer);
  prepare(optimizer, params);
  update(params);
  count_skips(optimizer, params);
}

void Engine::prepare(Optimizer& optimizer, std::vector<Parameter>& params) {
  const StepScope scope;
  std::erase_if(params, [&](const Parameter& param) {
    return (!param.tensor.grad().defined() || is_marker(param.tensor.grad())) &&
           !accumulated_.contains(param.tensor.unsafeGetTensorImpl());
  });
  std::vector<Parameter*> unready;
  ska::flat_hash_set<const void*> seen(params.size());
  ska::flat_hash_set<at::Device> devices;
  for (Parameter& param : params) {
    check_step_inputs(param);
    TORCH_CHECK_VALUE(seen.insert(param.tensor.unsafeGetTensorImpl()).second, param.describe(),
                      " is in the optimizer twice");
    if (param.state == nullptr || !check_state(param, *param.state)) unready.push_back(&param);
    if (const auto sum = accumulated_.find(param.tensor.unsafeGetTensorImpl());
        sum != accumulated_.end()) {
      TORCH_CHECK_VALUE(
          param.state != nullptr && sum->second->values.device() == param.tensor.device(),
          param.describe(), " moved or lost its state in the middle of a step; call zero_grad()");
    }
    if (devices.insert(param.tensor.device()).second) {
      ops::self_check(ops::Device::open(param.tensor.device()));
    }
  }

  for (Parameter* param : unready) {
    auto state = std::make_unique<ParamState>(
        param->state == nullptr ? make_state(*param) : converted_state(*param, *param->state));
    param->state = state.get();
    optimizer.state()[param->tensor.unsafeGetTensorImpl()] = std::move(state);
  }
  for (Parameter& param : params) {
    auto sum = accumulated_.extract(param.tensor.unsafeGetTensorImpl());
    if (sum.empty()) continue;
    if (param.tensor.grad().defined()) add_gradient(param, *sum.mapped());
    param.accumulated = std::move(sum.mapped());
  }
}

void Engine::update(const std::vector<Parameter>& params) {
  const StepScope scope;
  // Before any weight changes, since a renewal is what may run out of memory.
  for (const Parameter& param : params) {
    if (param.layout.projected() && !param.accumulated) renew_if_due(param);
    separate_outliers_if_due(param);
  }
  using Batch = std::vector<const Parameter*>;
  std::vector<Batch> batches;
  for (const Parameter& param : params) {
    auto found = std::find_if(batches.begin(), batches.end(), [&](const Batch& batch) {
      return batch.front()->tensor.device() == param.tensor.device() &&
             (batch.front()->layout.placement == nullptr) == (param.layout.placement == nullptr);
    });
    (found == batches.end() ? batches.emplace_back() : *found).push_back(&param);
  }
  for (const Batch& batch : batches) run(ops::Device::open(batch.front()->tensor.device()), batch);
}

void Engine::count_skips(const Optimizer& optimizer, const std::vector<Parameter>& params) {
  skips.end_step(optimizer);
  for (const Parameter& param : params) check_skip_limit(param);
}

bool Engine::accumulate_if_linear(const Parameter& param) {
  if (!is_linear(param) || param.state == nullptr || !check_state(param, *param.state))
    return false;
  const void* key = param.tensor.unsafeGetTensorImpl();
  if (!accumulated_.contains(key) && next_step_renews(param)) return false;
  check_step_inputs(param);
  if (!accumulated_.contains(key)) accumulated_[key] = std::make_shared<Accumulated>(param);
  add_gradient(param, *accumulated_[key]);
  return true;
}

void Engine::add_gradient(const Parameter& param, const Accumulated& sum) {
  const StepScope scope;
  const at::Device id = param.tensor.device();
  const c10::DeviceGuard guard(id);
  Bucket bucket(ops::Device::open(id), fresh_workspace(id));
  sum.add(param, bucket);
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

void Engine::run(const ops::Device& device, const std::vector<const Parameter*>& params) {
  const c10::DeviceGuard guard(device.id);
  const at::AutoDispatchBelowADInplaceOrView cheap_views;
  std::int64_t matrices = 0;
  for (const Parameter* param : params) matrices += param->layout.global_matrices;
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
  for (const Parameter* param : params) {
    const std::int64_t count = param->layout.global_matrices;
    if (param->accumulated) flags.narrow(0, first, count).copy_(param->accumulated->skipped);
    float* own_flags = flags.data_ptr<float>() + first;
    plan_matrices(planned.emplace_back(*param), own_flags, bucket);
    bucket.share(all_flags, param->layout, own_flags, count, kOtherMatrices | kOtherParts);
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

void Engine::review(const Optimizer& optimizer, bool has_bare_tensors) const {
  const std::vector<Parameter> params = parameters(optimizer);
  const Rule& rule = rule_for(settings_of(optimizer.defaults()).method);
  if (params.empty() || !rule.can_project) return;
  if (std::none_of(params.begin(), params.end(),
                   [](const Parameter& param) { return param.layout.projected(); })) {
    TORCH_WARN(rule.name, " projects nothing here, so it saves no memory. Pass the model itself, ",
               "or param_groups(model), or give the group of its matrices a rank.");
  } else if (has_bare_tensors) {
    TORCH_WARN(rule.name, " was given bare tensors, so it projects every matrix, embeddings and ",
               "the output head too, which trains worse. Pass the module itself, or ",
               "param_groups(model), to avoid that.");
  }
}

}  // namespace slimstep::detail

#include "csrc/engine/engine.h"
#include "csrc/engine/options.h"
#include "csrc/projections/basis.h"
#include "csrc/projections/projection.h"

namespace slimstep {

using torch::optim::OptimizerParamGroup;

// The base gets no groups, since it would replace their options with the defaults.
Optimizer::Optimizer(const std::vector<OptimizerParamGroup>& groups,
                     const detail::Options& defaults)
    : torch::optim::Optimizer(std::vector<OptimizerParamGroup>{}, defaults.clone()),
      engine_(std::make_shared<detail::Engine>()) {
  engine_->owner = this;
  detail::check_settings(defaults.settings);
  detail::check_rate_is_used(defaults.settings);
  for (const OptimizerParamGroup& group : groups) add_param_group(group);
  engine_->review(*this, /*has_bare_tensors=*/false);
}

Optimizer::Optimizer(std::vector<torch::Tensor> params, const detail::Options& defaults)
    : Optimizer(std::vector<OptimizerParamGroup>{}, defaults) {
  add_param_group(std::move(params));
  engine_->review(*this, /*has_bare_tensors=*/true);
}

Optimizer::Optimizer(Optimizer&& other) noexcept
    : torch::optim::Optimizer(std::vector<OptimizerParamGroup>{}, nullptr) {
  *this = std::move(other);
}

Optimizer& Optimizer::operator=(Optimizer&& other) noexcept {
  engine_ = std::move(other.engine_);
  if (engine_) engine_->owner = this;
  torch::optim::Optimizer::operator=(std::move(other));
  return *this;
}
Optimizer::~Optimizer() = default;

void Optimizer::add_param_group(const OptimizerParamGroup& group) {
  const torch::optim::OptimizerOptions& options =
      group.has_options() ? group.options() : *defaults_;
  detail::check_rate_is_used(
      detail::checked_settings(options, detail::settings_of(*defaults_).method));
  ska::flat_hash_set<const void*> seen;
  for (const OptimizerParamGroup& other : param_groups_) {
    for (const torch::Tensor& param : other.params()) seen.insert(param.unsafeGetTensorImpl());
  }
  for (const torch::Tensor& param : group.params()) {
    const auto position = std::ssize(seen);
    TORCH_CHECK_VALUE(param.is_leaf(), detail::describe_parameter(param, position),
                      " is not a leaf tensor, so it cannot be optimized");
    TORCH_CHECK_VALUE(seen.insert(param.unsafeGetTensorImpl()).second,
                      detail::describe_parameter(param, position), " is in the optimizer twice");
  }
  param_groups_.emplace_back(group.params(), options.clone());
}

torch::Tensor Optimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  engine_->step(*this);
  // Parameters may have been added or unfrozen.
  if (engine_->backward.ticket() != 0) hook_parameters(/*take_over=*/false);
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  torch::optim::Optimizer::zero_grad(set_to_none);
  engine_->backward.drop_window(*this);
}

std::optional<double> Optimizer::grad_norm() const {
  const at::Tensor& norm = engine_->backward.norm;
  return norm.defined() ? std::optional(norm.item<double>()) : std::nullopt;
}

torch::Tensor Optimizer::projection(const torch::Tensor& param) const {
  const detail::Parameter found = engine_->projected_parameter(*this, param);
  TORCH_CHECK_VALUE(!found.layout.two_sided, found.describe(),
                    " is projected on both sides, so ask for its projections()");
  return detail::dense_projection(found, found.layout.side);
}

std::vector<torch::Tensor> Optimizer::projections(const torch::Tensor& param) const {
  const detail::Parameter found = engine_->projected_parameter(*this, param);
  std::vector<torch::Tensor> all;
  for (const kernels::Side side : detail::basis_sides(found.layout)) {
    all.push_back(detail::dense_projection(found, side));
  }
  return all;
}

std::int64_t Optimizer::skipped_updates() const {
  engine_->skips.settle(*this);
  std::int64_t total = 0;
  for (const detail::Parameter& param : engine_->parameters(*this)) {
    if (param.state != nullptr) total += std::max<std::int64_t>(param.state->skipped, 0);
  }
  return total;
}

}  // namespace slimstep

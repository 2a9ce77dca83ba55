#include "csrc/engine/report.h"
#include "csrc/libtorch/driver.h"
#include "csrc/projections/projection.h"

namespace slimstep {

using detail::Collected;
using torch::optim::OptimizerParamGroup;

// The base gets no groups, since it would replace their options with the defaults.
Optimizer::Optimizer(const std::vector<OptimizerParamGroup>& groups,
                     const detail::Options& defaults)
    : torch::optim::Optimizer(std::vector<OptimizerParamGroup>{}, defaults.clone()),
      driver_(std::make_shared<detail::Driver>()) {
  driver_->owner = this;
  detail::check_options(defaults);
  defaults.rule().check_for_step(defaults, /*is_first=*/false);
  for (const OptimizerParamGroup& group : groups) add_param_group(group);
  detail::review(Collected(*this).all(), /*has_bare_tensors=*/false);
}

Optimizer::Optimizer(std::vector<torch::Tensor> params, const detail::Options& defaults)
    : Optimizer(std::vector<OptimizerParamGroup>{}, defaults) {
  add_param_group(std::move(params));
  detail::review(Collected(*this).all(), /*has_bare_tensors=*/true);
}

Optimizer::Optimizer(Optimizer&& other) noexcept
    : torch::optim::Optimizer(std::vector<OptimizerParamGroup>{}, nullptr) {
  *this = std::move(other);
}

Optimizer& Optimizer::operator=(Optimizer&& other) noexcept {
  driver_ = std::move(other.driver_);
  if (driver_) driver_->owner = this;
  torch::optim::Optimizer::operator=(std::move(other));
  return *this;
}
Optimizer::~Optimizer() = default;

void Optimizer::add_param_group(const OptimizerParamGroup& group) {
  const detail::Options& options = detail::options_in(*this, group);
  detail::check_options(options);
  options.rule().check_for_step(options, /*is_first=*/false);
  ska::flat_hash_set<const void*> seen;
  for (const OptimizerParamGroup& other : param_groups_) {
    for (const torch::Tensor& param : other.params()) seen.insert(param.unsafeGetTensorImpl());
  }
  for (const torch::Tensor& param : group.params()) {
    const auto position = std::ssize(seen);
    TORCH_CHECK_VALUE(param.is_leaf(), detail::describe_parameter(param.name(), position),
                      " is not a leaf tensor, so it cannot be optimized");
    TORCH_CHECK_VALUE(seen.insert(param.unsafeGetTensorImpl()).second,
                      detail::describe_parameter(param.name(), position),
                      " is in the optimizer twice");
  }
  param_groups_.emplace_back(group.params(), options.clone());
}

torch::Tensor Optimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  driver_->engine.step(Collected(*this).all());
  // Parameters may have been added or unfrozen.
  if (driver_->engine.backward.ticket() != 0) hook_parameters(/*take_over=*/false);
  return loss;
}

void Optimizer::zero_grad(bool set_to_none) {
  torch::optim::Optimizer::zero_grad(set_to_none);
  driver_->engine.backward.drop_window({});
}

std::optional<double> Optimizer::grad_norm() const { return driver_->engine.last_grad_norm(); }

torch::Tensor Optimizer::projection(const torch::Tensor& param) const {
  const std::vector<torch::Tensor> sides = projections(param);
  TORCH_CHECK_VALUE(sides.size() == 1,
                    "the parameter is projected on both sides, so ask for its projections()");
  return sides.front();
}

std::vector<torch::Tensor> Optimizer::projections(const torch::Tensor& param) const {
  return detail::dense_projections(Collected(*this, &param).all(), param);
}

MemoryReport Optimizer::memory_report() const {
  std::vector<detail::GroupOutline> groups;
  for (const OptimizerParamGroup& group : param_groups_) {
    const std::optional<detail::Role>& role = detail::options_in(*this, group).role;
    groups.push_back({role ? detail::kRoleNames.at(static_cast<std::size_t>(*role)) : "",
                      group.params().size()});
  }
  return detail::memory_report(driver_->engine, Collected(*this).all(), groups);
}

std::int64_t Optimizer::skipped_updates() const {
  return driver_->engine.skipped_updates(Collected(*this).all());
}

}  // namespace slimstep

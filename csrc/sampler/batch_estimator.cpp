#include "csrc/sampler/batch_estimator.h"

#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "csrc/engine/backward/mode.h"
#include "csrc/ops/device.h"
#include "csrc/ops/norm.h"

namespace slimstep::detail {
namespace {

constexpr double kSmoothing = 0.9;

void add_squared_norm(at::Tensor& total, const at::Tensor& gradient) {
  const c10::NoGradGuard no_grad;
  ops::check_supported(gradient, [] { return std::string("a gradient of AdaptiveSampler's"); });
  const at::Tensor term = ops::squared_norm(gradient);
  total = total.defined() ? total.add(term.to(total.device())) : term;
}

double noise_over_signal(const BatchEstimator::State& state) {
  return state.signal > 0 ? state.noise / state.signal : INFINITY;
}

}  // namespace

BatchEstimator::BatchEstimator(std::vector<at::Tensor> params, double theta, std::int64_t least,
                               std::int64_t most)
    : params(std::move(params)), theta_(theta), least_(least), most_(most) {
  TORCH_CHECK_VALUE(theta > 0 && std::isfinite(theta),
                    "theta must be a finite number above 0, but it is ", theta);
  TORCH_CHECK_VALUE(least >= 2, "min_micro_batches must be at least 2, since noise shows only ",
                    "between micro-batches, but it is ", least);
  TORCH_CHECK_VALUE(most >= least, "max_micro_batches must be at least min_micro_batches, ", least,
                    ", but it is ", most);
  TORCH_CHECK_VALUE(!this->params.empty(),
                    "AdaptiveSampler got no parameters that need a gradient");
  state_.count = least;
}

void BatchEstimator::add(const at::Tensor& gradient) {
  if (!gradient.defined()) return;
  const std::lock_guard lock(mutex_);
  add_squared_norm(squared_norms_, gradient);
}

void BatchEstimator::observe(const std::function<void(const at::Tensor&)>& sum_over_ranks) {
  TORCH_CHECK(squared_norms_.defined(), "observe() must follow a micro-batch's backward");
  // At each micro-batch, since any may be the last, and clipping or zero_grad() may follow it.
  at::Tensor of_average;
  for (const at::Tensor& param : params) {
    const at::Tensor& gradient = param.grad();
    if (gradient.defined() && !is_marker(gradient)) add_squared_norm(of_average, gradient);
  }
  TORCH_CHECK(of_average.defined(), "observe() found no gradients. Call it before zero_grad(), ",
              "and leave out step_in_backward, which frees them.");
  sums_ = at::stack(
      {squared_norms_, of_average.to(squared_norms_.device()), at::ones_like(squared_norms_)});
  if (sum_over_ranks) sum_over_ranks(sums_);
  is_averaged_ = std::any_of(params.begin(), params.end(), has_reducer);
  ++observed_;
}

BatchEstimator::State BatchEstimator::state() const {
  if (observed_ == 0) return state_;
  const at::Tensor on_host = sums_.cpu();
  const double* sum = on_host.data_ptr<double>();
  const double ranks = sum[2];
  // Under DDP the gradients are the average of every rank's micro-batches.
  const double replicas = is_averaged_ ? ranks : 1;
  const double all = static_cast<double>(observed_) * replicas;
  const double a = static_cast<double>(observed_) * sum[0] / ranks;  // Each loss was divided.
  const double b = sum[1] / ranks;
  if (all < 2 || !std::isfinite(a) || !std::isfinite(b) || a == 0) return state_;

  State next = state_;
  next.signal += (1 - kSmoothing) * ((all * b - a) / (all - 1) - next.signal);
  next.noise += (1 - kSmoothing) * (std::max(all * (a - b) / (all - 1), 0.0) - next.noise);
  const double wanted = std::ceil(noise_over_signal(next) / (theta_ * theta_ * replicas));
  const auto last = static_cast<double>(state_.count);
  const double near_last = std::clamp(wanted, std::ceil(last / 2), 2 * last);
  next.count = std::clamp(static_cast<std::int64_t>(near_last), least_, most_);
  return next;
}

std::int64_t BatchEstimator::next_count() {
  state_ = state();
  restart_step();
  return state_.count;
}

std::optional<double> BatchEstimator::critical_count() const {
  const State now = state();
  if (now.signal == 0 && now.noise == 0) return std::nullopt;
  return noise_over_signal(now);
}

void BatchEstimator::load(const State& state) {
  TORCH_CHECK_VALUE(state.version <= State().version, "AdaptiveSampler's checkpoint has format ",
                    "version ", state.version, ", which is newer than this slimstep's ",
                    State().version, "; upgrade slimstep");
  TORCH_CHECK_VALUE(state.count >= 2 && std::isfinite(state.signal) && std::isfinite(state.noise) &&
                        state.noise >= 0,
                    "AdaptiveSampler's checkpoint is damaged");
  state_ = {.count = std::clamp(state.count, least_, most_),
            .signal = state.signal,
            .noise = state.noise};
  restart_step();
}

void BatchEstimator::restart_step() {
  squared_norms_.reset();
  observed_ = 0;
}

}  // namespace slimstep::detail

#include "csrc/methods/adam.h"

#include <cmath>

namespace slimstep::detail {
namespace {

/// Squares below this underflow in fp32, so a smaller eps would let a step divide by zero.
constexpr double kSmallestEps = 1e-20;

double first_correction(const Parameter& param) {
  return 1 - std::pow(std::get<0>(param.settings->betas), static_cast<double>(param.state->step));
}

double root_of_second_correction(const Parameter& param) {
  const double beta2 = std::get<1>(param.settings->betas);
  return std::sqrt(1 - std::pow(beta2, static_cast<double>(param.state->step)));
}

/// η
double step_size(const Parameter& param) {
  const Settings& settings = *param.settings;
  if (!settings.correct_bias) return settings.lr;
  return settings.lr * root_of_second_correction(param) / first_correction(param);
}

void plan_elementwise(const Matrix& matrix, Bucket& bucket, kernels::AdamScalars adam,
                      kernels::StepScalars step) {
  bucket.adamw.push_back({.weights = matrix.weights(),
                          .gradient = matrix.gradient(),
                          .shard = matrix.param.layout.shard,
                          .moments = matrix.moments(),
                          .adam = adam,
                          .step = step,
                          .skipped = matrix.skipped});
}

/// torch's convention: decay comes first, and eps is added after the bias correction.
void plan_adamw(const Matrix& matrix, Bucket& bucket) {
  const Parameter& param = matrix.param;
  const Settings& settings = *param.settings;
  plan_elementwise(matrix, bucket,
                   adam_scalars(settings.betas, settings.eps * root_of_second_correction(param)),
                   {.size = static_cast<float>(step_size(param)),
                    .shrink = static_cast<float>(settings.lr * settings.weight_decay)});
}

}  // namespace

double bias_correction(const Parameter& param) {
  if (!param.settings->correct_bias) return 1;
  return root_of_second_correction(param) / first_correction(param);
}

Slots moment_slots(const Parameter& param) {
  const Layout& layout = param.layout;
  const kernels::Shard shard = layout.moments_shard();
  const at::DimVector sizes = layout.projected() ? layout.stacked({shard.rows, shard.cols})
                                                 : at::DimVector(param.tensor.sizes());
  if (layout.state_format == kernels::StateFormat::Int8) {
    const kernels::Runs runs = layout.moment_runs();
    const at::DimVector scales = layout.runs_by_row ? at::DimVector{runs.rows, runs.per_row, 3}
                                                    : layout.stacked({runs.count(), 3});
    return {{&ParamState::exp_avg, sizes, at::kChar},
            {&ParamState::exp_avg_sq, sizes, at::kByte},
            {&ParamState::moment_scales, scales, at::kFloat}};
  }
  const auto type = layout.state_format == kernels::StateFormat::F32 ? at::kFloat : at::kBFloat16;
  return {{&ParamState::exp_avg, sizes, type, 0, Slot::Cut::Moments},
          {&ParamState::exp_avg_sq, sizes, type, 0, Slot::Cut::Moments}};
}

kernels::AdamScalars adam_scalars(std::tuple<double, double> betas, double eps) {
  const auto [beta1, beta2] = betas;
  return {.beta1 = static_cast<float>(beta1),
          .one_minus_beta1 = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .one_minus_beta2 = static_cast<float>(1 - beta2),
          .eps = static_cast<float>(std::max(eps, kSmallestEps))};
}

kernels::AdamScalars adam_scalars(const Parameter& param) {
  return adam_scalars(param.settings->betas, param.settings->eps);
}

kernels::StepScalars step_then_decay(const Parameter& param, double scale) {
  const double shrink = param.settings->lr * param.settings->weight_decay;
  return {.size = static_cast<float>(step_size(param) * scale * (1 - shrink)),
          .shrink = static_cast<float>(shrink)};
}

void plan_unprojected(const Matrix& matrix, Bucket& bucket) {
  plan_elementwise(matrix, bucket, adam_scalars(matrix.param), step_then_decay(matrix.param));
}

const Rule kAdamWRule{"AdamW", /*can_project=*/false, moment_slots, plan_adamw};

}  // namespace slimstep::detail

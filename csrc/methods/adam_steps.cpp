#include "csrc/methods/adam_steps.h"

namespace slimstep::detail {
namespace {

/// Squares below this underflow in fp32, so a smaller eps would let a step divide by zero.
constexpr double kSmallestEps = 1e-20;

double correction(const Param& param, double beta) {
  return 1 - std::pow(beta, static_cast<double>(param.state->step));
}

}  // namespace

void list_adam_options(Options& options, AdamFields& adam, OptionList& list) {
  list.append({{"lr", &options.common.lr, kSize},
               {"betas", &adam.betas, {"two numbers in [0, 1)", is_decay}},
               {"eps", &adam.eps, kSize}});
  list_moment_options(options, list);
}

kernels::AdamScalars adam_scalars(std::tuple<double, double> betas, double eps) {
  const auto [beta1, beta2] = betas;
  return {.beta1 = static_cast<float>(beta1),
          .one_minus_beta1 = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .one_minus_beta2 = static_cast<float>(1 - beta2),
          .eps = static_cast<float>(std::max(eps, kSmallestEps))};
}

double root_of_second_correction(const Param& param, double beta2) {
  return std::sqrt(correction(param, beta2));
}

double bias_correction(const Param& param, const AdamFields& adam) {
  const auto [beta1, beta2] = adam.betas;
  return adam.correct_bias ? root_of_second_correction(param, beta2) / correction(param, beta1) : 1;
}

double step_size(const Param& param, const AdamFields& adam) {
  const auto [beta1, beta2] = adam.betas;
  const double lr = param.options->common.lr;
  return adam.correct_bias ? lr * root_of_second_correction(param, beta2) / correction(param, beta1)
                           : lr;
}

kernels::StepScalars step_then_decay(const Param& param, const AdamFields& adam, double scale) {
  const double shrink = param.options->common.lr * param.options->common.weight_decay;
  return decay_then_step(param, step_size(param, adam) * scale * (1 - shrink));
}

kernels::StepScalars decay_then_step(const Param& param, double size) {
  const CommonFields& common = param.options->common;
  return {.size = static_cast<float>(size),
          .shrink = static_cast<float>(common.lr * common.weight_decay)};
}

kernels::AdamWJob elementwise_job(const Matrix& matrix, kernels::AdamScalars adam,
                                  kernels::StepScalars step) {
  return {.weights = matrix.weights(),
          .gradient = matrix.gradient(),
          .clip = matrix.param.clip,
          .shard = matrix.param.layout.shard,
          .moments = moments_of(matrix),
          .adam = adam,
          .step = step,
          .skipped = matrix.skipped};
}

void plan_adamw(const Matrix& matrix, const AdamFields& adam, Bucket& bucket) {
  const Param& param = matrix.param;
  const double eps = adam.eps * root_of_second_correction(param, std::get<1>(adam.betas));
  bucket.add(0, &kernels::Backend::adamw,
             elementwise_job(matrix, adam_scalars(adam.betas, eps),
                             decay_then_step(param, step_size(param, adam))));
}

void plan_unprojected(const Matrix& matrix, const AdamFields& adam, Bucket& bucket) {
  bucket.add(0, &kernels::Backend::adamw,
             elementwise_job(matrix, adam_scalars(adam.betas, adam.eps),
                             step_then_decay(matrix.param, adam)));
}

}  // namespace slimstep::detail

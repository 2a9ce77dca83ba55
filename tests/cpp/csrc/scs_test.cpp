#include <torch/serialize.h>

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

TEST_P(OptimizerTest, scs_adamw_follows_the_definition) {
  const at::Tensor start = noise({70, 301}, 0).mul(0.02);
  const at::Tensor param = start.to(on_target(), false, /*copy=*/true).requires_grad_();
  SCSAdamW optimizer({param}, SCSAdamWOptions(1e-2).weight_decay(0.1));
  at::Tensor weights = start.to(at::kDouble);
  at::Tensor direction;
  at::Tensor second = at::zeros_like(weights);
  for (int step = 1; step <= 20; ++step) {
    // A steady part of changing size takes λ to both of its bounds.
    const at::Tensor given =
        noise(start.sizes(), 1).mul(step % 4).add(noise(start.sizes(), step + 1), 0.3);
    param.mutable_grad() = given.to(on_target());
    optimizer.step();
    const at::Tensor g = given.to(at::kDouble);
    if (step == 1) direction = g;
    const at::Tensor lambda =
        ((g * g - direction * g).sum() / (direction - g).square().sum()).nan_to_num().clamp(0, 0.9);
    direction = lambda * direction + (1 - lambda) * g;
    second = 0.999 * second + 0.001 * g * g;
    weights = weights * (1 - 1e-3) -
              1e-2 * direction / ((second / (1 - std::pow(0.999, step))).sqrt() + 1e-8);
  }
  EXPECT_LT(change_error(param.detach().cpu(), weights, start), 1e-4);
}

TEST(AdaptiveSampler, finds_a_known_ratio_of_noise_to_signal_and_resumes) {
  const at::Tensor param = at::zeros({5000}).requires_grad_();
  AdaptiveSampler sampler({param, param}, /*theta=*/1);
  std::int64_t seed = 0;
  for (int step = 0; step < 30; ++step) {
    const std::int64_t count = sampler.next_count();
    for (std::int64_t i = 0; i < count; ++i) {
      param.mul(noise({5000}, ++seed).mul(std::sqrt(9.5)).add(1)).sum().div(count).backward();
      sampler.observe();
    }
    param.mutable_grad().reset();
  }
  EXPECT_NEAR(sampler.critical_count().value_or(0), 9.5, 0.4);
  std::stringstream file;
  torch::save(sampler, file);
  AdaptiveSampler resumed({param}, /*theta=*/1);
  torch::load(resumed, file);
  EXPECT_EQ(resumed.next_count(), 10);
  EXPECT_EQ(resumed.critical_count(), sampler.critical_count());
}

}  // namespace
}  // namespace slimstep::testing

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

TEST_P(OptimizerTest, slim_follows_the_definition) {
  const at::Tensor start = noise({130, 601}, 0).mul(0.02);
  const at::Tensor param = start.to(on_target(), false, /*copy=*/true).requires_grad_();
  Slim optimizer({param}, SlimOptions(1e-2).weight_decay(0.1));
  const at::Tensor sizes = noise({130, 1}, 1).exp() * noise({601}, 2).exp();
  at::Tensor weights = start.to(at::kDouble);
  at::Tensor rows = at::zeros({130, 1}, at::kDouble);
  at::Tensor cols;
  for (int step = 1; step <= 20; ++step) {
    const at::Tensor given = noise(start.sizes(), step + 2).mul(sizes).mul(step == 15 ? 9 : 1);
    param.mutable_grad() = given.to(on_target());
    optimizer.step();
    const at::Tensor g = given.to(at::kDouble);
    const double weight = 1 - std::pow(0.99, step);
    if (step == 1) cols = g.square().mean(0);
    const at::Tensor scaled = g / (cols / cols.mean() + 1e-4).sqrt();
    const at::Tensor x = scaled.square().mean(1, /*keepdim=*/true);
    rows = 0.99 * rows + 0.01 * x;
    weights =
        weights * (1 - 1e-3) - 1e-2 * scaled / ((rows / weight).maximum(x / 4).sqrt() + 1e-12);
    cols = cols + (g.square().mean(0) - cols) * (0.01 / weight);
  }
  EXPECT_LT(change_error(param.detach().cpu(), weights, start), 1e-5);
}

}  // namespace
}  // namespace slimstep::testing

#include <torch/nn/utils/clip_grad.h>

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

TEST_P(OptimizerTest, max_grad_norm_gives_the_weights_of_clip_grad_norm) {
  for (const Recipe& recipe : all_recipes()) {
    // A code that rounds the other way would hide the difference that is looked for.
    if (recipe.name.ends_with("8bit")) continue;
    const Tensors own = make_params(on_target());
    const Tensors clipped = make_params(on_target());
    const at::Tensor start = flattened(own);
    const auto optimizer = recipe.build(own);
    const auto pair = recipe.build(clipped);
    auto& options = dynamic_cast<detail::Options&>(optimizer->param_groups()[0].options());
    options.common.max_grad_norm = 60;
    for (std::int64_t step = 0; step < 3; ++step) {
      take_steps(*optimizer, step, step + 1);
      for (std::size_t i = 0; i < own.size(); ++i)
        clipped[i].mutable_grad() = own[i].grad().clone();
      const double norm = torch::nn::utils::clip_grad_norm_(clipped, 60);
      pair->step();
      EXPECT_NEAR(optimizer->grad_norm().value_or(0), norm, 1e-3) << recipe.name;
    }
    EXPECT_LT(change_error(flattened(own), flattened(clipped), start), 1e-5) << recipe.name;
  }
}

}  // namespace
}  // namespace slimstep::testing

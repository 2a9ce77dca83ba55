#include "tests/cpp/csrc/ranks.h"

namespace slimstep::testing {
namespace {

TEST_P(OptimizerTest, shards_take_the_steps_of_the_whole_and_skip_together) {
  const Quiet quiet;
  for (const Recipe& recipe : all_recipes()) {
    if (recipe.name.ends_with("8bit")) continue;
    // The last two leave one rank with nothing.
    for (const at::DimVector& sizes : {at::DimVector{31, 17}, {17, 31}, {1, 9}, {9, 1}}) {
      const at::Tensor start = noise(sizes, 0).mul(0.02).to(on_target());
      Tensors gradients;
      for (int step = 1; step <= 5; ++step) {
        gradients.push_back(noise(sizes, step).mul(step).to(on_target()));
      }
      gradients[2][0][0].fill_(NAN);
      const at::Tensor whole = start.clone().requires_grad_();
      const auto optimizer = recipe.build({whole});
      for (const at::Tensor& gradient : gradients) {
        whole.mutable_grad() = gradient;
        optimizer->step();
      }
      for (const int dim : {0, 1}) {
        SCOPED_TRACE(c10::str(recipe.name, " of ", at::IntArrayRef(sizes), " cut along ", dim));
        const auto sharded =
            run_sharded(detail::as_ours(optimizer->defaults()), start, gradients, dim);
        EXPECT_LT(change_error(sharded.weights, whole, start), 1e-4);
        EXPECT_EQ(sharded.skipped_updates, (std::array<std::int64_t, 2>{1, 1}));
      }
    }
  }
}

}  // namespace
}  // namespace slimstep::testing

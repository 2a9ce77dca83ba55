#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <regex>

#include "csrc/libtorch/driver.h"
#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

std::string saved(const torch::optim::Optimizer& optimizer) {
  std::ostringstream bytes;
  torch::save(optimizer, bytes);
  return bytes.str();
}

void load(Optimizer& optimizer, const std::string& bytes) {
  std::istringstream stream(bytes);
  torch::load(optimizer, stream);
}

TEST_P(OptimizerTest, resuming_at_any_step_gives_the_same_bits) {
  for (const Recipe& recipe : all_recipes()) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
      const Tensors unbroken = make_params(on_target(type));
      take_steps(*recipe.build(unbroken), 0, 6);
      // A new optimizer, over tensors at new addresses, for every step.
      Tensors params = make_params(on_target(type));
      std::string checkpoint = saved(*recipe.build(params));
      for (int step = 0; step < 6; ++step) {
        for (at::Tensor& param : params) param = param.detach().clone().requires_grad_();
        const auto optimizer = recipe.build(params);
        optimizer->param_groups()[0].options().set_lr(5);
        load(*optimizer, checkpoint);
        take_steps(*optimizer, step, step + 1);
        checkpoint = saved(*optimizer);
      }
      EXPECT_TRUE(flattened(params).equal(flattened(unbroken))) << recipe.name << ' ' << type;
    }
  }
}

TEST(Load, says_what_is_wrong_with_a_checkpoint_and_changes_nothing) {
  const std::vector<Recipe> recipes = all_recipes();
  auto checkpoint = [](const Recipe& recipe, const Tensors& params, std::int64_t version = 1) {
    const auto optimizer = recipe.build(params);
    optimizer->param_groups()[0].options().set_lr(5);
    take_steps(*optimizer, 0, 1);
    detail::Collected(*optimizer).all().back().state->version = version;
    return saved(*optimizer);
  };
  const Recipe& mini = recipes[1];
  Tensors narrower = make_params();
  narrower[1] = at::zeros({16, 53}).requires_grad_();
  const std::string whole = checkpoint(mini, make_params());

  const Tensors params = make_params();
  const auto optimizer = mini.build(params);
  take_steps(*optimizer, 0, 2);
  auto error = [&](const std::string& bytes) { return error_of([&] { load(*optimizer, bytes); }); };
  EXPECT_MENTIONS(error(checkpoint(mini, narrower)), "shape");
  EXPECT_MENTIONS(error(checkpoint(mini, {make_params()[0]})), "1 parameters");
  EXPECT_MENTIONS(error(checkpoint(recipes[0], make_params())), "another method: AdamW");
  EXPECT_MENTIONS(error(saved(torch::optim::SGD(make_params(), 0.1))), "another method");
  EXPECT_MENTIONS(error(checkpoint(mini, make_params(), 3)), "newer");
  // torch's reader words it by where the cut falls.
  const std::string cut_off = error(whole.substr(0, whole.size() / 2));
  EXPECT_TRUE(std::regex_search(cut_off, std::regex("zip archive|reader failed"))) << cut_off;

  take_steps(*optimizer, 2, 4);
  const Tensors undisturbed = make_params();
  take_steps(*mini.build(undisturbed), 0, 4);
  EXPECT_TRUE(flattened(params).equal(flattened(undisturbed)));
}

}  // namespace
}  // namespace slimstep::testing

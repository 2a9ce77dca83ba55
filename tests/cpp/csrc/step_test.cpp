#include <ATen/Parallel.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

SLIMSTEP_ON_EVERY_TARGET(OptimizerTest);

TEST_P(OptimizerTest, every_method_takes_the_steps_of_the_default_cpu_kernels) {
  for (const Recipe& recipe : all_recipes()) {
    SetUp();
    const Tensors params = make_params(on_target());
    take_steps(*recipe.build(params), 0, 8);
    TearDown();
    const Tensors expected = make_params();
    take_steps(*recipe.build(expected), 0, 8);
    // A last-place difference can tip a stochastic rounding to the next 8-bit code.
    const double tolerance = recipe.name.ends_with("8bit") ? 5e-3 : 1e-4;
    EXPECT_LT(change_error(flattened(params), flattened(expected), flattened(make_params())),
              tolerance)
        << recipe.name;
  }
}

TEST_P(OptimizerTest, adamw_follows_libtorchs) {
  const Tensors params = make_params(on_target());
  const Tensors expected = make_params(on_target());
  AdamW ours(params, AdamWOptions(1e-2).weight_decay(0.1));
  torch::optim::AdamW theirs(expected, torch::optim::AdamWOptions(1e-2).weight_decay(0.1));
  for (int step = 0; step < 10; ++step) {
    take_steps(ours, step, step + 1);
    for (std::size_t i = 0; i < params.size(); ++i) expected[i].mutable_grad() = params[i].grad();
    theirs.step();
  }
  EXPECT_LT(change_error(flattened(params), flattened(expected), flattened(make_params())), 1e-5);
}

TEST_P(OptimizerTest, a_nan_is_skipped_and_counted) {
  for (const Recipe& recipe : all_recipes()) {
    const Tensors params = make_params(on_target());
    const auto optimizer = recipe.build(params);
    take_steps(*optimizer, 0, 3);
    params[1].grad()[2][3].fill_(NAN);
    optimizer->step();
    take_steps(*optimizer, 4, 6);
    EXPECT_TRUE(flattened(params).isfinite().all().item<bool>()) << recipe.name;
    EXPECT_EQ(optimizer->skipped_updates(), 1) << recipe.name;
  }
}

TEST_P(OptimizerTest, a_name_and_a_seed_give_the_same_projection_in_every_release) {
  torch::nn::Linear layer(6, 8);
  layer->to(on_target().device());
  const auto options = ApolloOptions().rank(2).seed(3);
  Apollo optimizer(param_groups(*layer, options), options);
  take_steps(optimizer, 0, 1);
  const at::Tensor corner = optimizer.projection(layer->weight).slice(0, 0, 2).flatten().cpu();
  EXPECT_TRUE(corner.allclose(at::tensor({0.5139F, 0.3420F, 0.4518F, -0.2997F}), 0, 1e-4))
      << corner;
}

TEST(Groups, keep_their_own_options_when_given_at_first_or_later) {
  const Tensors params = make_params();
  auto own = [](double lr, int rank) { return ApolloOptions(lr).rank(rank).clone(); };
  Apollo optimizer(
      {OptimizerParamGroup({params[0]}, own(0.5, 7)), OptimizerParamGroup({params[3]})},
      ApolloOptions(0.1));
  optimizer.add_param_group({{params[1]}, own(0.25, 3)});
  take_steps(optimizer, 0, 1);
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.5);
  EXPECT_EQ(optimizer.param_groups()[1].options().get_lr(), 0.1);
  EXPECT_EQ(optimizer.param_groups()[2].options().get_lr(), 0.25);
  EXPECT_EQ(optimizer.projection(params[0]).size(1), 7);
  EXPECT_EQ(optimizer.projection(params[1]).size(1), 3);
}

TEST(Groups, refuse_bad_or_foreign_options_and_repeated_parameters) {
  const Tensors params = make_params();
  EXPECT_MENTIONS(error_of([&] { const Apollo bad(params, ApolloOptions().rank(0)); }), "rank");
  AdamW optimizer(Tensors{params[0]});
  auto add = [&](const OptimizerParamGroup& group) {
    return error_of([&] { optimizer.add_param_group(group); });
  };
  EXPECT_MENTIONS(add({{params[1]}, ApolloOptions().clone()}), "APOLLO");
  EXPECT_MENTIONS(add({{params[1]}, std::make_unique<torch::optim::AdamWOptions>()}), "slimstep");
  EXPECT_MENTIONS(add({{params[0]}, nullptr}), "twice");
  EXPECT_EQ(optimizer.param_groups().size(), 1);
  optimizer.param_groups()[0].options().set_lr(-1);
  EXPECT_MENTIONS(error_of([&] { take_steps(optimizer, 0, 1); }), "lr must be");
}

TEST(Groups, of_a_model_project_its_layers_and_not_its_embedding_or_head) {
  torch::nn::Sequential model({{"embed", torch::nn::Embedding(50, 16)},
                               {"up", torch::nn::Linear(16, 32)},
                               {"down", torch::nn::Linear(32, 16)},
                               {"head", torch::nn::Linear(16, 50)}});
  const auto options = ApolloOptions(1e-2).weight_decay(0.1);
  const auto groups = param_groups(*model, options);
  ASSERT_EQ(groups.size(), 3);
  auto options_of = [&](int i) { return dynamic_cast<const ApolloOptions&>(groups[i].options()); };
  EXPECT_EQ(groups[0].params().size(), 2);
  EXPECT_EQ(options_of(0).rank(), 128);
  EXPECT_EQ(groups[1].params().size(), 2);
  EXPECT_EQ(options_of(1).rank(), std::nullopt);
  EXPECT_EQ(options_of(1).weight_decay(), 0.1);
  EXPECT_EQ(options_of(2).weight_decay(), 0);
  EXPECT_EQ(Apollo(groups, options).memory_report().groups[0].state_bytes,
            2 * (2 * 32 * 16 + 1) * 4);
  EXPECT_EQ(param_groups(*model, options, {"u."})[0].params().size(), 1);
  EXPECT_MENTIONS(error_of([&] { param_groups(*model, options, {"attn"}); }),
                  "up.weight, down.weight");
}

TEST(Step, runs_a_closure_with_gradients_and_obeys_a_scheduler) {
  torch::nn::Linear layer(8, 8);
  const auto options = ApolloOptions::mini(1e-2);
  Apollo optimizer(param_groups(*layer, options), options);
  torch::optim::StepLR scheduler(optimizer, 20, 0);
  auto closure = [&] {
    optimizer.zero_grad();
    at::Tensor loss = layer(noise({16, 8}, 0)).square().mean();
    loss.backward();
    return loss;
  };
  const at::NoGradGuard no_grad;
  std::vector<float> losses;
  for (int step = 0; step < 30; ++step) {
    losses.push_back(optimizer.step(closure).item<float>());
    scheduler.step();
  }
  EXPECT_LT(losses[20], losses[0] / 2);
  EXPECT_EQ(losses[29], losses[22]);
}

TEST(Step, shares_its_kernels_among_torchs_threads) {
  at::set_num_threads(2);
  std::atomic<int> parts = 0;
  ops::Device::open(at::kCPU).queue.parallel_for(
      2, [](void* count, std::int64_t, std::int64_t) { ++*static_cast<std::atomic<int>*>(count); },
      &parts);
  EXPECT_EQ(parts, 2);
}

}  // namespace
}  // namespace slimstep::testing

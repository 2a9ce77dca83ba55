#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include "csrc/engine/backward/marker.h"
#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

void run_backward(const Tensors& params, std::int64_t batch) {
  at::Tensor loss = at::zeros({}, params[0].options());
  for (const at::Tensor& param : params) {
    loss = loss + param.mul(noise(param.sizes(), batch).to(param.options())).sum();
  }
  loss.backward();
}

TEST_P(OptimizerTest, stepping_in_backward_gives_the_ordinary_loops_weights) {
  for (const Recipe& recipe : all_recipes()) {
    auto final_weights = [&](bool in_backward) {
      const Tensors params = make_params(on_target());
      const auto optimizer = recipe.build(params);
      if (in_backward) optimizer->step_in_backward(2);
      for (int batch = 1; batch <= 5; ++batch) {
        run_backward(params, batch);
        if (batch % 2 != 0 && batch != 5) continue;
        EXPECT_EQ(params[3].grad().defined() && !detail::is_marker(params[3].grad()),
                  !in_backward || batch == 5);
        optimizer->step();
        optimizer->zero_grad();
      }
      return flattened(params);
    };
    EXPECT_LT(change_error(final_weights(true), final_weights(false), flattened(make_params())),
              1e-3)
        << recipe.name;
  }
}

TEST_P(OptimizerTest, holding_no_gradients_frees_each_in_its_own_pass) {
  for (const Recipe& recipe : all_recipes()) {
    const Tensors params = make_params(on_target());
    const auto optimizer = recipe.build(params);
    optimizer->step_in_backward(2, std::nullopt, /*hold_gradients=*/false);
    for (int batch = 1; batch <= 4; ++batch) {
      run_backward(params, batch);
      if (batch % 2 == 0) optimizer->step();
      for (const at::Tensor& param : params) EXPECT_FALSE(param.grad().defined()) << recipe.name;
    }
    EXPECT_FALSE(flattened(params).equal(flattened(make_params()))) << recipe.name;
  }
}

TEST(Backward, four_passes_without_held_gradients_are_four_steps_at_half_the_rate) {
  const Tensors params = make_params();
  const Tensors expected = make_params();
  AdamW optimizer(params, AdamWOptions(1e-2).weight_decay(0.2));
  AdamW ordinary(expected, AdamWOptions(5e-3).weight_decay(0.1));
  optimizer.step_in_backward(4, std::nullopt, /*hold_gradients=*/false);
  for (int batch = 0; batch < 8; ++batch) {
    run_backward(params, batch);
    run_backward(expected, batch);
    ordinary.step();
    ordinary.zero_grad();
  }
  EXPECT_LT(change_error(flattened(params), flattened(expected), flattened(make_params())), 1e-5);
}

TEST(Backward, follows_a_moved_optimizer_and_ends_with_remove_or_the_optimizer) {
  const Tensors params = make_params();
  AdamW first(params);
  const BackwardHandle handle = first.step_in_backward(2);
  auto moved = std::make_unique<AdamW>(std::move(first));
  handle.accumulation_steps(1);
  run_backward(params, 0);
  EXPECT_EQ(moved->state().size(), params.size());
  EXPECT_GT(moved->grad_norm().value_or(0), 0);

  const BackwardHandle newer = moved->step_in_backward();
  handle.remove();
  EXPECT_EQ(newer.accumulation_steps(), 1);
  newer.remove();
  run_backward(params, 1);
  EXPECT_TRUE(params[0].grad().defined());

  moved->step_in_backward();
  moved.reset();
  const at::Tensor before = flattened(params);
  run_backward(params, 2);
  EXPECT_TRUE(flattened(params).equal(before));
}

TEST(Backward, step_may_be_left_out) {
  auto final_weights = [](bool calls_step) {
    const Tensors params = make_params();
    AdamW optimizer(params);
    optimizer.step_in_backward();
    for (int batch = 0; batch < 3; ++batch) {
      run_backward(params, batch);
      if (calls_step) optimizer.step();
    }
    return flattened(params);
  };
  EXPECT_TRUE(final_weights(false).equal(final_weights(true)));
}

TEST(Backward, a_loop_that_clips_or_steps_twice_raises) {
  const Tensors params = make_params();
  AdamW optimizer(params);
  optimizer.step_in_backward();
  run_backward(params, 0);
  const double norm = torch::nn::utils::clip_grad_norm_(params, 1);
  EXPECT_NEAR(norm, optimizer.grad_norm().value_or(0), 1e-4);
  EXPECT_MENTIONS(error_of([&] { optimizer.step(); }), "approx_max_grad_norm");
  for (const int batch : {1, 2}) run_backward(params, batch);
  EXPECT_MENTIONS(error_of([&] { optimizer.step(); }), "accumulation_steps");
}

torch::nn::Sequential int8_network(std::int64_t seed) {
  at::manual_seed(seed);
  return torch::nn::Sequential(Int8Linear(300, 20), torch::nn::Tanh(), Int8Linear(20, 4));
}

template <class From, class To>
void copy_through_archive(const From& from, To& to) {
  std::stringstream stream;
  torch::save(from, stream);
  torch::load(to, stream);
}

TEST_P(OptimizerTest, int8_layers_train_in_backward_and_resume_with_the_same_bits) {
  const at::Tensor input = noise({8, 300}, 0).to(on_target());
  auto train = [&](torch::nn::Sequential& model, int steps) {
    for (int step = 0; step < steps; ++step) model->forward(input).square().mean().backward();
    return model->forward(input).square().mean().item<float>();
  };
  auto check = [&]<class Class>(std::type_identity<Class>, const auto& options) {
    auto model = int8_network(0);
    auto resumed = int8_network(1);
    model->to(input.device());
    resumed->to(input.device());
    Class optimizer(param_groups(*model, options), options);
    Class fresh(param_groups(*resumed, options), options);
    optimizer.step_in_backward(1, 0.1);
    fresh.step_in_backward(1, 0.1);
    const float start = train(model, 0);
    train(model, 4);
    copy_through_archive(model, resumed);
    copy_through_archive(optimizer, fresh);
    const float end = train(model, 6);
    EXPECT_LT(end, start / 2);
    EXPECT_EQ(train(resumed, 6), end);
  };
  check(std::type_identity<Apollo>(), ApolloOptions(3e-3).rank(4));
  check(std::type_identity<GaLore>(), GaLoreOptions(3e-3).rank(4).scale(1));
  check(std::type_identity<AdamW>(), AdamWOptions(1e-3).state_bits(8));
  check(std::type_identity<AdamW>(), AdamWOptions(1e-3));
}

TEST(Int8Linear, stays_int8_through_conversion_and_cloning_and_loads_a_float_layer) {
  const torch::nn::Linear floats(300, 20);
  floats->weight.detach()[3][5] = 4;  // An outlier, which is kept apart.
  Int8Linear layer(300, 20);
  copy_through_archive(floats, layer);
  EXPECT_TRUE(layer->dequantized_weight().equal(Int8Linear(floats)->dequantized_weight()));
  const at::Tensor input = noise({3, 300}, 0);
  EXPECT_TRUE(layer(input).allclose(floats.ptr()->forward(input), 0, 1e-2));

  const auto twin = std::dynamic_pointer_cast<Int8LinearImpl>(layer->clone());
  twin->to(at::kBFloat16);
  EXPECT_TRUE(
      twin->forward(input.to(at::kBFloat16)).to(at::kFloat).allclose(layer(input), 1e-2, 3e-2));
  EXPECT_EQ(twin->named_buffers()["codes"].scalar_type(), at::kByte);
  EXPECT_EQ(twin->weight.storage().nbytes(), 2);

  Int8Linear loaded(300, 20);
  copy_through_archive(layer, loaded);
  EXPECT_TRUE(loaded->dequantized_weight().allclose(floats->weight, 0, 3e-4));

  Int8Linear narrower(200, 20);
  EXPECT_MENTIONS(error_of([&] { copy_through_archive(layer, narrower); }), "shape");
}

TEST(Int8Linear, makes_another_librarys_optimizer_fail) {
  Int8Linear layer(30, 20);
  torch::optim::SGD optimizer(layer->parameters(), 0.1);
  layer(noise({3, 30}, 0)).sum().backward();
  EXPECT_NE(error_of([&] { optimizer.step(); }), "");
}

}  // namespace
}  // namespace slimstep::testing

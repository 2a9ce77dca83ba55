// A whole method in one file, from kernels that exist. The engine has never heard of it.
#include <torch/serialize.h>

#include "tests/cpp/csrc/ranks.h"

namespace slimstep::testing {
namespace {

class ToyOptions : public detail::CommonOptions<ToyOptions> {
  using Self = ToyOptions;

 public:
  [[nodiscard]] const detail::Rule& rule() const override;

  struct {
    double memory = 0.5;
  } own;
  SLIMSTEP_OPTION(own, memory)
};

/// SGD with each row divided by the root of a moving average of its squared norms.
struct ToyRule : detail::Rule {
  enum Stage : std::uint8_t { kNorms, kScales, kUpdate };

  ToyRule() : Rule(1000, "Toy") {}

  void list_options(detail::Options& options, detail::OptionList& list) const override {
    auto& own = static_cast<ToyOptions&>(options);
    list.append({{"lr", &own.lr(), detail::kSize},
                 {"memory", &own.memory(), {"a number in [0, 1)", detail::is_decay}}});
  }

  void list_slots(const detail::Param& param, detail::Slots& slots) const override {
    slots.tensors.push_back(
        {"row_squares", {param.layout.shard.rows}, at::kFloat, /*dims=*/{0}, /*initial=*/1});
  }

  [[nodiscard]] std::int64_t most_scratch(const detail::Param& param) const override {
    return 4 * param.layout.shard.global_rows;
  }

  void plan(const detail::Matrix& matrix, detail::Bucket& bucket) const override {
    const detail::Layout& layout = matrix.param.layout;
    const auto& options = matrix.param.options_as<ToyOptions>();
    const std::int64_t rows = layout.shard.rows;
    auto* scales = bucket.workspace.take<float>(rows);
    bucket.add(kNorms, &kernels::Backend::reduce,
               {.gradient = matrix.gradient(),
                .shard = layout.shard,
                .squared_norms = scales,
                .skipped = matrix.skipped});
    bucket.sum(kNorms, layout, detail::kOtherColumns, scales, rows);
    bucket.sum(kNorms, layout, detail::kOtherParts, matrix.skipped, 1);
    bucket.call(kScales, [matrix, scales, rows, &options, &bucket] {
      const at::Tensor norms = bucket.workspace.view(scales, {rows});
      const at::Tensor& squares = matrix.param.state->tensor("row_squares");
      const at::Tensor is_taken = bucket.workspace.view(matrix.skipped, {1}).eq(0);
      squares.copy_(squares.lerp(norms, 1 - options.memory()).where(is_taken, squares));
      norms.copy_(squares.rsqrt());
    });
    bucket.add(kUpdate, &kernels::Backend::update,
               {.weights = matrix.weights(),
                .direction = matrix.gradient(),
                .shard = layout.shard,
                .scales = scales,
                .step = {.size = static_cast<float>(options.lr())},
                .skipped = matrix.skipped});
  }
};

const detail::Rule& ToyOptions::rule() const {
  static const ToyRule rule;
  return rule;
}

using Toy = detail::OptimizerWith<ToyOptions>;

TEST_P(OptimizerTest, a_toy_method_follows_its_rule_whole_and_sharded) {
  const auto options = ToyOptions().lr(0.1).memory(0.75);
  const at::Tensor start = noise({21, 13}, 0).to(on_target());
  const at::Tensor weights = start.clone().requires_grad_();
  Toy toy(Tensors{weights}, options);
  at::Tensor expected = start.clone();
  at::Tensor squares = at::ones({21, 1}, on_target());
  const Quiet quiet;
  Tensors gradients{noise({21, 13}, 9).to(on_target())};
  gradients[0][0][0].fill_(NAN);
  weights.mutable_grad() = gradients[0];
  toy.step();
  for (int step = 1; step <= 3; ++step) {
    weights.mutable_grad() = gradients.emplace_back(noise({21, 13}, step).to(on_target()));
    toy.step();
    squares = 0.75 * squares + 0.25 * weights.grad().square().sum(1, /*keepdim=*/true);
    expected -= 0.1 * weights.grad() / squares.sqrt();
  }
  EXPECT_LT(change_error(weights, expected, start), 1e-5);
  for (const int dim : {0, 1}) {
    EXPECT_LT(change_error(run_sharded(options, start, gradients, dim).weights, expected, start),
              1e-5);
  }
}

TEST_P(OptimizerTest, a_toy_method_resumes_with_its_options_and_state) {
  const Tensors unbroken = make_params(on_target());
  const Tensors broken = make_params(on_target());
  Toy whole(unbroken, ToyOptions().memory(0.9));
  Toy first(broken, ToyOptions().memory(0.9));
  Toy second(broken, {});
  take_steps(whole, 0, 4);
  take_steps(first, 0, 2);
  std::stringstream archive;
  torch::save(first, archive);
  torch::load(second, archive);
  take_steps(second, 2, 4);
  EXPECT_TRUE(flattened(broken).equal(flattened(unbroken)));
}

TEST(ToyMethod, has_its_options_checked_and_its_state_reported) {
  EXPECT_MENTIONS(error_of([] { Toy(make_params(), ToyOptions().memory(1)); }), "memory must be");
  EXPECT_EQ(Toy(make_params(), {}).memory_report().state_bytes, 4 * (40 + 17 + 6 + 19));
}

}  // namespace
}  // namespace slimstep::testing

#include <ATen/record_function.h>

#include "csrc/ops/products.h"
#include "csrc/ops/self_check.h"
#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

/// The launches of each of two steps, on matrices that are tall and wide in turn.
std::vector<std::int64_t> launches(const Recipe& recipe, int matrices, int vectors = 0) {
  Tensors params;
  for (int i = 0; i < matrices; ++i) params.push_back(noise({i % 2 == 0 ? 24 : 8, 16}, i));
  for (int i = 0; i < vectors; ++i) params.push_back(noise({8}, i));
  for (const at::Tensor& param : params) param.requires_grad_();
  const auto optimizer = recipe.build(params);
  std::vector<std::int64_t> counts;
  ops::replace_cpu_backend(&emulator::backend());
  ops::self_check(ops::Device::open(at::kCPU));
  for (const int step : {0, 1}) {
    const std::int64_t before = emulator::launch_count();
    take_steps(*optimizer, step, step + 1);
    counts.push_back(emulator::launch_count() - before);
  }
  ops::replace_cpu_backend(nullptr);
  return counts;
}

TEST(Buckets, a_bucket_takes_at_most_six_up_to_the_tables_capacity) {
  constexpr int kCapacity = kernels::kTableCapacity;
  const std::map<std::string, std::int64_t> expected{
      {"slim", 6}, {"mini", 6}, {"sketch", 6}, {"adamw_8bit", 1}};
  std::vector<Recipe> recipes = all_recipes();
  std::erase_if(recipes, [&](const Recipe& recipe) { return !expected.contains(recipe.name); });
  ASSERT_EQ(recipes.size(), expected.size());
  for (const Recipe& recipe : recipes) {
    SCOPED_TRACE(recipe.name);
    std::vector<std::int64_t> each_step(2, expected.at(recipe.name));
    // Here the host can see that Slim needs no more surveys.
    if (recipe.name == "slim") each_step.back() = 3;
    EXPECT_EQ(launches(recipe, 2), each_step);
    EXPECT_EQ(launches(recipe, kCapacity), each_step);
    EXPECT_LE(launches(recipe, 2 * kCapacity).back(), 2 * each_step.back());
  }
}

TEST(Buckets, parameters_that_are_not_projected_share_one_more) {
  const Recipe mini = recipe<Apollo>("mini", ApolloOptions::mini(1e-2));
  EXPECT_EQ(launches(mini, 2, /*vectors=*/30).back(), 7);
}

/// Counts the emulator's launches, and the calls of ATen that a GPU would run or wait for.
class Launches : public ::testing::Test {
 protected:
  void SetUp() override {
    ops::replace_cpu_backend(&emulator::backend());
    ops::self_check(ops::Device::open(at::kCPU));
  }
  void TearDown() override { ops::replace_cpu_backend(nullptr); }

  struct Counts {
    std::int64_t launches = 0, waits = 0;
  };

  static Counts count(const std::function<void()>& action) {
    static Counts counts;
    static int depth = 0;
    static const std::set<std::string_view> views_and_allocations{
        "aten::empty",  "aten::empty_strided", "aten::as_strided",  "aten::view",
        "aten::t",      "aten::transpose",     "aten::slice",       "aten::narrow",
        "aten::select", "aten::detach",        "aten::resolve_neg", "aten::contiguous",
        "aten::to"};
    static std::vector<bool> counted;
    const auto handle = at::addThreadLocalCallback(
        at::RecordFunctionCallback(
            [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
              const std::string_view name = call.name();
              const bool counts_here = depth == 0 && !views_and_allocations.contains(name);
              counts.launches += counts_here ? 1 : 0;
              counts.waits += name == "aten::item" && depth == 0 ? 1 : 0;
              depth += counted.emplace_back(counts_here) ? 1 : 0;
              return nullptr;
            },
            [](const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) {
              depth -= counted.back() ? 1 : 0;
              counted.pop_back();
            })
            .scopes({at::RecordScope::FUNCTION}));
    counts = {-emulator::launch_count()};
    action();
    at::removeCallback(handle);
    return {counts.launches + emulator::launch_count(), counts.waits};
  }

  static Tensors matrices(int count, at::IntArrayRef sizes, at::ScalarType type = at::kFloat) {
    Tensors params;
    for (int i = 0; i < count; ++i) params.push_back(noise(sizes, i).to(type).requires_grad_());
    return params;
  }

  /// What 4 more matrices add to `counts(matrices)`, for each.
  static double for_each_matrix(const std::function<std::int64_t(int)>& counts) {
    return static_cast<double>(counts(6) - counts(2)) / 4;
  }
};

TEST_F(Launches, stepping_in_backward_with_clipping_takes_at_most_eight_a_parameter) {
  const std::map<std::string, double> expected{
      {"adamw", 3}, {"adamw_8bit", 3}, {"slim", 5}, {"mini", 7}, {"sketch", 8}};
  for (const Recipe& recipe : all_recipes()) {
    if (!expected.contains(recipe.name)) continue;
    auto launches_of = [&](int count, bool steps) {
      const Tensors params = matrices(count, {8, 16});  // The left side has one more.
      const auto optimizer = recipe.build(params);
      if (steps) optimizer->step_in_backward(1, /*approx_max_grad_norm=*/1);
      std::int64_t last = 0;
      for (int pass = 0; pass < 3; ++pass) {
        const at::Tensor loss = at::stack(params).square().sum();
        last = Launches::count([&] { loss.backward(); }).launches;
        optimizer->zero_grad();
      }
      return last;
    };
    EXPECT_EQ(for_each_matrix([&](int n) { return launches_of(n, true) - launches_of(n, false); }),
              expected.at(recipe.name))
        << recipe.name;
  }
}

TEST_F(Launches, galore_takes_at_most_six_a_matrix_and_waits_twice_in_its_renewal) {
  auto step = [](int count, int steps_before) {
    const Tensors params = matrices(count, {256, 16}, at::kBFloat16);
    GaLore optimizer(std::vector{OptimizerParamGroup(params)},
                     GaLoreOptions(1e-2).rank(4).update_proj_gap(2));
    take_steps(optimizer, 0, steps_before);
    return Launches::count([&] { optimizer.step(); });
  };
  // Two of them are conversions that a GPU with 16-bit products does not make.
  EXPECT_EQ(for_each_matrix([&](int n) { return step(n, 1).launches; }), 6);
  EXPECT_EQ(for_each_matrix([&](int n) { return step(n, 2).waits; }), 2);
  const ops::Device gpu = ops::Device::open(at::kCPU);
  EXPECT_EQ(ops::tile_rows(14336, 4096, gpu), 14336);
  EXPECT_EQ(ops::tile_rows(28672, 8192, gpu), 28672 / 4);
}

TEST_F(Launches, idle_experts_add_no_waits) {
  auto waits = [](int idle) {
    const at::Tensor stack = noise({8, 16, 8}, 0).requires_grad_();
    GaLore optimizer(std::vector{OptimizerParamGroup({stack})},
                     GaLoreOptions(1e-2).rank(2).stacked(true));
    stack.mutable_grad() = noise(stack.sizes(), 1);
    stack.grad().slice(0, 0, idle).zero_();
    optimizer.step();
    return Launches::count([&] { optimizer.step(); }).waits;
  };
  EXPECT_EQ(waits(6), waits(1));
}

}  // namespace
}  // namespace slimstep::testing

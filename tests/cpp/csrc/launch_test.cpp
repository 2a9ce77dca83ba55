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

TEST(Launches, a_bucket_takes_at_most_six_up_to_the_tables_capacity) {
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

TEST(Launches, parameters_that_are_not_projected_share_one_more) {
  const Recipe mini = recipe<Apollo>("mini", ApolloOptions::mini(1e-2));
  EXPECT_EQ(launches(mini, 2, /*vectors=*/30).back(), 7);
}

}  // namespace
}  // namespace slimstep::testing

#include "csrc/roles/roles.h"

#include <torch/nn/modules.h>
#include <torch/serialize.h>

#include <fstream>

#include "tests/cpp/csrc/fixture.h"

namespace slimstep::testing {
namespace {

struct Recurrent : torch::nn::Module {
  Recurrent() {
    at::manual_seed(0);
    register_parameter("pos_embed", at::randn({9, 8}));
    register_parameter("mixing", at::randn({8, 8}));
    register_module("gru", torch::nn::GRU(8, 8));
    register_module("fc", torch::nn::Linear(8, 5));
  }
};

std::string names_in(const OptimizerParamGroup& group) {
  std::string names;
  for (const at::Tensor& param : group.params()) names += param.name() + " ";
  return names;
}

TEST(Roles, go_by_what_a_parameter_is) {
  const Recurrent model;
  const auto groups = param_groups(model, ApolloOptions());
  EXPECT_EQ(names_in(groups.at(0)), "mixing gru.weight_ih_l0 gru.weight_hh_l0 ");
  EXPECT_EQ(names_in(groups.at(1)), "pos_embed fc.weight ");
  EXPECT_EQ(names_in(param_groups(model, ApolloOptions(), {"weight_hh"})[0]), "gru.weight_hh_l0 ");
}

// tests/python/optim/test_roles.py builds the same model, and reads the same file.
TEST(Roles, are_those_that_python_gives) {
  namespace nn = torch::nn;
  nn::Module model;
  model.register_parameter("mixing", at::ones({8, 8}));
  model.register_parameter("expert_weights", at::ones({2, 8, 8}));
  model.register_parameter("pos_embed", at::ones({9, 8}));
  model.register_parameter("class_vector", at::ones({1, 2, 8}));
  model.register_parameter("gain", at::ones({8, 1, 1}));
  model.register_parameter("relative_bias", at::ones({4, 8}));
  model.register_module("tokens", nn::Embedding(5, 8));
  model.register_module("gru", nn::GRU(8, 8));
  model.register_module("attention", nn::MultiheadAttention(8, 2));
  model.register_module("norm", nn::LayerNorm(std::vector<std::int64_t>{4, 8}));
  model.register_module("convolution", nn::Conv1d(8, 8, 3));
  model.register_module("classifier", nn::Sequential(nn::Linear(8, 8), nn::Linear(8, 3)));
  std::ostringstream roles, expected;
  for (const OptimizerParamGroup& group : param_groups(model, ApolloOptions())) {
    const auto role = dynamic_cast<const ApolloOptions&>(group.options()).role;
    const char* name =
        detail::kRoleNames.at(static_cast<std::size_t>(role.value_or(detail::Role{})));
    for (const at::Tensor& param : group.params()) roles << param.name() << ' ' << name << '\n';
  }
  expected << std::ifstream("tests/roles.txt").rdbuf();
  EXPECT_EQ(roles.str(), expected.str());
}

TEST(Roles, an_archive_that_was_sorted_otherwise_goes_on_so) {
  const auto options = ApolloOptions(1e-2).rank(2).state_bits(8).min_8bit_size(0);
  const Recurrent model;
  const Recurrent twin;
  Apollo earlier(param_groups(model, options, {"fc"}), options);
  Apollo resumed(param_groups(twin, options), options);
  take_steps(earlier, 0, 2);
  std::stringstream archive;
  torch::save(earlier, archive);
  torch::load(resumed, archive);
  const Tensors own = twin.parameters();
  for (std::size_t i = 0; i < own.size(); ++i)
    own[i].detach().copy_(model.parameters()[i].detach());
  take_steps(earlier, 2, 4);
  take_steps(resumed, 2, 4);
  EXPECT_TRUE(flattened(own).equal(flattened(model.parameters())));
}

}  // namespace
}  // namespace slimstep::testing

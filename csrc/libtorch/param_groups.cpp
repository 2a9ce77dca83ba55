#include <slimstep/int8_linear.h>
#include <slimstep/param_groups.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <regex>

#include "csrc/formats/weights.h"
#include "csrc/libtorch/driver.h"

namespace slimstep {
namespace {

namespace nn = torch::nn;
using detail::LayerKind;
using detail::Role;

template <class... Kinds>
bool is_one_of(const nn::Module& module) {
  return (... || (dynamic_cast<const Kinds*>(&module) != nullptr));
}

LayerKind kind_of(const nn::Module& module) {
  if (is_one_of<nn::LinearImpl, Int8LinearImpl, nn::Conv1dImpl, nn::Conv2dImpl, nn::Conv3dImpl,
                nn::ConvTranspose1dImpl, nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl,
                nn::MultiheadAttentionImpl>(module)) {
    return LayerKind::Weights;
  }
  if (is_one_of<nn::EmbeddingImpl, nn::EmbeddingBagImpl>(module)) return LayerKind::Table;
  return is_one_of<nn::LayerNormImpl>(module) ? LayerKind::Norm : LayerKind::Other;
}

/// Each parameter once, in order, and with its name set.
struct Survey {
  detail::ModelFacts facts;
  std::vector<at::Tensor> params;
  std::unordered_map<const void*, std::size_t> indices;

  void add(const nn::Module& module, const std::string& path) {
    const std::string prefix = path.empty() ? "" : path + ".";
    for (const auto& item : module.named_parameters(/*recurse=*/false)) {
      const at::Tensor& param = item.value();
      const auto [entry, is_new] = indices.emplace(param.unsafeGetTensorImpl(), params.size());
      if (is_new) detail::set_parameter_name(params.emplace_back(param), prefix + item.key());
      facts.uses.push_back({entry->second, param.sizes().vec(), path, prefix + item.key(),
                            item.key(), path, module.name(), kind_of(module)});
    }
    for (const auto& child : module.named_children()) add(*child.value(), prefix + child.key());
  }
};

bool is_target(const std::string& target, const std::string& text) {
  try {
    return std::regex_match(text, std::regex(target)) || text.find(target) != std::string::npos;
  } catch (const std::regex_error& error) {
    TORCH_CHECK_VALUE(false, "target_modules has '", target,
                      "', which is not a regular expression: ", error.what());
  }
}

}  // namespace

std::vector<torch::optim::OptimizerParamGroup> param_groups(
    const nn::Module& model, const detail::Options& options,
    const std::vector<std::string>& target_modules) {
  Survey survey;
  survey.add(model, "");
  const auto targets = target_modules.empty() ? std::nullopt : std::optional(target_modules);
  const std::vector<Role> roles = detail::roles_of(survey.facts, targets, is_target);
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const Role role : {Role::Matrices, Role::Experts, Role::Embeddings, Role::Vectors}) {
    std::vector<at::Tensor> members;
    for (std::size_t index = 0; index < roles.size(); ++index) {
      if (roles[index] == role) members.push_back(survey.params[index]);
    }
    if (members.empty()) continue;
    auto own = detail::copy_of(options);
    detail::give_role(*own, role);
    groups.emplace_back(std::move(members), std::move(own));
  }
  return groups;
}

}  // namespace slimstep

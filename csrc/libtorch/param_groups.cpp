#include <slimstep/int8_linear.h>
#include <slimstep/param_groups.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <regex>
#include <set>

#include "csrc/engine/options.h"
#include "csrc/engine/rule.h"

namespace slimstep {
namespace {

namespace nn = torch::nn;

// A tied weight takes the last of its roles, so that a tied embedding is never projected.
enum class Role : std::uint8_t { Matrices, Experts, Embeddings, Vectors };
constexpr std::array kRoleNames{"matrices", "experts", "embeddings", "vectors"};

template <class... Kinds>
bool is_one_of(const nn::Module& module) {
  return (... || (dynamic_cast<const Kinds*>(&module) != nullptr));
}

bool is_weight_layer(const nn::Module& module) {
  return is_one_of<nn::LinearImpl, Int8LinearImpl, nn::Conv1dImpl, nn::Conv2dImpl, nn::Conv3dImpl,
                   nn::ConvTranspose1dImpl, nn::ConvTranspose2dImpl, nn::ConvTranspose3dImpl,
                   nn::MultiheadAttentionImpl>(module);
}

bool has_word(const std::string& text, const char* pattern) {
  return std::regex_search(text, std::regex(pattern, std::regex::icase));
}

/// The role that the parameter has unless it is a head's, or targets leave it out.
/// docs/reference.md has the rules.
Role own_role(const nn::Module& module, const std::string& path, const std::string& name,
              const at::Tensor& param) {
  if (param.dim() < 2) return Role::Vectors;
  if (is_weight_layer(module) && name.ends_with("weight")) return Role::Matrices;
  if (is_one_of<nn::EmbeddingImpl, nn::EmbeddingBagImpl>(module)) return Role::Embeddings;
  const auto long_sides =
      std::count_if(param.sizes().begin(), param.sizes().end(), [](auto size) { return size > 1; });
  if (long_sides < 2 || is_one_of<nn::LayerNormImpl>(module)) return Role::Vectors;
  if (has_word(name,
               R"((^|_)(emb[a-z]*|pos|position[a-z]*|tokens?|table|codebook|log)($|[_\d]))") ||
      has_word(module.name(), "embedding|router")) {
    return Role::Embeddings;
  }
  if (has_word(name, "bias")) return Role::Vectors;
  if (param.dim() == 3 && has_word(path + name + module.name(), "expert")) return Role::Experts;
  return param.size(0) == 1 ? Role::Embeddings : Role::Matrices;
}

struct Use {
  std::string path, name;  ///< Of the module, and of the parameter in the whole model.
  at::Tensor param;
  Role role;

  [[nodiscard]] bool is_projectable() const { return role <= Role::Experts; }
};

void collect_uses(const nn::Module& module, const std::string& path, std::vector<Use>& uses) {
  const std::string prefix = path.empty() ? "" : path + ".";
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    uses.push_back({path, prefix + item.key(), item.value(),
                    own_role(module, path, item.key(), item.value())});
  }
  for (const auto& child : module.named_children()) {
    collect_uses(*child.value(), prefix + child.key(), uses);
  }
}

/// The paths of the layers that give the model's output.
std::set<std::string> head_paths(const std::vector<Use>& uses) {
  static const std::regex head(
      R"(((?:.*\.)?(?:(?:lm_|classification_)?head|(?:cls_|distillation_)?classifier|)"
      R"(score|seq_relationship))(\..*)?)");
  static const std::regex last_layer(R"(([^.]*[^.\d][^.]*\.)*(fc|output|qa_outputs))");
  std::map<std::string, std::string> last_in_head;
  std::vector<std::string> layers;
  for (const Use& use : uses) {
    if (use.role != Role::Matrices) continue;
    layers.push_back(use.path);
    std::smatch match;
    if (std::regex_match(use.path, match, head)) last_in_head[match[1]] = use.path;
  }
  std::set<std::string> heads;
  for (const auto& entry : last_in_head) heads.insert(entry.second);
  if (layers.size() > 1 && std::regex_match(layers.back(), last_layer)) heads.insert(layers.back());
  return heads;
}

bool is_target(const Use& use, const std::string& target) {
  try {
    const std::regex expression(target);
    return use.name.find(target) != std::string::npos || std::regex_match(use.path, expression) ||
           std::regex_match(use.name, expression);
  } catch (const std::regex_error& error) {
    TORCH_CHECK_VALUE(false, "target_modules has '", target,
                      "', which is not a regular expression: ", error.what());
  }
}

void keep_targets(std::vector<Use>& uses, const std::vector<std::string>& targets) {
  std::set<std::string> unmatched(targets.begin(), targets.end());
  std::vector<std::string> candidates;
  for (Use& use : uses) {
    if (!use.is_projectable()) continue;
    candidates.push_back(use.name);
    const Role own = std::exchange(use.role, Role::Embeddings);
    for (const std::string& target : targets) {
      if (!is_target(use, target)) continue;
      use.role = own;
      unmatched.erase(target);
    }
  }
  TORCH_CHECK_VALUE(std::any_of(uses.begin(), uses.end(), std::mem_fn(&Use::is_projectable)),
                    "target_modules (", c10::Join(", ", targets),
                    ") matches none of the model's layers: ", c10::Join(", ", candidates));
  if (!unmatched.empty()) {
    TORCH_WARN("these target_modules match nothing: ", c10::Join(", ", unmatched));
  }
}

/// Each parameter once, in order, and with its name set.
std::vector<std::pair<at::Tensor, Role>> sorted_parameters(
    const nn::Module& model, const std::vector<std::string>& targets) {
  std::vector<Use> uses;
  collect_uses(model, "", uses);
  const std::set<std::string> heads = targets.empty() ? head_paths(uses) : std::set<std::string>{};
  if (!targets.empty()) keep_targets(uses, targets);
  std::vector<std::pair<at::Tensor, Role>> params;
  std::unordered_map<const void*, std::size_t> indices;
  for (const Use& use : uses) {
    const Role role = heads.contains(use.path) ? std::max(use.role, Role::Embeddings) : use.role;
    const auto [entry, is_new] = indices.emplace(use.param.unsafeGetTensorImpl(), params.size());
    if (is_new) {
      detail::set_parameter_name(use.param, use.name);
      params.emplace_back(use.param, role);
    }
    params[entry->second].second = std::max(params[entry->second].second, role);
  }
  return params;
}

void adapt(detail::Settings& settings, Role role) {
  settings.group_name = kRoleNames.at(static_cast<std::size_t>(role));
  if (role == Role::Vectors) settings.weight_decay = 0;
  if (role == Role::Embeddings && settings.state_bits == 8) settings.state_bits = 16;
  if (!detail::rule_for(settings.method).can_project) return;
  settings.stacked = role == Role::Experts;
  if (role >= Role::Embeddings) {
    settings.rank.reset();
  } else if (!settings.rank) {
    settings.rank = detail::kDefaultRank;
  }
}

}  // namespace

std::vector<torch::optim::OptimizerParamGroup> param_groups(
    const nn::Module& model, const detail::Options& options,
    const std::vector<std::string>& target_modules) {
  const auto params = sorted_parameters(model, target_modules);
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const Role role : {Role::Matrices, Role::Experts, Role::Embeddings, Role::Vectors}) {
    std::vector<at::Tensor> members;
    for (const auto& [param, its_role] : params) {
      if (its_role == role) members.push_back(param);
    }
    if (members.empty()) continue;
    auto& group = groups.emplace_back(std::move(members), options.clone());
    adapt(dynamic_cast<detail::Options&>(group.options()).settings, role);
  }
  return groups;
}

}  // namespace slimstep

#include "csrc/roles/roles.h"

#include <regex>

#include "csrc/engine/options.h"
#include "csrc/formats/codecs.h"

namespace slimstep::detail {
namespace {

std::regex words(const char* pattern) { return std::regex(pattern, std::regex::icase); }

/// The role that the parameter has unless it is a head's, or targets leave it out.
Role own_role(const Use& use) {
  // The last word is for state-space models' decay rates.
  static const std::regex table =
      words(R"((^|[_.])(emb[a-z]*|pos|position[a-z]*|tokens?|table|codebook|log)($|[_.\d]))");
  static const std::regex table_class = words("embedding|router");
  static const std::regex expert = words("expert");
  const auto& sizes = use.sizes;
  if (sizes.size() < 2) return Role::Vectors;
  if (use.kind == LayerKind::Weights && use.own_name.ends_with("weight")) return Role::Matrices;
  if (use.kind == LayerKind::Table) return Role::Embeddings;
  const auto long_sides =
      std::count_if(sizes.begin(), sizes.end(), [](auto size) { return size > 1; });
  if (long_sides < 2 || use.kind == LayerKind::Norm) return Role::Vectors;
  if (regex_search(use.own_name, table) || regex_search(use.class_name, table_class))
    return Role::Embeddings;
  if (use.own_name.find("bias") != std::string::npos) return Role::Vectors;
  if (sizes.size() == 3 && regex_search(use.name + " " + use.class_name, expert))
    return Role::Experts;
  // A first size of 1 is that of a table which is added to every sample of a batch.
  return sizes[0] == 1 ? Role::Embeddings : Role::Matrices;
}

/// The layers that give the model's output.
std::set<std::string> heads_of(const ModelFacts& facts, const std::vector<Role>& roles) {
  static const std::regex head(
      R"(((?:.*\.)?(?:(?:lm_|classification_)?head|(?:cls_|distillation_)?classifier|)"
      R"(score|seq_relationship))(\..*)?)");
  // These mean the head only on a model's last layer, outside its numbered blocks.
  static const std::regex last_layer(R"((^|\.)(fc|output|qa_outputs)$)");
  static const std::regex numbered(R"((^|\.)\d*\.)");
  std::map<std::string, std::string> last_in_head;
  std::set<std::string> layers, heads = facts.heads;
  std::string last;
  for (std::size_t i = 0; i < roles.size(); ++i) {
    // An adapter is no layer of the model's own.
    if (roles[i] != Role::Matrices || facts.uses[i].path.find(".lora_") != std::string::npos)
      continue;
    layers.insert(last = facts.uses[i].layer);
    if (std::smatch match; regex_match(last, match, head)) last_in_head[match[1]] = last;
  }
  for (const auto& entry : last_in_head) heads.insert(entry.second);
  if (layers.size() > 1 && regex_search(last, last_layer) && !regex_search(last, numbered))
    heads.insert(last);
  return heads;
}

void keep_targets(const std::vector<Use>& uses, const std::vector<std::string>& targets,
                  const Matcher& matches, std::vector<Role>& roles) {
  static const std::regex number(R"(\b\d+\b)");
  std::vector<std::string> unmatched = targets, names;
  for (std::size_t i = 0; i < roles.size(); ++i) {
    if (roles[i] > Role::Experts) continue;
    const std::string name = regex_replace(uses[i].name, number, "N");
    if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
    const Role own = std::exchange(roles[i], Role::Embeddings);
    for (const std::string& target : targets) {
      if (!matches(target, uses[i].path) && !matches(target, uses[i].name)) continue;
      roles[i] = own;
      std::erase(unmatched, target);
    }
  }
  TORCH_CHECK_VALUE(unmatched.size() < targets.size(), "target_modules ['",
                    c10::Join("', '", targets),
                    "'] matches none of the model's layers: ", c10::Join(", ", names));
  if (unmatched.empty()) return;
  TORCH_WARN("the target_modules ['", c10::Join("', '", unmatched),
             "'] match nothing. The model's matrices are: ", c10::Join(", ", names));
}

}  // namespace

std::vector<Role> roles_of(const ModelFacts& facts,
                           const std::optional<std::vector<std::string>>& targets,
                           const Matcher& matches) {
  std::vector<Role> by_use, by_param;
  for (const Use& use : facts.uses) {
    const Role role = own_role(use);
    const bool is_input = facts.input_tables.contains(use.layer) && use.kind != LayerKind::Weights;
    by_use.push_back(role == Role::Matrices && is_input ? Role::Embeddings : role);
  }
  const std::set<std::string> heads = targets ? std::set<std::string>() : heads_of(facts, by_use);
  if (targets) keep_targets(facts.uses, *targets, matches, by_use);
  for (std::size_t i = 0; i < by_use.size(); ++i) {
    const Use& use = facts.uses[i];
    by_param.resize(std::max(by_param.size(), use.param + 1), Role::Matrices);
    const Role least = heads.contains(use.layer) ? Role::Embeddings : Role::Matrices;
    by_param[use.param] = std::max({by_param[use.param], by_use[i], least});
  }
  return by_param;
}

std::vector<std::pair<std::string, c10::IValue>> options_of(
    Role role, std::optional<std::int64_t> state_bits) {
  if (role == Role::Matrices) return {};
  if (role == Role::Experts) return {{"stacked", true}};
  if (role == Role::Vectors) return {{"rank", {}}, {"weight_decay", 0.0}};
  const Codec* codec = codec_with(state_bits.value_or(0));
  if (codec == nullptr || !codec->bits_for_tables) return {{"rank", {}}};
  return {{"rank", {}}, {"state_bits", codec->bits_for_tables}};
}

void give_role(Options& options, Role role) {
  options.role = role;
  const auto differences = options_of(role, options.common.state_bits);
  for (const Option& option : list_of(options)) {
    if (option.name == std::string_view("stacked")) option.set(false);
    if (option.name == std::string_view("rank") && option.get().isNone()) option.set(kDefaultRank);
    for (const auto& [name, value] : differences) {
      if (name == option.name) option.set(value);
    }
  }
}

}  // namespace slimstep::detail

// What each of a model's parameters is. docs/reference.md has the rules.
// Python and LibTorch each collect the facts about their modules, and both ask here.
#pragma once

#include <ATen/core/ivalue.h>
#include <slimstep/options.h>

#include <set>

namespace slimstep::detail {

inline constexpr std::array kRoleNames{"matrices", "experts", "embeddings", "vectors"};

/// The rank of a model's matrices when none is given.
inline constexpr std::int64_t kDefaultRank = 128;

/// What a module is known to be: a linear, convolutional or attention layer, an embedding, a norm.
enum class LayerKind : std::uint8_t { Weights, Table, Norm, Other };

/// A parameter in one of the modules that hold it.
struct Use {
  std::size_t param;  ///< Its index. The uses of a tied weight share it.
  std::vector<std::int64_t> sizes;
  std::string path, name;  ///< Of the module, and of the parameter in the whole model.
  std::string own_name;    ///< Within its layer.
  std::string layer;       ///< The path without the wrappers that hide a layer's own weights.
  std::string class_name;
  LayerKind kind;
};

struct ModelFacts {
  std::vector<Use> uses;
  std::set<std::string> input_tables, heads;  ///< The layers that the model itself calls so.
};

/// Whether a target picks a path or a name. Each language has its own regular expressions.
using Matcher = std::function<bool(const std::string& target, const std::string& text)>;

/// By the parameters' index. With `targets`, what they leave out is not projected.
std::vector<Role> roles_of(const ModelFacts& facts,
                           const std::optional<std::vector<std::string>>& targets,
                           const Matcher& matches);

/// The options in which the role's group differs from the others, if those have `state_bits`.
std::vector<std::pair<std::string, c10::IValue>> options_of(Role role,
                                                            std::optional<std::int64_t> state_bits);

/// Makes them those of that group of `param_groups`.
void give_role(Options& options, Role role);

}  // namespace slimstep::detail

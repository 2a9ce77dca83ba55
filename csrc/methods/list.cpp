#include "csrc/methods/list.h"

#include <slimstep/slimstep.h>

namespace slimstep::detail {
namespace {

const auto& presets() {
  static const std::map<std::string_view, std::shared_ptr<Options>> all{
      {"adamw", copy_of(AdamWOptions())},
      {"apollo", copy_of(ApolloOptions())},
      {"apollo-mini", copy_of(ApolloOptions::mini())},
      {"galore", copy_of(GaLoreOptions())},
      {"galore-adafactor", copy_of(GaLoreAdafactorOptions())},
      {"scs-adamw", copy_of(SCSAdamWOptions())},
      {"slim", copy_of(SlimOptions())},
  };
  return all;
}

}  // namespace

const Options& preset(std::string_view name) { return *presets().at(name); }

void check_method(std::int64_t saved, const Rule& rule) {
  if (saved == rule.id) return;
  std::string name = c10::str("number ", saved);
  for (const auto& entry : presets()) {
    if (entry.second->rule().id == saved) name = entry.second->rule().name;
  }
  TORCH_CHECK_VALUE(false, "the checkpoint is of another method: ", name, ", not ", rule.name);
}

}  // namespace slimstep::detail

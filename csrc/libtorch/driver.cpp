#include "csrc/libtorch/driver.h"

#include <torch/serialize/archive.h>

#include "csrc/formats/weights.h"

namespace slimstep::detail {

void StoredState::serialize(torch::serialize::OutputArchive& archive) const {
  state.for_each_number([&](std::string_view name, std::int64_t value) {
    archive.write(std::string(name), c10::IValue(value));
  });
  for (const auto& [name, tensor] : state.tensors)
    archive.write(std::string(name), c10::IValue(tensor));
}

void StoredState::serialize(torch::serialize::InputArchive& archive) {
  state = {};
  static std::mutex mutex;
  static std::set<std::string> lasting_names;
  const std::lock_guard lock(mutex);
  for (const std::string& key : archive.keys()) {
    const std::string& name = *lasting_names.insert(key).first;
    c10::IValue value;
    archive.read(name, value);
    if (value.isTensor()) state.tensors.at(name) = value.toTensor();
    std::int64_t* common = state.common_number(name);
    if (value.isInt()) (common != nullptr ? *common : state.numbers.at(name)) = value.toInt();
  }
}

const Options& options_in(const Optimizer& optimizer,
                          const torch::optim::OptimizerParamGroup& group) {
  const Options& defaults = as_ours(optimizer.defaults());
  const Options& options = group.has_options() ? as_ours(group.options()) : defaults;
  TORCH_CHECK_TYPE(&options.rule() == &defaults.rule(), "a group has ", options.rule().name,
                   "'s options, but the optimizer is ", defaults.rule().name);
  return options;
}

// Const calls too may bring the state up to date, as when they count a GPU's skips.
Collected::Collected(const Optimizer& optimizer, const at::Tensor* only)
    : optimizer_(const_cast<Optimizer&>(optimizer)) {
  std::int64_t position = -1;
  for (const auto& group : optimizer.param_groups()) {
    const Options* options = nullptr;
    for (const at::Tensor& tensor : group.params()) {
      ++position;
      if (only != nullptr && !only->is_same(tensor)) continue;
      if (options == nullptr) check_options(*(options = &options_in(optimizer, group)));
      const auto found = optimizer.state().find(tensor.unsafeGetTensorImpl());
      State& state = found != optimizer.state().end()
                         ? dynamic_cast<StoredState&>(*found->second).state
                         : missing_.emplace_back(tensor.unsafeGetTensorImpl(), State()).second;
      params_.push_back(param_of(tensor, position, *options, state));
    }
  }
}

Collected::~Collected() {
  for (auto& [key, state] : missing_) {
    if (!state.exists()) continue;
    auto stored = std::make_unique<StoredState>();
    stored->state = std::move(state);
    optimizer_.state()[key] = std::move(stored);
  }
}

}  // namespace slimstep::detail

// `save` and `load` for LibTorch archives. docs/checkpoints.md has the format.
#include <torch/serialize/archive.h>

#include "csrc/optim/engine.h"
#include "csrc/optim/rule.h"
#include "csrc/optim/settings.h"
#include "csrc/optim/storage.h"

namespace slimstep {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

std::int64_t read_number(InputArchive& archive, const std::string& key) {
  c10::IValue value;
  TORCH_CHECK_VALUE(archive.try_read(key, value) && value.isInt(),
                    "the checkpoint is of another method, or is no optimizer's: it has no '", key,
                    "'");
  return value.toInt();
}

}  // namespace

void Optimizer::save(OutputArchive& archive) const {
  engine_->skips.settle(*this);
  const auto method = static_cast<std::int64_t>(detail::settings_of(*defaults_).method);
  archive.write("slimstep_version", c10::IValue(detail::kFormatVersion));
  archive.write("method", c10::IValue(method));
  archive.write("groups", c10::IValue(std::ssize(param_groups_)));
  if (const at::Tensor& norm = engine_->backward.finite_norm; norm.defined()) {
    archive.write("last_grad_norm", c10::IValue(norm.item<double>()));
  }
  for (std::size_t index = 0; index < param_groups_.size(); ++index) {
    const auto& group = param_groups_[index];
    OutputArchive part(archive.compilation_unit());
    part.write("size", c10::IValue(std::ssize(group.params())));
    (group.has_options() ? group.options() : *defaults_).serialize(part);
    archive.write(c10::str("group_", index), part);
  }
  for (const detail::Parameter& param : engine_->parameters(*this)) {
    if (param.state == nullptr) continue;
    OutputArchive part(archive.compilation_unit());
    param.state->serialize(part);
    archive.write(c10::str("state_", param.position), part);
  }
}

void Optimizer::load(InputArchive& archive) {
  const std::int64_t version = read_number(archive, "slimstep_version");
  TORCH_CHECK_VALUE(version <= detail::kFormatVersion, "the checkpoint has format version ",
                    version, ", which is newer than this slimstep's ", detail::kFormatVersion,
                    "; upgrade slimstep");
  detail::check_method(read_number(archive, "method"), detail::settings_of(*defaults_).method);
  const std::int64_t groups = read_number(archive, "groups");
  TORCH_CHECK_VALUE(groups == std::ssize(param_groups_), "the checkpoint has ", groups,
                    " parameter groups, but the optimizer has ", param_groups_.size());

  std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options;
  detail::StateMap states;
  std::int64_t position = 0;
  for (const auto& group : param_groups_) {
    InputArchive part;
    archive.read(c10::str("group_", options.size()), part);
    const std::int64_t size = read_number(part, "size");
    TORCH_CHECK_VALUE(size == std::ssize(group.params()), "group ", options.size(), " has ", size,
                      " parameters in the checkpoint, but ", group.params().size(), " here");
    options.push_back((group.has_options() ? group.options() : *defaults_).clone());
    options.back()->serialize(part);
    const detail::Settings& settings = detail::settings_of(*options.back());
    for (const torch::Tensor& tensor : group.params()) {
      const detail::Parameter param{tensor, position++, &settings,
                                    detail::Layout(tensor, settings)};
      InputArchive saved;
      if (!archive.try_read(c10::str("state_", param.position), saved)) continue;
      detail::ParamState state;
      state.serialize(saved);
      states[tensor.unsafeGetTensorImpl()] =
          std::make_unique<detail::ParamState>(detail::converted_state(param, state));
    }
  }

  c10::IValue norm;
  const double last_norm = archive.try_read("last_grad_norm", norm) ? norm.toDouble() : 0;

  // In place, so that references to a group's options stay valid.
  for (std::size_t index = 0; index < options.size(); ++index) {
    auto& group = param_groups_[index];
    if (!group.has_options()) group.set_options(defaults_->clone());
    dynamic_cast<detail::Options&>(group.options()).settings = detail::settings_of(*options[index]);
  }
  state_ = std::move(states);
  engine_->note_load(last_norm);
}

}  // namespace slimstep

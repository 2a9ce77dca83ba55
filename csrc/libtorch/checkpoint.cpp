// `save` and `load` for LibTorch archives. docs/checkpoints.md has the format.
#include <torch/serialize/archive.h>

#include "csrc/formats/codecs.h"
#include "csrc/formats/weights.h"
#include "csrc/libtorch/driver.h"
#include "csrc/methods/list.h"
#include "csrc/roles/regrouping.h"

namespace slimstep {
namespace {

using torch::optim::OptimizerParamGroup;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

std::int64_t read_number(InputArchive& archive, const std::string& key) {
  c10::IValue value;
  TORCH_CHECK_VALUE(archive.try_read(key, value) && value.isInt(),
                    "the checkpoint is of another method, or is no optimizer's: it has no '", key,
                    "'");
  return value.toInt();
}

std::vector<detail::SavedGroup> saved_groups(InputArchive& archive) {
  std::vector<detail::SavedGroup> groups;
  std::int64_t position = 0;
  for (std::int64_t index = 0; index < read_number(archive, "groups"); ++index) {
    InputArchive part;
    archive.read(c10::str("group_", index), part);
    groups.push_back({read_number(part, "seed"), {}});
    for (std::int64_t left = read_number(part, "size"); left > 0; --left) {
      InputArchive state;
      const bool has_state = archive.try_read(c10::str("state_", position++), state);
      groups.back().keys.push_back(has_state ? read_number(state, "key") : detail::kAbsent);
    }
  }
  return groups;
}

/// A copy of the optimizer's groups or, where `param_groups` sorted the saved run otherwise, those.
std::vector<OptimizerParamGroup> groups_to_load(const Optimizer& optimizer, InputArchive& archive) {
  std::vector<OptimizerParamGroup> groups;
  std::vector<std::vector<at::Tensor>> members;
  for (const OptimizerParamGroup& group : optimizer.param_groups()) {
    groups.emplace_back(group.params(), detail::options_in(optimizer, group).clone());
    members.push_back(group.params());
  }
  if (groups.empty() || !detail::as_ours(groups[0].options()).role) return groups;
  const auto regrouped = detail::sorted_as_saved(members, saved_groups(archive));
  if (!regrouped) return groups;
  std::vector<OptimizerParamGroup> result;
  for (const auto& [params, origin] : *regrouped) {
    InputArchive part;
    archive.read(c10::str("group_", result.size()), part);
    auto& options = result.emplace_back(params, groups[origin].options().clone()).options();
    // Embeddings may have wider state than the rest, so the width goes by the saved role.
    const auto usual = detail::as_ours(optimizer.defaults()).common.state_bits;
    const detail::Codec* codec = detail::codec_with(usual.value_or(0));
    c10::IValue saved;
    if (codec != nullptr && codec->bits_for_tables && part.try_read("state_bits", saved) &&
        (saved == usual || saved == codec->bits_for_tables)) {
      dynamic_cast<detail::Options&>(options).common.state_bits = saved.toInt();
    }
  }
  return result;
}

}  // namespace

void Optimizer::save(OutputArchive& archive) const {
  detail::Collected params(*this);
  driver_->engine.skips.settle(params.all());
  archive.write("method", c10::IValue(detail::as_ours(*defaults_).rule().id));
  archive.write("groups", c10::IValue(std::ssize(param_groups_)));
  if (const at::Tensor& norm = driver_->engine.backward.finite_norm; norm.defined()) {
    archive.write("last_grad_norm", c10::IValue(norm.item<double>()));
  }
  for (std::size_t index = 0; index < param_groups_.size(); ++index) {
    const auto& group = param_groups_[index];
    OutputArchive part(archive.compilation_unit());
    part.write("size", c10::IValue(std::ssize(group.params())));
    (group.has_options() ? group.options() : *defaults_).serialize(part);
    archive.write(c10::str("group_", index), part);
  }
  std::int64_t version = 1;
  for (const detail::Param& param : params.all()) {
    if (!param.state->exists()) continue;
    OutputArchive part(archive.compilation_unit());
    detail::StoredState stored;
    stored.state = detail::stored_state(param);
    stored.serialize(part);
    archive.write(c10::str("state_", param.position), part);
    version = std::max(version, stored.state.version);
  }
  archive.write("slimstep_version", c10::IValue(version));
}

void Optimizer::load(InputArchive& archive) {
  const std::int64_t version = read_number(archive, "slimstep_version");
  TORCH_CHECK_VALUE(version <= detail::kFormatVersion, "the checkpoint has format version ",
                    version, ", which is newer than this slimstep's ", detail::kFormatVersion,
                    "; upgrade slimstep");
  detail::check_method(read_number(archive, "method"), detail::as_ours(*defaults_).rule());
  std::vector<OptimizerParamGroup> groups = groups_to_load(*this, archive);
  const std::int64_t count = read_number(archive, "groups");
  TORCH_CHECK_VALUE(count == std::ssize(groups), "the checkpoint has ", count,
                    " parameter groups, but the optimizer has ", groups.size());

  decltype(state_) states;
  std::int64_t position = 0;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    OptimizerParamGroup& group = groups[index];
    InputArchive part;
    archive.read(c10::str("group_", index), part);
    const std::int64_t size = read_number(part, "size");
    TORCH_CHECK_VALUE(size == std::ssize(group.params()), "group ", index, " has ", size,
                      " parameters in the checkpoint, but ", group.params().size(), " here");
    group.options().serialize(part);
    for (const torch::Tensor& tensor : group.params()) {
      auto stored = std::make_unique<detail::StoredState>();
      detail::State none;
      const auto param =
          detail::param_of(tensor, position++, detail::as_ours(group.options()), none);
      InputArchive saved;
      if (!archive.try_read(c10::str("state_", param.position), saved)) continue;
      stored->serialize(saved);
      stored->state = detail::converted_state(param, stored->state);
      states[tensor.unsafeGetTensorImpl()] = std::move(stored);
    }
  }

  c10::IValue norm;
  const double last_norm = archive.try_read("last_grad_norm", norm) ? norm.toDouble() : 0;

  // In place, so that references to a group's options stay valid.
  while (param_groups_.size() > groups.size()) param_groups_.pop_back();
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (index == param_groups_.size()) param_groups_.emplace_back(groups[index].params());
    auto& group = param_groups_[index];
    group.params() = groups[index].params();
    if (!group.has_options()) group.set_options(defaults_->clone());
    dynamic_cast<detail::Options&>(group.options())
        .assign(detail::as_ours(groups[index].options()));
  }
  state_ = std::move(states);
  driver_->engine.note_load(last_norm);
}

}  // namespace slimstep

#include "csrc/engine/state.h"

#include <c10/util/accumulate.h>
#include <torch/serialize/archive.h>

namespace slimstep::detail {

void ParamState::serialize(torch::serialize::OutputArchive& archive) const {
  for (const auto& [name, member] : kNumberFields) {
    if (this->*member != kAbsent) archive.write(name, c10::IValue(this->*member));
  }
  for (const auto& [name, member] : kTensorFields) {
    if ((this->*member).defined()) archive.write(name, c10::IValue(this->*member));
  }
}

void ParamState::serialize(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  for (const auto& [name, member] : kNumberFields) {
    this->*member = archive.try_read(name, value) ? value.toInt() : kAbsent;
  }
  for (const auto& [name, member] : kTensorFields) {
    this->*member = archive.try_read(name, value) ? value.toTensor() : at::Tensor();
  }
}

const char* Slot::name() const {
  return std::find_if(kTensorFields.begin(), kTensorFields.end(),
                      [&](const auto& field) { return field.member == member; })
      ->name;
}

std::int64_t Slot::bytes() const {
  return c10::multiply_integers(sizes) * static_cast<std::int64_t>(c10::elementSize(type));
}

ParamState* find_state(const StateMap& states, const at::Tensor& param) {
  const auto found = states.find(param.unsafeGetTensorImpl());
  return found == states.end() ? nullptr : &dynamic_cast<ParamState&>(*found->second);
}

}  // namespace slimstep::detail

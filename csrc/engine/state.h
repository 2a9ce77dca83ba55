// A parameter's state: numbers and tensors under the names that Python and archives use.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimstep::detail {

/// The newest format of optimizer state. Each state says which one it needs.
inline constexpr std::int64_t kFormatVersion = 2;

/// A number that the state does not have.
inline constexpr std::int64_t kAbsent = -1;

/// So few that a search beats a hash. The names must last as long as the program.
template <class T, unsigned kUsual>
struct Entries : c10::SmallVector<std::pair<std::string_view, T>, kUsual> {
  [[nodiscard]] const T* find(std::string_view name) const {
    for (const auto& entry : *this) {
      if (entry.first == name) return &entry.second;
    }
    return nullptr;
  }
  T& at(std::string_view name) {
    const T* found = find(name);
    return found != nullptr ? const_cast<T&>(*found) : this->emplace_back(name, T{}).second;
  }
};

struct State {
  std::int64_t version = kAbsent, method = kAbsent;
  std::int64_t key = kAbsent, step = kAbsent;
  std::int64_t skipped = kAbsent, consecutive_skips = kAbsent;

  // The rule's own, as its slots list them.
  Entries<std::int64_t, 11> numbers;
  Entries<at::Tensor, 5> tensors;

  /// Whether the engine has put tensors here that the state's owner does not have yet.
  bool has_new_tensors = false;
  /// The entries of an earlier format, which the owner must remove. It may have others of its own.
  std::vector<std::string_view> outdated;

  [[nodiscard]] bool exists() const { return step != kAbsent || !tensors.empty(); }

  [[nodiscard]] std::int64_t number(std::string_view name) const {
    const std::int64_t* found = numbers.find(name);
    return found != nullptr ? *found : kAbsent;
  }

  /// Undefined if the state lacks it.
  [[nodiscard]] const at::Tensor& tensor(std::string_view name) const {
    static const at::Tensor none;
    const at::Tensor* found = tensors.find(name);
    return found != nullptr ? *found : none;
  }

  /// Calls `visit(name, number)` for the common numbers and then the rule's.
  template <class Visit>
  void for_each_number(Visit visit) const {
    for (const auto& [name, member] : kCommon) visit(name, this->*member);
    for (const auto& [name, value] : numbers) visit(name, value);
  }

  /// Null unless every state has a number of this name.
  std::int64_t* common_number(std::string_view name) {
    for (const auto& [known, member] : kCommon) {
      if (known == name) return &(this->*member);
    }
    return nullptr;
  }

 private:
  static constexpr std::array<std::pair<std::string_view, std::int64_t State::*>, 6> kCommon{
      {{"version", &State::version},
       {"method", &State::method},
       {"key", &State::key},
       {"step", &State::step},
       {"skipped", &State::skipped},
       {"consecutive_skips", &State::consecutive_skips}}};
};

}  // namespace slimstep::detail

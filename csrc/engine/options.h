// A rule's options by name. One list checks them, and carries them to Python and to archives.
#pragma once

#include <ATen/core/ivalue.h>
#include <slimstep/options.h>

#include <cmath>
#include <span>
#include <variant>

namespace slimstep::detail {

struct Allowed {
  const char* text;
  bool (*holds)(double) = nullptr;  ///< For each number in the value.
};

inline bool is_size(double x) { return x >= 0 && std::isfinite(static_cast<float>(x)); }
inline bool is_decay(double x) { return x >= 0 && x < 1; }
inline bool is_count(double x) { return x >= 1; }

inline constexpr Allowed kSize{"a finite number, at least 0", is_size};
inline constexpr Allowed kFlag{"True or False"};
inline constexpr Allowed kCountOrNone{"None or an integer, at least 1", is_count};

/// An enumeration, which is given and stored by its values' names.
struct Choice {
  template <class Enum>
  Choice(Enum* field, std::span<const std::string_view> names)
      : index(reinterpret_cast<std::underlying_type_t<Enum>*>(field)), names(names) {}

  std::uint8_t* index;
  std::span<const std::string_view> names;
};

/// Refers to a field of one group's options.
struct Option {
  const char* name;
  std::variant<bool*, std::int64_t*, double*, std::tuple<double, double>*,
               std::optional<std::int64_t>*, std::optional<double>*, Choice>
      field;
  Allowed allowed;
  /// It is the program's choice, such as how state is stored, so loading leaves it as it is.
  bool survives_loading = false;

  [[nodiscard]] c10::IValue get() const;
  /// Throws a TypeError or a ValueError if `value` cannot be this option's.
  void set(const c10::IValue& value) const;
};

using OptionList = c10::SmallVector<Option, 24>;

OptionList list_of(const Options& options);

/// Throws a ValueError that names the option, its value and what is allowed.
void check_options(const Options& options);

/// Throws a TypeError unless these are a slimstep optimizer's options.
const Options& as_ours(const torch::optim::OptimizerOptions& options);

std::unique_ptr<Options> copy_of(const Options& options);

}  // namespace slimstep::detail

// The options by name: one table that checks them, and carries them to Python and to archives.
#pragma once

#include <ATen/core/ivalue.h>
#include <slimstep/options.h>

#include <string_view>
#include <vector>

namespace slimstep::detail {

struct Option {
  const char* name;
  unsigned methods;  ///< A bit for each method that has it.
  const char* allowed;
  std::function<c10::IValue(const Settings&)> get;
  /// Throws a TypeError or a ValueError if `value` cannot be this option's.
  std::function<void(Settings&, const c10::IValue& value)> set;
  std::function<void(const Settings&)> check;
};

const std::vector<const Option*>& options_of(Method method);

/// Throws a ValueError that names the option, its value and what is allowed.
void check_settings(const Settings& settings);

/// Throws a ValueError if Adafactor has a learning rate that it would ignore.
void check_rate_is_used(const Settings& settings);

/// Whether the option says how state is stored. Loading a checkpoint leaves those as they are.
bool is_storage_option(std::string_view name);

/// The rank of a model's matrices when none is given.
inline constexpr std::int64_t kDefaultRank = 128;

/// Throws a TypeError unless these are a slimstep optimizer's options.
const Settings& settings_of(const torch::optim::OptimizerOptions& options);

}  // namespace slimstep::detail

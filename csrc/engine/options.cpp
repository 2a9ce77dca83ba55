#include "csrc/engine/options.h"

#include <torch/serialize/archive.h>

#include <array>
#include <cmath>

#include "csrc/engine/rule.h"

namespace slimstep::detail {
namespace {

using c10::IValue;
using Names = std::vector<std::string_view>;
using Pair = std::tuple<double, double>;

Names names_of(Projection) { return {"random", "sketch", "svd"}; }
Names names_of(ProjectionType) { return {"std", "reverse_std", "left", "right", "full"}; }
Names names_of(ScaleType) { return {"channel", "tensor"}; }
Names names_of(SvdMethod) { return {"auto", "exact", "randomized"}; }

template <class T>
IValue to_value(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return std::string(names_of(value).at(static_cast<std::size_t>(value)));
  } else {
    return value;
  }
}

// Each `from_value` returns whether the value has the right type.
bool from_value(const IValue& value, bool& out) {
  if (value.isBool()) out = value.toBool();
  return value.isBool();
}

bool from_value(const IValue& value, std::int64_t& out) {
  if (value.isInt()) out = value.toInt();
  return value.isInt();
}

bool from_value(const IValue& value, double& out) {
  if (!value.isInt() && !value.isDouble()) return false;
  out = value.toScalar().toDouble();
  return true;
}

bool from_value(const IValue& value, Pair& out) {
  if (!value.isTuple() || value.toTupleRef().size() != 2) return false;
  const auto& items = value.toTupleRef().elements();
  return from_value(items[0], std::get<0>(out)) && from_value(items[1], std::get<1>(out));
}

template <class T>
bool from_value(const IValue& value, std::optional<T>& out) {
  out.reset();
  return value.isNone() || from_value(value, out.emplace());
}

template <class T>
Option option(const char* name, unsigned methods, T Settings::*member, const char* allowed,
              std::type_identity_t<bool (*)(const T&)> is_valid = nullptr) {
  auto complaint = [=](const IValue& value) {
    return c10::str(name, " must be ", allowed, ", but it is ", value);
  };
  auto check = [=](const Settings& settings) {
    TORCH_CHECK_VALUE(is_valid == nullptr || is_valid(settings.*member),
                      complaint(to_value(settings.*member)));
  };
  auto set = [=](Settings& settings, const IValue& value) {
    if constexpr (std::is_enum_v<T>) {
      TORCH_CHECK_TYPE(value.isString(), complaint(value));
      const Names names = names_of(T{});
      const auto found = std::find(names.begin(), names.end(), value.toStringRef());
      TORCH_CHECK_VALUE(found != names.end(), complaint(value));
      settings.*member = static_cast<T>(found - names.begin());
    } else {
      TORCH_CHECK_TYPE(from_value(value, settings.*member), complaint(value));
    }
  };
  auto get = [=](const Settings& settings) { return to_value(settings.*member); };
  return {name, methods, allowed, get, set, check};
}

constexpr unsigned bit(Method method) { return 1U << static_cast<unsigned>(method); }

bool is_size(const double& x) { return x >= 0 && std::isfinite(static_cast<float>(x)); }
bool is_decay(double x) { return x >= 0 && x < 1; }
bool is_count(const std::optional<std::int64_t>& x) { return x.value_or(1) >= 1; }

std::vector<Option> make_table() {
  constexpr unsigned kAll = ~0U;
  constexpr unsigned kApollo = bit(Method::Apollo);
  constexpr unsigned kAdafactor = bit(Method::GaLoreAdafactor);
  constexpr unsigned kGaLore = bit(Method::GaLore) | kAdafactor;
  constexpr unsigned kProjected = kApollo | kGaLore;
  constexpr unsigned kSCS = bit(Method::SCSAdamW);
  constexpr unsigned kAdam = ~kAdafactor;
  constexpr const char* kSize = "a finite number, at least 0";
  constexpr const char* kFlag = "True or False";
  constexpr const char* kCount = "None or an integer, at least 1";
  using S = Settings;
  using Number = std::optional<double>;
  using Bits = std::optional<std::int64_t>;
  return {
      option("lr", kAdam, &S::lr, kSize, is_size),
      option("betas", kAdam & ~kSCS, &S::betas, "two numbers in [0, 1)",
             [](const Pair& x) { return is_decay(std::get<0>(x)) && is_decay(std::get<1>(x)); }),
      option("beta2", kSCS, &S::beta2, "a number in [0, 1)",
             [](const double& x) { return is_decay(x); }),
      option("max_lambda", kSCS, &S::max_lambda, "a number in [0, 1]",
             [](const double& x) { return x >= 0 && x <= 1; }),
      option("eps", kAdam, &S::eps, kSize, is_size),
      option("lr", kAdafactor, &S::manual_lr, "None or a finite number, at least 0",
             [](const Number& x) { return is_size(x.value_or(0)); }),
      option("eps", kAdafactor, &S::adafactor_eps, "two finite numbers, at least 0",
             [](const Pair& x) { return is_size(std::get<0>(x)) && is_size(std::get<1>(x)); }),
      option("clip_threshold", kAdafactor, &S::clip_threshold, "a number above 0",
             [](const double& x) { return static_cast<float>(x) > 0; }),
      option("decay_rate", kAdafactor, &S::decay_rate, "a finite number, at most 0",
             [](const double& x) { return is_size(-x); }),
      option("beta1", kAdafactor, &S::beta1, "None or a number in [0, 1)",
             [](const Number& x) { return is_decay(x.value_or(0)); }),
      option("scale_parameter", kAdafactor, &S::scale_parameter, kFlag),
      option("relative_step", kAdafactor, &S::relative_step, kFlag),
      option("warmup_init", kAdafactor, &S::warmup_init, kFlag),
      option("weight_decay", kAll, &S::weight_decay, kSize, is_size),
      option("correct_bias", kProjected & kAdam, &S::correct_bias, kFlag),
      option("rank", kProjected, &S::rank, kCount, is_count),
      option("proj", kApollo, &S::proj, "'random', 'sketch' or 'svd'"),
      option("proj_type", kApollo, &S::proj_type, "'std', 'reverse_std', 'left' or 'right'",
             [](const ProjectionType& x) { return x != ProjectionType::Full; }),
      option("proj_type", kGaLore, &S::proj_type,
             "'std', 'reverse_std', 'left', 'right' or 'full'"),
      option("update_proj_gap", kProjected, &S::update_proj_gap, "an integer, at least 1",
             [](const std::int64_t& x) { return x >= 1; }),
      option("scale", kProjected, &S::scale, kSize, is_size),
      option("stacked", kProjected, &S::stacked, kFlag),
      option("svd_method", kProjected, &S::svd_method, "'auto', 'exact' or 'randomized'"),
      option("basis_bits", kProjected, &S::basis_bits, "None, 32, 16 or 4",
             [](const Bits& x) { return !x || *x == 32 || *x == 16 || *x == 4; }),
      option("lazy_renewal", kProjected, &S::lazy_renewal, kFlag),
      option("scale_type", kApollo, &S::scale_type, "'channel' or 'tensor'"),
      option("scale_front", kApollo, &S::scale_front, kFlag),
      option("disable_nl", kApollo, &S::disable_nl, kFlag),
      option("state_bits", kAll, &S::state_bits, "None, 32, 16 or 8",
             [](const Bits& x) { return !x || *x == 32 || *x == 16 || *x == 8; }),
      option("min_8bit_size", kAll, &S::min_8bit_size, "an integer, at least 0",
             [](const std::int64_t& x) { return x >= 0; }),
      option("stochastic_rounding", kAll, &S::stochastic_rounding, kFlag),
      option("seed", kAll, &S::seed, "a 64-bit integer"),
      option("max_consecutive_skips", kAll, &S::max_consecutive_skips, kCount, is_count),
  };
}

}  // namespace

const std::vector<const Option*>& options_of(Method method) {
  static const std::vector<Option> table = make_table();
  static const auto by_method = [] {
    std::array<std::vector<const Option*>, kMethodCount> lists;
    for (std::size_t i = 0; i < lists.size(); ++i) {
      for (const Option& entry : table) {
        if ((entry.methods & bit(static_cast<Method>(i))) != 0) lists[i].push_back(&entry);
      }
    }
    return lists;
  }();
  return by_method.at(static_cast<std::size_t>(method));
}

void check_settings(const Settings& settings) {
  for (const Option* entry : options_of(settings.method)) entry->check(settings);
  if (settings.method != Method::GaLoreAdafactor) return;
  TORCH_CHECK_VALUE(settings.relative_step || settings.manual_lr,
                    "relative_step=False needs an lr, but it is None");
  TORCH_CHECK_VALUE(settings.relative_step || !settings.warmup_init,
                    "warmup_init=True needs relative_step=True");
}

void check_rate_is_used(const Settings& settings) {
  TORCH_CHECK_VALUE(
      settings.method != Method::GaLoreAdafactor || !settings.relative_step || !settings.manual_lr,
      "lr must be None with relative_step=True, but it is ", to_value(settings.manual_lr),
      "; pass relative_step=False to use a rate or a scheduler");
}

bool is_storage_option(std::string_view name) {
  return name == "state_bits" || name == "basis_bits" || name == "min_8bit_size";
}

const Settings& settings_of(const torch::optim::OptimizerOptions& options) {
  const auto* ours = dynamic_cast<const Options*>(&options);
  TORCH_CHECK_TYPE(ours != nullptr, "a group has options that are not a slimstep optimizer's");
  return ours->settings;
}

void Options::serialize(torch::serialize::OutputArchive& archive) const {
  for (const Option* entry : options_of(settings.method)) {
    archive.write(entry->name, entry->get(settings));
  }
}

void Options::serialize(torch::serialize::InputArchive& archive) {
  Settings loaded = settings;
  for (const Option* entry : options_of(settings.method)) {
    IValue value;
    if (!is_storage_option(entry->name) && archive.try_read(entry->name, value)) {
      entry->set(loaded, value);
    }
  }
  // Earlier releases let a group hold a rate that they did not use.
  if (loaded.relative_step) loaded.manual_lr.reset();
  check_settings(loaded);
  settings = loaded;
}

}  // namespace slimstep::detail

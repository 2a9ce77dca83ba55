#include "csrc/engine/options.h"

#include <c10/util/overloaded.h>
#include <torch/serialize/archive.h>

#include "csrc/engine/rule.h"

namespace slimstep::detail {
namespace {

using c10::IValue;
using Pair = std::tuple<double, double>;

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

bool holds_for(const IValue& value, bool (*holds)(double)) {
  if (!value.isTuple()) return value.isNone() || holds(value.toScalar().toDouble());
  const auto& items = value.toTupleRef().elements();
  return holds_for(items[0], holds) && holds_for(items[1], holds);
}

std::string complaint(const Option& option, const IValue& value) {
  return c10::str(option.name, " must be ", option.allowed.text, ", but it is ", value);
}

}  // namespace

IValue Option::get() const {
  auto name_of = [](Choice choice) -> IValue {
    if (*choice.index >= choice.names.size()) return static_cast<std::int64_t>(*choice.index);
    return std::string(choice.names[*choice.index]);
  };
  return std::visit(c10::overloaded(name_of, [](auto* value) { return IValue(*value); }), field);
}

void Option::set(const IValue& value) const {
  auto choose = [&](Choice choice) {
    if (!value.isString()) return false;
    const auto found = std::find(choice.names.begin(), choice.names.end(), value.toStringRef());
    TORCH_CHECK_VALUE(found != choice.names.end(), complaint(*this, value));
    *choice.index = static_cast<std::uint8_t>(found - choice.names.begin());
    return true;
  };
  auto assign = [&](auto* out) { return from_value(value, *out); };
  TORCH_CHECK_TYPE(std::visit(c10::overloaded(choose, assign), field), complaint(*this, value));
}

OptionList list_of(const Options& options) {
  // Only `Option::set` writes, and those who call it own the options.
  auto& fields = const_cast<Options&>(options);
  CommonFields& common = fields.common;
  OptionList list;
  options.rule().list_options(fields, list);
  list.append({{"weight_decay", &common.weight_decay, kSize},
               {"max_grad_norm",
                &common.max_grad_norm,
                {"None or a number above 0", [](double x) { return x > 0; }},
                /*survives_loading=*/true},
               {"stochastic_rounding", &common.stochastic_rounding, kFlag},
               {"seed", &common.seed, {"a 64-bit integer"}},
               {"max_consecutive_skips", &common.max_consecutive_skips, kCountOrNone}});
  return list;
}

void check_options(const Options& options) {
  for (const Option& option : list_of(options)) {
    const auto* choice = std::get_if<Choice>(&option.field);
    if (option.allowed.holds == nullptr) continue;
    const IValue value = choice != nullptr ? std::int64_t{*choice->index} : option.get();
    TORCH_CHECK_VALUE(holds_for(value, option.allowed.holds), complaint(option, option.get()));
  }
  options.rule().check_together(options);
}

const Options& as_ours(const torch::optim::OptimizerOptions& options) {
  const auto* ours = dynamic_cast<const Options*>(&options);
  TORCH_CHECK_TYPE(ours != nullptr, "a group has options that are not a slimstep optimizer's");
  return *ours;
}

std::unique_ptr<Options> copy_of(const Options& options) {
  return std::unique_ptr<Options>(static_cast<Options*>(options.clone().release()));
}

void Options::serialize(torch::serialize::OutputArchive& archive) const {
  for (const Option& option : list_of(*this)) archive.write(option.name, option.get());
}

void Options::serialize(torch::serialize::InputArchive& archive) {
  const std::unique_ptr<Options> loaded = copy_of(*this);
  for (const Option& option : list_of(*loaded)) {
    IValue value;
    if (!option.survives_loading && archive.try_read(option.name, value)) option.set(value);
  }
  rule().repair_loaded(*loaded);
  check_options(*loaded);
  assign(*loaded);
}

}  // namespace slimstep::detail

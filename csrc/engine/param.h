// A parameter together with its group's options and its state.
#pragma once

#include "csrc/engine/layout.h"
#include "csrc/engine/state.h"

namespace slimstep::detail {

/// "parameter 'name'", or "parameter 3" where the name is unknown.
std::string describe_parameter(const at::Tensor& param, std::int64_t position);

/// From the seed and the name, or the position where the name is unknown.
std::int64_t parameter_key(std::int64_t seed, const std::string& name, std::int64_t position);

struct Accumulated;

struct Parameter {
  at::Tensor tensor;
  std::int64_t position;  ///< Counted across the optimizer's groups.
  const Settings* settings;
  Layout layout;
  ParamState* state = nullptr;
  std::shared_ptr<Accumulated> accumulated =
      nullptr;  ///< If set, the step takes it and not `.grad`.

  [[nodiscard]] std::string describe() const { return describe_parameter(tensor, position); }

  [[nodiscard]] std::int64_t make_key() const {
    return parameter_key(settings->seed, tensor.name(), position);
  }
};

/// Leaves the name on the tensor itself, so that it survives regrouping.
void set_parameter_name(const at::Tensor& param, const std::string& name);

/// Spreads every bit of `x` over the result (the finaliser of SplitMix64).
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

}  // namespace slimstep::detail

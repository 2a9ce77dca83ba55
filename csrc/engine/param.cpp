#include "csrc/engine/param.h"

#include <torch/csrc/autograd/variable.h>

namespace slimstep::detail {

std::string describe_parameter(const at::Tensor& param, std::int64_t position) {
  const std::string& name = param.name();
  return name.empty() ? c10::str("parameter ", position) : c10::str("parameter '", name, "'");
}

std::int64_t parameter_key(std::int64_t seed, const std::string& name, std::int64_t position) {
  std::uint64_t key = mix(seed);
  if (name.empty()) key = mix(key ^ ~static_cast<std::uint64_t>(position));
  for (const unsigned char letter : name) key = mix(key ^ letter);
  return static_cast<std::int64_t>(key >> 1);
}

void set_parameter_name(const at::Tensor& param, const std::string& name) {
  torch::autograd::impl::set_name(param, name);
}

}  // namespace slimstep::detail

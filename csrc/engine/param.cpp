#include "csrc/engine/param.h"

#include "csrc/engine/rule.h"

namespace slimstep::detail {
namespace {

/// Spreads every bit of `x` over the result (the finaliser of SplitMix64).
constexpr std::uint64_t mix(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

}  // namespace

std::string Param::describe() const { return describe_parameter(name, position); }

std::string describe_parameter(std::string_view name, std::int64_t position) {
  return name.empty() ? c10::str("parameter ", position) : c10::str("parameter '", name, "'");
}

std::int64_t parameter_key(std::int64_t seed, std::string_view name, std::int64_t position) {
  std::uint64_t key = mix(seed);
  if (name.empty()) key = mix(key ^ ~static_cast<std::uint64_t>(position));
  for (const unsigned char letter : name) key = mix(key ^ letter);
  return static_cast<std::int64_t>(key >> 1);
}

std::uint32_t Matrix::noise_seed(Noise use) const {
  const std::uint64_t stream = (param.layout.first_matrix + index) * 2 + static_cast<int>(use);
  return static_cast<std::uint32_t>(mix(mix(mix(param.state->key) ^ param.state->step) ^ stream));
}

kernels::Weights Matrix::weights(std::int64_t first_row) const {
  kernels::Weights result = param.format->operand(*this, first_row);
  result.noise_seed = noise_seed(Noise::Weights);
  return result;
}

kernels::Input Matrix::gradient() const {
  return {ops::element(all_gradients, index * param.layout.shard.size()),
          ops::dtype_of(all_gradients)};
}

at::Tensor Matrix::view(const at::Tensor& all) const {
  const Layout& layout = param.layout;
  return all.view({layout.matrices, layout.shard.rows, layout.shard.cols}).select(0, index);
}

}  // namespace slimstep::detail

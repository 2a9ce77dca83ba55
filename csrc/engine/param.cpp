#include "csrc/engine/param.h"

#include <ATen/MemoryOverlap.h>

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

void check_gradient(const Param& param) {
  const at::Tensor& weights = param.weights;
  const at::Tensor& gradient = param.gradient;
  auto describe = [&] { return "the gradient of " + param.describe(); };
  ops::check_supported(gradient, describe);
  TORCH_CHECK_VALUE(gradient.sizes() == weights.sizes(), describe(), " has shape ",
                    gradient.sizes(), ", but the parameter has ", weights.sizes());
  TORCH_CHECK_VALUE(gradient.device() == weights.device(), describe(), " is on ", gradient.device(),
                    ", but the parameter is on ", weights.device());
}

/// Some cuts of a tensor with more than two dimensions are no block of the matrix that it is seen
/// as.
void check_cuts(const Param& param) {
  const Placement& placement = *param.layout.placement;
  const std::int64_t dims = param.weights.dim();
  if (dims <= 2 || param.layout.is_stack) return;
  for (std::int64_t dim = 1; dim < dims; ++dim) {
    TORCH_CHECK_VALUE(placement.parts(dim) == 1 || param.rule().follows_cut(param, dim),
                      param.describe(), " of shape ", at::IntArrayRef(placement.sizes),
                      " is sharded along dimension ", dim, ", which ", param.rule().name,
                      " cannot work with. Shard it along dimension 0 or, if it is a stack of "
                      "matrices, give it stacked=True, and a rank if the method projects");
  }
}

}  // namespace

void check_step_inputs(const Param& param) {
  const at::Tensor& weights = param.weights;
  const at::Tensor& stored = param.format->memory(weights);
  auto describe = [&] { return param.describe(); };
  ops::check_device_and_type(weights, describe);
  ops::check_plain(stored, describe);
  if (param.gradient.defined()) check_gradient(param);
  param.rule().check_for_step(*param.options, /*is_first=*/param.state->step <= 0);
  if (param.layout.placement != nullptr) check_cuts(param);
  TORCH_CHECK_VALUE(
      stored.is_contiguous() || at::has_internal_overlap(stored) != at::MemOverlap::Yes, describe(),
      " is an expanded view, whose elements share memory; clone it");
  TORCH_CHECK_VALUE(!weights.is_inference() && !stored.is_inference(), describe(),
                    " was made under inference mode, so it cannot be trained");
}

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

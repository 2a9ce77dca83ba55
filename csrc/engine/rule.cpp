#include "csrc/engine/rule.h"

#include "csrc/engine/storage.h"
#include "csrc/formats/int8.h"

namespace slimstep::detail {
namespace {

enum class Noise : std::uint8_t { Weights, Moments };

/// Rounding noise never comes from torch's generator, so that replicas and resumed runs agree.
std::uint32_t noise_seed(const Matrix& matrix, Noise use) {
  const ParamState& state = *matrix.param.state;
  const std::uint64_t stream =
      (matrix.param.layout.first_matrix + matrix.index) * 2 + static_cast<int>(use);
  return static_cast<std::uint32_t>(mix(mix(mix(state.key) ^ state.step) ^ stream));
}

}  // namespace

kernels::Weights Matrix::weights(std::int64_t first_row) const {
  if (const ops::Int8Matrix* int8 = ops::int8_of(all_weights)) {
    kernels::Weights result = int8->weights(first_row);
    result.noise_seed = noise_seed(*this, Noise::Weights);
    return result;
  }
  const kernels::Shard& shard = param.layout.shard;
  return {.data = ops::element(all_weights, index * shard.size() + first_row * shard.cols),
          .dtype = ops::dtype_of(all_weights),
          .stochastic = param.settings->stochastic_rounding,
          .noise_seed = noise_seed(*this, Noise::Weights)};
}

kernels::Input Matrix::gradient() const {
  return {ops::element(all_gradients, index * param.layout.shard.size()),
          ops::dtype_of(all_gradients)};
}

kernels::Moments Matrix::moments() const {
  kernels::Moments result = moments_of(*param.state, param.layout, index);
  result.noise_seed = noise_seed(*this, Noise::Moments);
  return result;
}

at::Tensor Matrix::view(const at::Tensor& all) const {
  const Layout& layout = param.layout;
  return all.view({layout.matrices, layout.shard.rows, layout.shard.cols}).select(0, index);
}

const Rule& rule_for(Method method) {
  static const std::array<const Rule*, kMethodCount> rules{&kAdamWRule, &kApolloRule, &kGaLoreRule,
                                                           &kGaLoreAdafactorRule, &kSCSAdamWRule};
  return *rules.at(static_cast<std::size_t>(method));
}

std::string method_name(std::int64_t number) {
  if (static_cast<std::size_t>(number) >= kMethodCount) return c10::str("number ", number);
  return rule_for(static_cast<Method>(number)).name;
}

}  // namespace slimstep::detail

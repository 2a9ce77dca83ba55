// An update rule says what state a parameter needs, and puts one matrix's step into a bucket.
#pragma once

#include "csrc/engine/bucket.h"
#include "csrc/engine/param.h"

namespace slimstep::detail {

/// One matrix of a parameter, during a step.
struct Matrix {
  const Parameter& param;
  std::int64_t index;
  /// The whole parameter's, contiguous. There are no gradients if R has been accumulated.
  const at::Tensor &all_weights, &all_gradients;
  float* skipped;

  [[nodiscard]] kernels::Weights weights(std::int64_t first_row = 0) const;
  [[nodiscard]] kernels::Input gradient() const;
  [[nodiscard]] kernels::Moments moments() const;

  /// This matrix of `all_weights` or `all_gradients`, as rows × cols.
  [[nodiscard]] at::Tensor view(const at::Tensor& all) const;
};

struct Rule {
  const char* name;
  bool can_project;
  Slots (*slots)(const Parameter&);
  void (*plan)(const Matrix&, Bucket&);
  bool is_linear = false;         ///< Whether a projected step needs nothing of G but R.
  bool decays_on_device = false;  ///< Whether a kernel works out the decay, and not the host.
};

extern const Rule kAdamWRule;
extern const Rule kApolloRule;
extern const Rule kGaLoreRule;
extern const Rule kGaLoreAdafactorRule;
extern const Rule kSCSAdamWRule;

inline constexpr std::size_t kMethodCount = 5;
const Rule& rule_for(Method method);

/// The name of a method's stored number, which may be one that this release does not know.
std::string method_name(std::int64_t number);

}  // namespace slimstep::detail

// The gradients' norm and the clipping factor. Both stay on the device, and G is only read.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

class Norms {
 public:
  /// Measures the gradients that their rule does not, and gives the others room in `measured`.
  /// With `apart`, each parameter gets a sum of its own.
  Norms(const std::vector<Param*>& params, bool apart);

  /// Squared norms as fp64 scalars, summed over each parameter's shards, that add up to the whole.
  [[nodiscard]] std::vector<at::Tensor> sums() const;

 private:
  /// Parameters that are on one device, and cut among the same ranks.
  struct Set {
    std::vector<Param*> params;
    at::Tensor norms, kept;
  };

  void measure(Set& set);

  std::vector<Set> sets_;
};

/// The `max_grad_norm` of all groups. Throws if they disagree.
std::optional<double> max_grad_norm_of(Params all);

/// An fp32 scalar, as `clip_grad_norm_` has it. It is NaN if the norm is not finite.
at::Tensor clipping_factor(const at::Tensor& norm, double max_norm);

/// Adds a scalar, from any device, to a total that may be undefined.
void add_to(at::Tensor& total, const at::Tensor& term);

}  // namespace slimstep::detail

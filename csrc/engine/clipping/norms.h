// The gradients' norm and the clipping factor. Both stay on the device, and G is only read.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

class Norms {
 public:
  /// Measures the gradients that their rule does not, and gives the others room in `measured`.
  /// With `apart`, each parameter gets a sum of its own.
  Norms(const std::vector<Param*>& params, bool apart);

  /// Terms that add up to the squared norm: fp64 scalars that are summed over the parameters'
  /// shards or, where they need no more than adding up, the floats as they are.
  [[nodiscard]] std::vector<at::Tensor> terms() const;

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

/// A step's squared norm, which grows term by term on the device of the first.
class NormSum {
 public:
  /// Adds one of the terms of `Norms`, and returns the factor for the norm so far, as an fp32
  /// scalar. `kernels::ClipJob` says what the others mean.
  at::Tensor add(const at::Tensor& term, double max_norm, bool is_exact,
                 const at::Tensor& least_norm = {});

  [[nodiscard]] bool has_terms() const { return so_far_.defined(); }
  /// An fp64 scalar.
  [[nodiscard]] at::Tensor norm() const { return so_far_[0].clamp_min(0).sqrt(); }

 private:
  at::Tensor so_far_;
};

}  // namespace slimstep::detail

// GaLore's R is linear in G, so micro-batches can be summed as R, and G freed after each.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

struct Accumulated {
  at::Tensor param;    ///< Held so that its address stays its own.
  at::Tensor values;   ///< ΣR, for each matrix.
  at::Tensor skipped;  ///< A flag for each matrix.
  /// Σ(‖G‖² − ‖R‖²): the squared norm outside the subspace, if micro-batches are unrelated there.
  at::Tensor outside;

  explicit Accumulated(const Parameter& parameter);

  /// Adds the parameter's gradient.
  void add(const Parameter& parameter, Bucket& bucket) const;
};

/// Whether the parameter's steps need R alone, apart from those that renew its basis.
bool is_linear(const Parameter& param);

}  // namespace slimstep::detail

// Attention over sampled neighbours on a CPU. The gather and the time code happen inside it, so
// nothing of size roots × neighbours × width is ever stored.
#pragma once

#include "csrc/temporal/graph.h"

namespace slimstep::temporal {

/// cos(age·frequency), ages × frequencies, from fp64 vectors.
at::Tensor time_code(const at::Tensor& ages, const at::Tensor& frequencies);

/// A neighbour is the vector [its node's state, its event's features, the time code of its age].
struct Attention {
  Sample sample;
  at::Tensor
      queries;  ///< Heads × root nodes × the vector's length, with the keys' matrix folded in.
  at::Tensor states, features, frequencies;
  at::Tensor keep;  ///< Dropout's factors, roots × heads × neighbours. Undefined for none.

  /// The neighbours' weighted sums, heads × roots × the vector's length, and the scores.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> forward() const;

  /// The gradients of `queries` and `states`. They have the same bits at any thread count.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& scores,
                                                           const at::Tensor& sums_gradient) const;
};

}  // namespace slimstep::temporal

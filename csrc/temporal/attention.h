// Checks the tensors of an attention over sampled neighbours, and runs its kernels on their device.
#pragma once

#include "csrc/temporal/graph.h"
#include "kernels/attention_jobs.h"

namespace slimstep::temporal {

/// cos(age·frequency), ages × frequencies, from fp64 vectors on one device.
at::Tensor time_code(const at::Tensor& ages, const at::Tensor& frequencies);

/// A neighbour is the vector [its node's state, its event's features, the time code of its age].
class Attention {
 public:
  /// `queries` is heads × root nodes × the vector's length, with the keys' matrix folded in.
  /// `keep` has dropout's factors, roots × heads × neighbours. `frequencies` is on the CPU.
  Attention(const Sample& sample, const at::Tensor& queries, const at::Tensor& states,
            const at::Tensor& features, const at::Tensor& frequencies,
            const std::optional<at::Tensor>& keep);

  /// The neighbours' weighted sums, heads × roots × the vector's length.
  [[nodiscard]] at::Tensor forward() const;

  /// The gradients of `queries` and `states`, after `forward`.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& sums_gradient);

 private:
  /// Its address on the device, which stays valid for as long as this object.
  template <class T>
  T* held(const at::Tensor& tensor);

  /// The places of each value from 0 to `groups` among `keys`.
  kernels::Groups grouped(const at::Tensor& keys, std::int64_t groups);

  Sample sample_;
  at::TensorOptions floats_;
  std::vector<at::Tensor> held_;
  kernels::AttentionJob job_;
};

}  // namespace slimstep::temporal

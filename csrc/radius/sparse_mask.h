// The elements of a gradient that Radius sends, and the sum of those that it has held back.
#pragma once

#include "csrc/formats/codecs.h"
#include "csrc/ops/device.h"

namespace slimstep::ops {

/// What AdamW's last update of a parameter was made of.
struct AdamWUpdate {
  at::Tensor weights;
  detail::Moments moments;
  double step, beta1, beta2, eps, weight_decay;
};

/// Elements are counted in the order in which they lie in memory, as they do in DDP's buckets.
class SparseMask {
 public:
  /// Keeps the first `kept` elements, until `select` chooses better ones.
  SparseMask(std::int64_t count, std::int64_t kept, at::Device device);

  /// Keeps the elements with the largest updates, and of equal ones the first.
  /// The residual must be empty, since its elements go by the mask.
  void select(const AdamWUpdate& update) const;

  /// Throws a ValueError unless `load` can take these.
  void check(const at::Tensor& saved_bits, const at::Tensor& saved_residual) const;
  void load(const at::Tensor& saved_bits, const at::Tensor& saved_residual) const;

  [[nodiscard]] kernels::BitMask view() const;

  std::int64_t count, kept;
  at::Tensor bits;
  at::Tensor residual;  ///< fp32, for the elements that are not kept.

 private:
  void set_starts(const at::Tensor& kept_by_chunk) const;

  at::Tensor starts_;
};

/// A bucket's gradients, which are of one type, and their masks.
struct MaskedGradients {
  std::vector<at::Tensor> gradients;
  std::vector<const SparseMask*> masks;

  /// Room for the kept elements.
  [[nodiscard]] at::Tensor packed_buffer() const;

  /// Writes the kept elements times `scale`, end to end, and adds the others to the residuals.
  void pack(const at::Tensor& packed, double scale) const;

  /// Overwrites the gradients, with zeros where nothing was kept.
  void unpack(const at::Tensor& packed) const;

  /// Adds the residuals to the gradients. They are still needed if that step is then discarded.
  void release_residuals() const;
};

}  // namespace slimstep::ops

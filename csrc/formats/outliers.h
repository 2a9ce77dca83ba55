// The few weights that are far larger than the rest of their group. Among the codes, one would make
// its neighbours' levels coarse, and their rounding noise would outgrow them. So it is kept apart,
// as a float that is added to its place, and the codes go on training from zero there.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimstep::ops {

/// Both tensors change their size in place, so that every alias of a weight follows.
struct Outliers {
  at::Tensor places;  ///< int64, rising: row × columns + column.
  at::Tensor values;  ///< fp32.

  static Outliers none(at::Device device);

  /// Those of a contiguous matrix, which are set to zero in it.
  static Outliers taken_from(const at::Tensor& matrix);

  [[nodiscard]] bool empty() const { return places.numel() == 0; }

  void clear() const;

  /// Adds those of a band of rows that starts at element `first`.
  void merge(const Outliers& more, std::int64_t first) const;

  /// Adds their values to such a band.
  void add_to(const at::Tensor& band, std::int64_t first, bool is_whole) const;
};

}  // namespace slimstep::ops

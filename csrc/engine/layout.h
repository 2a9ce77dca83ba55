// How a parameter is seen as matrices. It follows from the options and the global shape, so every
// shard of a parameter agrees on it.
#pragma once

#include <slimstep/options.h>

#include "csrc/sharding/collectives.h"
#include "kernels/partition.h"

namespace slimstep::detail {

/// A set of a sharded parameter's ranks, by what they hold.
using Ranks = unsigned;
inline constexpr Ranks kOtherMatrices = 1, kOtherRows = 2, kOtherColumns = 4, kReplicas = 8;
inline constexpr Ranks kOtherParts = kOtherRows | kOtherColumns;  ///< Of the same matrix.

struct Layout {
  const Placement* placement;  ///< Null unless the parameter is sharded.
  bool is_stack = false;
  std::int64_t matrices = 1;  ///< Those that this rank has a part of.
  std::int64_t global_matrices = 1, first_matrix = 0;
  kernels::Shard shard;   ///< Of each matrix.
  std::int64_t rank = 0;  ///< 0 if the parameter is not projected.
  kernels::Side side = kernels::Side::Right;
  bool two_sided = false;  ///< R = Pᵀ·G·Q. `side` is then Q's.

  /// With `has_runs`, the weights' format ties them to their rows, so a 3-D tensor is a stack.
  Layout(const at::Tensor& weights, const Options& options, const Placement* placement,
         bool has_runs = false);

  [[nodiscard]] bool projected() const { return rank > 0; }
  [[nodiscard]] std::int64_t channels() const { return shard.channels(side); }
  [[nodiscard]] std::int64_t reduced() const { return shard.reduced(side); }

  [[nodiscard]] kernels::Shard whole() const {
    return kernels::Shard::whole(shard.global_rows, shard.global_cols);
  }

  [[nodiscard]] Axes axes_of(Ranks ranks) const;
  [[nodiscard]] Partial partial(const at::Tensor& values, Ranks over) const {
    return {placement, axes_of(over), values};
  }

  /// The ranks that hold other channels of R, and those that hold other terms of its sums.
  [[nodiscard]] Ranks other_channels() const {
    if (two_sided) return 0;
    return side == kernels::Side::Right ? kOtherRows : kOtherColumns;
  }
  [[nodiscard]] Ranks other_terms() const { return kOtherParts & ~other_channels(); }

  /// How many ranks hold the same R, once its terms are summed.
  [[nodiscard]] double copies_of_projection() const;

  /// What one matrix's moments cover: R if it is projected, and otherwise the matrix itself.
  [[nodiscard]] kernels::Shard moments_shard() const;

  /// A slot's `dims`, for a tensor with an entry for each matrix.
  [[nodiscard]] at::DimVector matrix_dims() const { return leading_dims(is_stack ? 1 : 0); }

  /// `sizes`, after the stack's dimension if there is one.
  [[nodiscard]] at::DimVector stacked(at::IntArrayRef sizes) const;
};

}  // namespace slimstep::detail

#include "csrc/engine/layout.h"

#include <c10/util/accumulate.h>

namespace slimstep::detail {
namespace {

using kernels::Shard;
using kernels::Side;

Side side_for(ProjectionType type, const Shard& shard) {
  const bool tall = shard.global_rows >= shard.global_cols;
  switch (type) {
    case ProjectionType::Std:
      return tall ? Side::Right : Side::Left;
    case ProjectionType::ReverseStd:
      return tall ? Side::Left : Side::Right;
    case ProjectionType::Left:
      return Side::Left;
    default:
      return Side::Right;
  }
}

/// Puts the shard in its place. Dimension `rows_dim` is the rows, and later ones are the columns.
void locate(Shard& shard, const Placement& placement, std::size_t rows_dim) {
  if (placement.sizes.empty()) return;
  shard.global_rows = placement.sizes[rows_dim];
  shard.row_offset = placement.own.offsets[rows_dim];
  shard.global_cols = 1;
  for (std::size_t dim = placement.sizes.size() - 1; dim > rows_dim; --dim) {
    shard.col_offset += placement.own.offsets[dim] * shard.global_cols;
    shard.global_cols *= placement.sizes[dim];
  }
}

}  // namespace

Layout::Layout(const at::Tensor& weights, const Options& options, const Placement* placement,
               bool has_runs)
    : placement(placement) {
  const ProjectionFields* projection = options.projection();
  const bool projects = projection != nullptr && projection->rank && weights.dim() >= 2;
  at::IntArrayRef sizes = weights.sizes();
  is_stack = (options.takes_stacks() || has_runs) && weights.dim() == 3;
  if (is_stack) {
    matrices = sizes[0];
    global_matrices = placement != nullptr ? placement->sizes[0] : matrices;
    first_matrix = placement != nullptr ? placement->own.offsets[0] : 0;
    sizes = sizes.slice(1);
  }
  shard = sizes.empty() ? Shard::whole(1, 1)
                        : Shard::whole(sizes[0], c10::multiply_integers(sizes.slice(1)));
  if (placement != nullptr) locate(shard, *placement, is_stack ? 1 : 0);
  if (!projects) return;
  rank = std::min({*projection->rank, shard.global_rows, shard.global_cols});
  side = side_for(projection->proj_type, shard);
  two_sided = projected() && projection->proj_type == ProjectionType::Full;
}

Axes Layout::axes_of(Ranks ranks) const {
  Axes axes;
  for (std::size_t index = 0; placement != nullptr && index < placement->axes.size(); ++index) {
    if (placement->axes[index].size == 1) continue;
    const std::optional<std::int64_t>& dim = placement->axes[index].dim;
    const std::int64_t in_matrix = dim.value_or(0) - (is_stack ? 1 : 0);
    const Ranks parts = in_matrix == 0 ? kOtherRows : kOtherColumns;
    axes[index] = (ranks & (!dim ? kReplicas : in_matrix < 0 ? kOtherMatrices : parts)) != 0;
  }
  return axes;
}

double Layout::copies_of_projection() const {
  const Axes axes = axes_of(other_terms());
  std::int64_t copies = 1;
  for (std::size_t index = 0; axes.any() && index < placement->axes.size(); ++index) {
    if (axes[index]) copies *= placement->axes[index].size;
  }
  return static_cast<double>(copies);
}

Shard Layout::moments_shard() const {
  if (!projected()) return shard;
  if (two_sided) return Shard::whole(rank, rank);
  return side == Side::Right
             ? Shard{shard.rows, rank, shard.global_rows, rank, shard.row_offset, 0}
             : Shard{shard.cols, rank, shard.global_cols, rank, shard.col_offset, 0};
}

at::DimVector Layout::stacked(at::IntArrayRef sizes) const {
  at::DimVector all(sizes);
  if (is_stack) all.insert(all.begin(), matrices);
  return all;
}

}  // namespace slimstep::detail

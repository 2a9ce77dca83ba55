#include "csrc/engine/layout.h"

#include <c10/util/accumulate.h>

#include "csrc/formats/int8.h"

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

kernels::StateFormat format_for(std::int64_t bits, bool is_large) {
  if (bits == 8 && is_large) return kernels::StateFormat::Int8;
  return bits == 16 ? kernels::StateFormat::BF16 : kernels::StateFormat::F32;
}

/// Puts the shard in its place. Dimension `rows_dim` is the rows, and later ones are the columns.
void locate(Shard& shard, const Placement& placement, std::size_t rows_dim) {
  if (placement.sizes.empty()) return;
  shard.global_rows = placement.sizes[rows_dim];
  shard.row_offset = placement.offsets[rows_dim];
  shard.global_cols = 1;
  for (std::size_t dim = placement.sizes.size() - 1; dim > rows_dim; --dim) {
    shard.col_offset += placement.offsets[dim] * shard.global_cols;
    shard.global_cols *= placement.sizes[dim];
  }
}

}  // namespace

Layout::Layout(const at::Tensor& param, const Settings& settings) : placement(placement_of(param)) {
  const bool projects = settings.rank && param.dim() >= 2;
  at::IntArrayRef sizes = param.sizes();
  is_stack = projects && settings.stacked && param.dim() == 3;
  if (is_stack) {
    matrices = sizes[0];
    global_matrices = placement != nullptr ? placement->sizes[0] : matrices;
    first_matrix = placement != nullptr ? placement->offsets[0] : 0;
    sizes = sizes.slice(1);
  }
  shard = sizes.empty() ? Shard::whole(1, 1)
                        : Shard::whole(sizes[0], c10::multiply_integers(sizes.slice(1)));
  if (placement != nullptr) locate(shard, *placement, is_stack ? 1 : 0);
  if (projects) rank = std::min({*settings.rank, shard.global_rows, shard.global_cols});
  side = side_for(settings.proj_type, shard);
  two_sided = projected() && settings.proj_type == ProjectionType::Full;

  const std::int64_t natural_bits = param.scalar_type() == at::kFloat ? 32 : 16;
  const Shard moments = moments_shard();
  state_format = format_for(
      settings.state_bits.value_or(natural_bits),
      global_matrices * moments.global_rows * moments.global_cols >= settings.min_8bit_size);
  // One pass updates the moments and the weights, so their runs must be the same.
  runs_by_row = state_format == kernels::StateFormat::Int8 && !projected() &&
                shard.cols % kernels::kRunLength != 0 && ops::int8_of(param) != nullptr;
  if (projected() && settings.proj == Projection::Svd) {
    basis_bits = settings.basis_bits.value_or(natural_bits);
  }
}

Ranks Layout::ranks_along(const Axis& axis) const {
  if (!axis.dim) return kReplicas;
  const std::int64_t dim = *axis.dim - (is_stack ? 1 : 0);
  if (dim < 0) return kOtherMatrices;
  return dim == 0 ? kOtherRows : kOtherColumns;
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

// Which elements of moments share their scales, and the table in which checkpoints hold those.
//
// Each shard has blocks of its own, so their number depends on the world size. The table's shape
// does not: it is cut as the moments are, and each shard's scales lie at the start of its part.
#pragma once

#include "csrc/formats/codecs.h"
#include "csrc/sharding/placement.h"

namespace slimstep::detail {

struct Blocks {
  at::DimVector sizes;  ///< Of the whole moments.
  Cuts cuts;
  bool by_row;
  bool has_cut_columns;  ///< Whether any sharding could cut a later dimension than the first.

  /// The cuts as one stored number, with six digits for each: the parts, and then the dimension.
  [[nodiscard]] std::int64_t cuts_number() const;
  [[nodiscard]] Blocks with_cuts(std::int64_t number) const;

  /// Those of the shard at the cuts' coordinates.
  [[nodiscard]] Block shard() const { return block_of(sizes, cuts); }
  [[nodiscard]] at::DimVector scale_sizes() const;
  [[nodiscard]] Block table_part() const;
  [[nodiscard]] bool fits_table() const;

  [[nodiscard]] at::DimVector table_sizes() const;
  /// A copy of the shard's scales, from the whole table.
  [[nodiscard]] at::Tensor scales_in(const at::Tensor& table) const;

  /// The same blocks at each of the coordinates.
  [[nodiscard]] std::vector<Blocks> all_shards() const;
};

/// Rows in the smallest band of a shard that holds whole blocks.
std::int64_t whole_block_rows(const Block& shard, bool by_row);

/// The elements of `wanted` in fp32. `codes` hold those of `held`, but were encoded as parts of
/// the `shards`, with their scales.
Moments decoded_across(const std::vector<std::pair<Block, at::Tensor>>& shards,
                       const Moments& codes, const Block& held, const Block& wanted,
                       at::Device device);

}  // namespace slimstep::detail

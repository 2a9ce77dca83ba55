// What Slim's kernel is asked to do. docs/slim.md has the rule.
#pragma once

#include "kernels/partition.h"

namespace slimstep::kernels {

/// What a matrix keeps beside its rows' and its columns' averages.
struct SlimHistory {
  float weight;     ///< 1 − β^t, where t counts the steps in the averages.
  float level;      ///< mean(c). It is 0 until the first usable step.
  float surprises;  ///< Steps in a row whose size was far from `level`.
};

/// A sharded step runs the stages apart, with sums over the ranks in between.
enum class SlimStage : std::uint8_t { All, RowSums, Sweep, Averages };

/// One pass over G that steps W and sums X², and then the averages' update. Rows that are not
/// finite stay as they are, and set `*skipped`.
struct SlimJob {
  Weights weights;
  Input gradient;
  Clip clip = {};
  Shard shard;
  float* row_averages = nullptr;  ///< r, of this shard's rows.
  float* col_averages = nullptr;  ///< c, of the whole matrix's columns.
  SlimHistory* history = nullptr;
  float beta2 = 0, one_minus_beta2 = 1;
  float per_squared_cap = 0;  ///< 1/cap², or 0 for no cap.
  StepScalars step;

  float* row_sums = nullptr;  ///< Scratch: Σ X² for each of the shard's rows.
  float* col_sums = nullptr;  ///< Scratch: Σ G² for each of the whole matrix's columns.
  float* partials = nullptr;  ///< Scratch: a row for each of `slim_bands(shard)`.
  float* skipped = nullptr;

  SlimStage stage = SlimStage::All;
  bool has_row_sums = false;  ///< The sweep takes them as given, since the rows are cut.
  /// The first usable step's own pass for c. It leaves W alone, and does nothing once c is known.
  bool is_survey = false;

  [[nodiscard]] SLIMSTEP_HOST_DEVICE bool has(SlimStage one) const {
    return stage == one || (stage == SlimStage::All && one != SlimStage::RowSums);
  }
  [[nodiscard]] SLIMSTEP_HOST_DEVICE bool is_needless() const {
    return is_survey && history->level > 0;
  }
};

/// Bands of rows sum their columns apart. Enough rows make that cheap, and enough bands fill a GPU.
SLIMSTEP_HOST_DEVICE std::int64_t slim_band_rows(const Shard& shard) {
  const std::int64_t for_narrow_rows = ceil_div(65536, greater<std::int64_t>(shard.cols, 1));
  return greater<std::int64_t>(32, greater(for_narrow_rows, ceil_div(shard.rows, 512)));
}

SLIMSTEP_HOST_DEVICE std::int64_t slim_bands(const Shard& shard) {
  return ceil_div(shard.rows, slim_band_rows(shard));
}

}  // namespace slimstep::kernels

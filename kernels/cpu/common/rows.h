// What the reductions share: they read four rows at once, from places far apart. The hardware then
// prefetches four streams, which nearly doubles what a core can read.
#pragma once

#include "kernels/cpu/common/access.h"
#include "kernels/cpu/common/tasks.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr int kStreams = 4;

template <int kRows>
struct RowGroup {
  static constexpr int kSize = kRows;
  std::int64_t first, apart;
  SLIMSTEP_INLINE std::int64_t operator[](int i) const { return first + i * apart; }
};

SLIMSTEP_INLINE std::int64_t grouped_task_rows(const Shard& shard) {
  return kStreams * task_rows(shard);
}

/// Calls `body` with a row from each quarter of `rows` in turn, and then with each row left over.
template <class Body>
SLIMSTEP_INLINE void for_each_row_group(Range rows, Body body) {
  const std::int64_t apart = rows.size() / kStreams;
  for (std::int64_t i = 0; i < apart; ++i) body(RowGroup<kStreams>{rows.begin + i, apart});
  for (std::int64_t row = rows.begin + kStreams * apart; row < rows.end; ++row) {
    body(RowGroup<1>{row, 0});
  }
}

SLIMSTEP_INLINE void write_norm(const ReduceJob& job, std::int64_t row, Floats squares) {
  const float norm = sum_lanes(squares);
  job.squared_norms[row] = norm;
  if (!(norm <= kLargestSquare)) raise_flag(job.skipped);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

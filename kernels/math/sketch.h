// Where the sketch sends each position: k goes to output (k + shift[k div r]) mod r.
#pragma once

#include "kernels/math/lanes.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// The place in a run that feeds `output`. A negative difference wraps round to the larger number.
SLIMSTEP_INLINE unsigned unshifted(int output, int shift, int rank) {
  const auto within = static_cast<unsigned>(output - shift);
  return lesser(within, within + rank);
}

/// The runs of `rank` global positions that a shard's reduced side touches.
struct SketchRuns {
  std::int64_t length;
  int rank, lead;  ///< Shifts have 32 bits, and so has the rank.
  const std::int32_t* shifts;

  SLIMSTEP_INLINE explicit SketchRuns(const ReduceJob& job)
      : length(job.shard.reduced(job.side)),
        rank(static_cast<int>(job.rank)),
        lead(static_cast<int>(job.shard.reduced_offset(job.side) % job.rank)),
        shifts(job.shifts) {}

  /// The local position at which `run` starts; negative if that is before the shard.
  [[nodiscard]] SLIMSTEP_INLINE std::int64_t start(std::int64_t run) const {
    return run * rank - lead;
  }

  /// The local position in `run` that feeds `output`. It may lie outside the shard.
  [[nodiscard]] SLIMSTEP_INLINE std::int64_t source(std::int64_t run, std::int64_t output) const {
    return start(run) + unshifted(static_cast<int>(output), shifts[run], rank);
  }
};

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

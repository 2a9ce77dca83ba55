// Adafactor after its row and column sums: the factors, one read of X for the update's norm, and
// one more to make the update. Bytes per element of X: 12 in fp32, and 8 more with momentum.
#include "kernels/cuda/common/cases.cuh"
#include "kernels/cuda/common/state.cuh"
#include "kernels/math/adafactor.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// A block shares one matrix of the batch. Tiny ones, such as 3 × 3 filters, get a thread each.
struct FactorTasks {
  static SLIMSTEP_HOST_DEVICE int team_size(const AdafactorJob& job) {
    return job.batch_rows * job.shard.cols <= 64 ? 1 : kThreads;
  }

  static std::int64_t count(const AdafactorJob& job) {
    if (!job.has(AdafactorStage::Factors)) return 0;
    return ceil_div(job.batches(), kThreads / team_size(job));
  }

  static SLIMSTEP_INLINE void run(const AdafactorJob& job, std::int64_t task) {
    const int team = team_size(job);
    const int member = thread_index() % team;
    const std::int64_t batch = task * (kThreads / team) + thread_index() / team;
    const std::int64_t batches = job.batches();
    if (*job.skipped != 0 || batch >= batches) return;
    const std::int64_t rows = job.batch_rows;
    const std::int64_t cols = job.shard.cols;
    const float per_row = 1.0F / static_cast<float>(rows);
    const float per_col = 1.0F / static_cast<float>(cols);
    float mean = 0;
    for (std::int64_t i = batch * rows + member; i < (batch + 1) * rows; i += team) {
      job.row_moments[i] = next_mean_square(job, job.row_moments[i], job.row_factors[i] * per_col);
      mean += job.row_moments[i] * per_row;
    }
    if (team > 1) mean = sum_block(mean);
    for (std::int64_t i = batch * rows + member; i < (batch + 1) * rows; i += team) {
      job.row_factors[i] = square_root(mean) / square_root(job.row_moments[i]);
    }
    for (std::int64_t col = member; col < cols; col += team) {
      const std::int64_t i = batch * cols + col;
      float mean_square = batches == 1 ? job.col_factors[i] * per_row : 0.0F;
      for (std::int64_t row = 0; batches > 1 && row < rows; ++row) {
        const std::int64_t at = (batch * rows + row) * cols + col;
        const float value = widen(fetch(job.input, Slice(at, at + 1)), job.input.dtype)[0];
        mean_square += value * value * per_row;
      }
      job.col_moments[i] = next_mean_square(job, job.col_moments[i], mean_square);
      job.col_factors[i] = column_factor(job, job.col_moments[i]);
    }
  }
};

SLIMSTEP_INLINE Pack<float> normalized_slice(const AdafactorJob& job, Slice slice) {
  const std::int64_t cols = job.shard.cols;
  const std::int64_t row = slice.index / cols;
  const std::int64_t col = slice.index - row * cols;
  const std::int64_t batch = row / job.batch_rows;
  const float* row_factor = job.row_factors + row;
  const float* col_factor = job.col_factors + batch * cols + col;
  int cols_left = up_to_a_pack(cols - col);
  int rows_left = up_to_a_pack((batch + 1) * job.batch_rows - row);
  const Pack<float> x = widen(fetch(job.input, slice), job.input.dtype);
  return pack_of([&](int i) {
    if (i >= slice.count) return 0.0F;
    if (cols_left-- == 0) {
      cols_left = up_to_a_pack(cols) - 1;
      ++row_factor;
      if (--rows_left == 0) {
        rows_left = up_to_a_pack(job.batch_rows);
      } else {
        col_factor -= cols;
      }
    }
    return normalized(x[i], *row_factor, *col_factor++);
  });
}

/// The same for a slice of a run that lies in one row.
SLIMSTEP_INLINE Pack<float> normalized_slice(const AdafactorJob& job, std::int64_t row,
                                             Slice slice) {
  const std::int64_t cols = job.shard.cols;
  const Pack<float> factors =
      load(job.col_factors + row / job.batch_rows * cols, slice.from(row * cols));
  const Pack<float> x = widen(fetch(job.input, slice), job.input.dtype);
  const float row_factor = job.row_factors[row];
  return pack_of(
      [&](int i) { return i < slice.count ? normalized(x[i], row_factor, factors[i]) : 0.0F; });
}

/// Whether X is one matrix whose rows are whole runs, and few enough to count in 32 bits.
template <class Case>
bool fits_input(const AdafactorJob& job) {
  const bool is_plain = job.batch_rows == job.shard.rows && job.shard.cols % kRunLength == 0 &&
                        has_few_runs(job.shard);
  return !Case::kIsKnown || (is_plain && fit<Case>(job.input, job.col_factors));
}

/// A warp's run of such a matrix, which is empty past the task's end.
template <class Case>
struct PlainRun {
  std::int64_t index;
  bool exists;
  Tile place;
  Slice in_row, slice;
  Pack<Bits> raw;

  SLIMSTEP_INLINE PlainRun(const AdafactorJob& job, Range task, int k)
      : index(task.begin + k),
        exists(k < static_cast<int>(task.size())),
        place(index, job.shard.cols / kRunLength),
        in_row(Slice::wide(place.across * kRunLength, exists ? kRunLength : 0)),
        slice(Slice::wide(index * kRunLength, exists ? kRunLength : 0)),
        raw(fetch(Case::known(job.input), slice)) {}

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> normalized_values(const AdafactorJob& job) const {
    const Pack<float> factors = load(job.col_factors, in_row);
    const float row_factor = exists ? job.row_factors[place.down] : 0.0F;
    const Pack<float> x = widen(raw, Case::known(job.input).dtype);
    return pack_of([&](int i) { return normalized(x[i], row_factor, factors[i]); });
  }
};

SLIMSTEP_INLINE Range plain_runs(const AdafactorJob& job, std::int64_t task) {
  return {task, kAdafactorRuns, job.shard.size() / kRunLength};
}

template <class Case>
struct NormTasks {
  static bool serves(const AdafactorJob& job) { return fits_input<Case>(job); }

  static std::int64_t count(const AdafactorJob& job) {
    return job.has(AdafactorStage::Norm) ? adafactor_parts(job) : 0;
  }

  static SLIMSTEP_INLINE void run(const AdafactorJob& job, std::int64_t part) {
    if (*job.skipped != 0) return;
    float sum = 0;
    auto add = [&](const Pack<float>& update) {
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) sum += update[i] * update[i];
    };
    if constexpr (Case::kIsKnown) {
      const Range runs = plain_runs(job, part);
      SLIMSTEP_ROLLED
      for (int first = warp_index(); first < runs.size(); first += kWarps * Case::kInFlight) {
        in_flight<Case::kInFlight>(
            [&](int k) { return PlainRun<Case>(job, runs, first + k * kWarps); },
            [&](int /*k*/, const PlainRun<Case>& run) { add(run.normalized_values(job)); });
      }
    } else {
      const Range range(part, kAdafactorPart, job.shard.size());
      for_each_run(range.begin, range.end, [&](Slice slice) { add(normalized_slice(job, slice)); });
    }
    sum = sum_block(sum);
    if (thread_index() == 0) job.partials[part] = sum;
  }
};

struct StepSizeTasks {
  static std::int64_t count(const AdafactorJob& job) {
    return job.has(AdafactorStage::StepSize) ? 1 : 0;
  }

  static SLIMSTEP_INLINE double total(const float* values, std::int64_t count) {
    double sum = 0;
    for (std::int64_t i = thread_index(); values != nullptr && i < count; i += kThreads) {
      sum += values[i];
    }
    return sum_block(sum);
  }

  static SLIMSTEP_INLINE void run(const AdafactorJob& job, std::int64_t /*task*/) {
    if (*job.skipped != 0) return;
    const double update_norm = total(job.partials, adafactor_parts(job));
    const double weight_norm = total(job.weight_norms, job.weight_rows);
    if (thread_index() == 0) write_step_size(job, update_norm, weight_norm);
  }
};

template <class Case>
struct ApplyTasks {
  using Format = typename Case::Format;

  static bool serves(const AdafactorJob& job) {
    const bool only_steps = job.momentum.first == nullptr && job.out == nullptr;
    return (only_steps || !Case::kIsKnown) && fits_input<Case>(job) && Case::fits(job.weights);
  }

  static std::int64_t count(const AdafactorJob& job) {
    if (!job.has(AdafactorStage::Apply)) return 0;
    return ceil_div(Runs::of(job.shard, Format::kHasRanges).count(), kAdafactorRuns);
  }

  static SLIMSTEP_INLINE void run(const AdafactorJob& job, std::int64_t task) {
    if (*job.skipped != 0) return;
    if constexpr (Case::kIsKnown) {
      step_plain(job, task);
    } else {
      step_any(job, task);
    }
  }

  static SLIMSTEP_INLINE void step_plain(const AdafactorJob& job, std::int64_t task) {
    const StepScalars step = *job.step;
    const Weights& stored = Case::known(job.weights);
    const Range runs = plain_runs(job, task);
    SLIMSTEP_ROLLED
    for (int k = warp_index(); k < static_cast<int>(runs.size()); k += kWarps) {
      const PlainRun<Case> run(job, runs, k);
      const Format weights(stored, run.slice, run.index);
      const Pack<float> unit = run.normalized_values(job);
      const Pack<float> w = weights.values();
      weights.write(pack_of([&](int i) {
                      return stepped(w[i], step.size * unit[i], {1, step.shrink});
                    }),
                    Positions(job.shard, run.place.down, run.in_row).all());
    }
  }

  static SLIMSTEP_INLINE void step_any(const AdafactorJob& job, std::int64_t task) {
    const StepScalars step = *job.step;
    const Runs runs = Runs::of(job.shard, Format::kHasRanges);
    const Range indices(task, kAdafactorRuns, runs.count());
    constexpr bool kByRow = Format::kHasRanges;
    for_each_run(
        runs, indices, kByRow ? stride_for(runs.cols) : 1, [&](Slice slice, std::int64_t run) {
          const std::int64_t row = run / runs.per_row;
          const Positions positions = kByRow
                                          ? Positions(job.shard, row, slice.from(row * runs.cols))
                                          : Positions(job.shard, slice);
          const Pack<float> unit =
              kByRow ? normalized_slice(job, row, slice) : normalized_slice(job, slice);
          Pack<float> update = pack_of([&](int i) { return step.size * unit[i]; });
          if (job.momentum.first != nullptr) {
            const Pack<MomentPair> last = read(job.momentum, slice, run);
            update = pack_of(
                [&](int i) { return job.beta1 * last[i].first + job.one_minus_beta1 * update[i]; });
            write(job.momentum, positions, slice, run, pack_of([&](int i) {
                    return MomentPair{update[i], 0};
                  }));
          }
          if (job.out != nullptr) return store(job.out, slice, update);
          const Format weights(job.weights, slice, run);
          const Pack<float> w = weights.values();
          weights.write(pack_of([&](int i) {
                          return stepped(w[i], update[i], {1, step.shrink});
                        }),
                        positions.all());
        });
  }
};

}  // namespace

void adafactor(std::span<const AdafactorJob> jobs, const Queue& queue) {
  for_each_task<FactorTasks>(jobs, queue);
  for_each_case<NormTasks, Bf16Case, AnyFloatCase>(jobs, queue);
  for_each_task<StepSizeTasks>(jobs, queue);
  for_each_case<ApplyTasks, Bf16Case, Int8Case, AnyFloatCase, AnyInt8Case>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

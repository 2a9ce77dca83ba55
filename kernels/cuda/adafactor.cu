// Adafactor after its row and column sums: the factors, one read of X for the update's norm, and
// one more to make the update. Bytes per element of X: 12 in fp32, and 8 more with momentum.
#include "kernels/cuda/common/state.cuh"
#include "kernels/cuda/common/weights.cuh"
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

struct NormTasks {
  static std::int64_t count(const AdafactorJob& job) {
    return job.has(AdafactorStage::Norm) ? adafactor_parts(job) : 0;
  }

  static SLIMSTEP_INLINE void run(const AdafactorJob& job, std::int64_t part) {
    if (*job.skipped != 0) return;
    const Range range(part, kAdafactorPart, job.shard.size());
    float sum = 0;
    for_each_run(range.begin, range.end, [&](Slice slice) {
      const Pack<float> update = normalized_slice(job, slice);
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) sum += update[i] * update[i];
    });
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

template <class Format>
struct ApplyTasks {
  static std::int64_t count(const AdafactorJob& job) {
    if (!job.has(AdafactorStage::Apply)) return 0;
    return ceil_div(Runs::of(job.shard, Format::kHasRanges).count(), kAdafactorRuns);
  }

  static SLIMSTEP_INLINE void run(const AdafactorJob& job, std::int64_t task) {
    if (*job.skipped != 0) return;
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
  for_each_task<NormTasks>(jobs, queue);
  for_each_task<StepSizeTasks>(jobs, queue);
  for_each_format<ApplyTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

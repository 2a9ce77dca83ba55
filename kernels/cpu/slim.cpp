// Slim in one pass: a row is measured while the row before it is stepped, and is in cache for its
// own turn. Bytes per element: 12 in fp32, 6 in bf16, and 6 or 4 with int8 weights.
#include "kernels/math/slim.h"

#include "kernels/cpu/common/tasks.h"
#include "kernels/cpu/common/weights.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

constexpr std::int64_t kFoldedCols = 2048;

/// A task takes several bands of a tall matrix, since a CPU needs fewer tasks than a GPU.
std::int64_t rows_of_task(const Shard& shard) {
  return slim_band_rows(shard) *
         greater<std::int64_t>(1, lesser<std::int64_t>(slim_bands(shard) / 16, 4));
}

std::int64_t task_count(const Shard& shard) { return ceil_div(shard.rows, rows_of_task(shard)); }

template <class Gradient>
float row_sum(const Gradient* row, const float* factors, std::int64_t cols) {
  Floats sum{};
  Floats other{};
  for_each_vector(0, cols, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    add_square(sum, other, stream(row + col, lanes) * load(factors + col, lanes));
  });
  return sum_lanes(sum + other);
}

template <class Gradient>
void add_to_columns(const Gradient* row, const float* factors, std::int64_t cols, float* sums) {
  for_each_vector(0, cols, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    const Floats x = load(row + col, lanes) * load(factors + col, lanes);
    store(sums + col, load(sums + col, lanes) + x * x, lanes);
  });
}

/// Steps a row, adds it to the columns' sums, and returns the sum of the row `ahead` elements on.
template <class Format, class Gradient>
float step_row(const Format weights, const Shard shard, std::int64_t row, const Gradient* gradient,
               std::int64_t ahead, const StepScalars step, const float* factors, float* sums) {
  const std::int64_t start = row * shard.cols;
  const std::int64_t per_row = ceil_div(shard.cols, Format::kLongestRun);
  Floats sum{};
  Floats other{};
  auto next = [&](std::int64_t i, auto lanes, Floats w) SLIMSTEP_LAMBDA {
    const Floats factor = load(factors + (i - start), lanes);
    add_square(sum, other, stream(gradient + ahead + i, lanes) * factor);
    const Floats x = load(gradient + i, lanes) * factor;
    store(sums + (i - start), load(sums + (i - start), lanes) + x * x, lanes);
    return stepped(w, x, step);
  };
  for (std::int64_t k = 0; k < per_row; ++k) {
    const Range part(k, Format::kLongestRun, shard.cols);
    weights.rewrite(shard, {row * per_row + k, start + part.begin, start + part.end}, next);
  }
  return sum_lanes(sum + other);
}

template <class Gradient>
void sweep_task(const SlimJob job, const Gradient* gradient, std::int64_t task) {
  const std::int64_t cols = job.shard.cols;
  const Range rows(task, rows_of_task(job.shard), job.shard.rows);
  const RowScaling scaling(job);
  const ColumnScaling columns(job.history->level);
  const Scratch scratch(cols);
  float* factors = scratch.data();
  float* sums = job.partials + task * cols;
  for_each_vector(0, cols, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    const Floats average = load(job.col_averages + job.shard.col_offset + col, lanes);
    store(factors + col, columns.factor(average), lanes);
    store(sums + col, Floats{}, lanes);
  });

  float measured = row_sum(gradient + rows.begin * cols, factors, cols);
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const float sum = job.has_row_sums ? job.row_sums[row] : measured;
    job.row_sums[row] = sum;
    const bool is_usable = scaling.is_usable(sum);
    if (!is_usable) raise_flag(job.skipped);
    // Most rows of an embedding have no gradient, and their weights need not even be read.
    const bool counts = is_usable && job.has(SlimStage::Sweep) && (sum > 0 || job.step.shrink != 0);
    const std::int64_t ahead = row + 1 < job.shard.rows ? cols : 0;
    if (counts && !job.is_survey) {
      const StepScalars step{scaling.step_size(job, job.row_averages[row], sum), job.step.shrink};
      visit(job.weights, [&](auto weights) {
        measured = step_row(weights, job.shard, row, gradient, ahead, step, factors, sums);
      });
    } else {
      if (counts) add_to_columns(gradient + row * cols, factors, cols, sums);
      measured = row_sum(gradient + row * cols + ahead, factors, cols);
    }
  }
}

void fold_task(const SlimJob job, Range strip) {
  const ColumnScaling columns(job.history->level);
  const std::int64_t tasks = task_count(job.shard);
  for_each_vector(strip.begin, strip.end, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    Floats sum{};
    for (std::int64_t task = 0; task < tasks; ++task) {
      sum += load(job.partials + task * job.shard.cols + col, lanes);
    }
    const std::int64_t global = job.shard.col_offset + col;
    const Floats average = load(job.col_averages + global, lanes);
    store(job.col_sums + global, sum * columns.squared_divisor(average), lanes);
  });
}

SlimSums whole_sums(const SlimJob& job) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  const ColumnScaling columns(job.history->level);
  Doubles gradient{};
  Doubles scaled{};
  for_each_vector(0, job.shard.global_cols, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    const auto sum = __builtin_convertvector(load(job.col_sums + col, lanes), Doubles);
    const Floats factor = 1.0F / columns.squared_divisor(load(job.col_averages + col, lanes));
    gradient += sum;
    scaled += sum * __builtin_convertvector(factor, Doubles);
  });
  SlimSums sums;
  for (int lane = 0; lane < kLanes; ++lane) {
    sums.gradient += gradient[lane];
    sums.scaled += scaled[lane];
  }
  return sums;
}

void update_averages(const SlimJob job) {
  const Averaging averaging(job, whole_sums(job));
  if (!averaging.is_usable) return;
  for_each_vector(0, job.shard.rows, [&](std::int64_t row, auto lanes) SLIMSTEP_LAMBDA {
    float* average = job.row_averages + row;
    store(average, averaging.of_row(load(average, lanes), load(job.row_sums + row, lanes)), lanes);
  });
  for_each_vector(0, job.shard.global_cols, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    float* average = job.col_averages + col;
    store(average, averaging.of_col(load(average, lanes), load(job.col_sums + col, lanes)), lanes);
  });
  *job.history = averaging.next;
}

}  // namespace

void slim(std::span<const SlimJob> jobs, const Queue& queue) {
  using enum SlimStage;
  for_each_task(
      jobs, queue,
      [](const SlimJob& job) -> std::int64_t {
        return job.stage == Averages || job.is_needless() ? 0 : task_count(job.shard);
      },
      [](const SlimJob& job, std::int64_t task) {
        visit(job.gradient, [&](const auto* gradient) { sweep_task(job, gradient, task); });
      });
  for_each_task(
      jobs, queue,
      [](const SlimJob& job) -> std::int64_t {
        return job.has(Sweep) && !job.is_needless() ? ceil_div(job.shard.cols, kFoldedCols) : 0;
      },
      [](const SlimJob& job, std::int64_t task) {
        fold_task(job, Range(task, kFoldedCols, job.shard.cols));
      });
  // The count must not read the history, which these tasks write.
  for_each_task(
      jobs, queue, [](const SlimJob& job) -> std::int64_t { return job.has(Averages) ? 1 : 0; },
      [](const SlimJob& job, std::int64_t /*task*/) {
        if (!job.is_needless()) update_averages(job);
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Channel norms and the rank-1 projection in one read of G: 4 bytes per element in fp32, 2 in bf16.
#include "kernels/cpu/common/rows.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// Columns in one task of a left reduction; its two sums then stay in cache.
constexpr std::int64_t kStripCols = 8192;
constexpr std::int64_t kFoldCols = 1024;

template <bool kProject, class Gradient>
void reduce_rows(const ReduceJob job, const Gradient* gradient, Range rows) {
  const std::int64_t cols = job.shard.cols;
  for_each_row_group(rows, [&](auto group) SLIMSTEP_LAMBDA {
    Floats squares[group.kSize] = {};
    Floats products[group.kSize] = {};
    for_each_vector(0, cols, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
      const Floats factors = kProject ? load(job.factors + col, lanes) : Floats{};
      SLIMSTEP_UNROLL
      for (int r = 0; r < group.kSize; ++r) {
        const Floats g = stream(gradient + group[r] * cols + col, lanes);
        squares[r] += g * g;
        if constexpr (kProject) products[r] += g * factors;
      }
    });
    SLIMSTEP_UNROLL
    for (int r = 0; r < group.kSize; ++r) {
      write_norm(job, group[r], squares[r]);
      if constexpr (kProject) job.projected[group[r]] = sum_lanes(products[r]);
    }
  });
}

template <bool kProject, class Gradient>
void reduce_columns(const ReduceJob job, const Gradient* gradient, std::int64_t band, Range strip) {
  const std::int64_t cols = job.shard.cols;
  float* squares = job.partials + band * cols;
  float* products = squares + partial_count(job) * cols;
  __builtin_memset(squares + strip.begin, 0, sizeof(float) * strip.size());
  __builtin_memset(products + strip.begin, 0, sizeof(float) * strip.size());
  for_each_row_group(Range(band, band_rows(job), job.shard.rows), [&](auto group) SLIMSTEP_LAMBDA {
    float factors[group.kSize] = {};
    for (int r = 0; kProject && r < group.kSize; ++r) factors[r] = job.factors[group[r]];
    for_each_vector(strip.begin, strip.end, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
      Floats square = load(squares + col, lanes);
      Floats product = load(products + col, lanes);
      SLIMSTEP_UNROLL
      for (int r = 0; r < group.kSize; ++r) {
        const Floats g = stream(gradient + group[r] * cols + col, lanes);
        square += g * g;
        if constexpr (kProject) product += g * factors[r];
      }
      store(squares + col, square, lanes);
      if constexpr (kProject) store(products + col, product, lanes);
    });
  });
}

template <bool kProject, class Gradient>
void reduce_task(const ReduceJob& job, const Gradient* gradient, std::int64_t task) {
  if (job.side == Side::Right) {
    reduce_rows<kProject>(job, gradient, Range(task, grouped_task_rows(job.shard), job.shard.rows));
  } else {
    const std::int64_t strips = ceil_div(job.shard.cols, kStripCols);
    reduce_columns<kProject>(job, gradient, task / strips,
                             Range(task % strips, kStripCols, job.shard.cols));
  }
}

void fold_task(const ReduceJob job, Range strip) {
  const std::int64_t count = partial_count(job);
  const std::int64_t cols = job.shard.cols;
  for_each_vector(strip.begin, strip.end, [&](std::int64_t col, auto lanes) {
    auto total = [&](std::int64_t first) {
      Floats sum{};
      for (std::int64_t part = first; part < first + count; ++part) {
        sum += load(job.partials + part * cols + col, lanes);
      }
      return sum;
    };
    const Floats norm = total(0);
    store(job.squared_norms + col, norm, lanes);
    if (!all_lanes(norm <= kLargestSquare)) raise_flag(job.skipped);
    if (job.rank == 1 && job.factors != nullptr) store(job.projected + col, total(count), lanes);
  });
}

}  // namespace

void fold_partials(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const ReduceJob& job) -> std::int64_t {
        return job.side == Side::Left ? ceil_div(job.shard.cols, kFoldCols) : 0;
      },
      [](const ReduceJob& job, std::int64_t task) {
        fold_task(job, Range(task, kFoldCols, job.shard.cols));
      });
}

void reduce(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const ReduceJob& job) {
        return job.side == Side::Right ? ceil_div(job.shard.rows, grouped_task_rows(job.shard))
                                       : partial_count(job) * ceil_div(job.shard.cols, kStripCols);
      },
      [](const ReduceJob& job, std::int64_t task) {
        visit(job.gradient, [&](const auto* gradient) {
          if (job.factors != nullptr) return reduce_task<true>(job, gradient, task);
          reduce_task<false>(job, gradient, task);
        });
      });
  fold_partials(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

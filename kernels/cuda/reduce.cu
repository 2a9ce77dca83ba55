// Channel norms and the rank-1 projection in one read of G: 4 bytes per element in fp32, 2 in bf16.
#include "kernels/cuda/common/columns.cuh"
#include "kernels/math/adam.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// Rows that a warp reads at once: more loads in flight, and P is read that much less often.
constexpr int kRowsAtOnce = 2;
constexpr int kTaskRows = kWarps * kRowsAtOnce;

SLIMSTEP_INLINE void reduce_rows(const ReduceJob& job, std::int64_t task) {
  const std::int64_t cols = job.shard.cols;
  const std::int64_t first = (task * kWarps + warp_index()) * kRowsAtOnce;
  float squares[kRowsAtOnce] = {};
  float products[kRowsAtOnce] = {};
  const int stride = stride_for(cols);
  for (std::int64_t col = 0; col < cols; col += kRunLength) {
    Pack<Bits> raw[kRowsAtOnce];
    SLIMSTEP_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const std::int64_t start = (first + r) * cols;
      const std::int64_t end = lesser(start + cols, job.shard.size());
      raw[r] = fetch(job.gradient, Slice(start + col, end, stride));
    }
    const Pack<float> p =
        job.factors != nullptr ? load(job.factors, Slice(col, cols, stride)) : Pack<float>{};
    SLIMSTEP_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const Pack<float> g = widen(raw[r], job.gradient.dtype);
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) {
        squares[r] += g[i] * g[i];
        products[r] += g[i] * p[i];
      }
    }
  }
  SLIMSTEP_UNROLL
  for (int r = 0; r < kRowsAtOnce; ++r) {
    const float norm = sum_lanes(squares[r]);
    const float product = sum_lanes(products[r]);
    if (lane_index() != 0 || first + r >= job.shard.rows) continue;
    job.squared_norms[first + r] = norm;
    if (job.factors != nullptr) job.projected[first + r] = product;
    if (!(norm <= kLargestSquare)) *job.skipped = 1;
  }
}

SLIMSTEP_INLINE void reduce_columns(const ReduceJob& job, std::int64_t task) {
  const std::int64_t strips = ceil_div(job.shard.cols, kRunLength);
  const std::int64_t band = task / strips;
  const Range strip(task % strips, kRunLength, job.shard.cols);
  const Range rows(band, band_rows(job), job.shard.rows);
  ColumnSums sums;
  for (std::int64_t first = rows.begin + warp_index(); first < rows.end; first += kTaskRows) {
    Pack<Bits> raw[kRowsAtOnce];
    float factors[kRowsAtOnce];
    SLIMSTEP_UNROLL
    for (std::int64_t r = 0; r < kRowsAtOnce; ++r) {
      const std::int64_t row = first + r * kWarps;
      raw[r] = fetch(job.gradient, strip_slice(job.shard, strip, row, row < rows.end));
      factors[r] = job.factors != nullptr && row < rows.end ? job.factors[row] : 0.0F;
    }
    SLIMSTEP_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) sums.add(raw[r], job.gradient.dtype, factors[r]);
  }
  float* squares = job.partials + band * job.shard.cols;
  store_column_totals(sums.squares, job.shard, strip, squares);
  store_column_totals(sums.products, job.shard, strip,
                      squares + partial_count(job) * job.shard.cols);
}

struct ReduceTasks {
  static std::int64_t count(const ReduceJob& job) {
    return job.side == Side::Right ? ceil_div(job.shard.rows, kTaskRows)
                                   : partial_count(job) * ceil_div(job.shard.cols, kRunLength);
  }

  static SLIMSTEP_INLINE void run(const ReduceJob& job, std::int64_t task) {
    if (job.side == Side::Right) return reduce_rows(job, task);
    reduce_columns(job, task);
  }
};

struct FoldTasks {
  static std::int64_t count(const ReduceJob& job) {
    return job.side == Side::Left ? ceil_div(job.shard.cols, kThreads) : 0;
  }

  static SLIMSTEP_INLINE void run(const ReduceJob& job, std::int64_t task) {
    const std::int64_t col = task * kThreads + thread_index();
    if (col >= job.shard.cols) return;
    const std::int64_t parts = partial_count(job);
    auto total = [&](std::int64_t first) {
      float sum = 0;
      for (std::int64_t part = first; part < first + parts; ++part) {
        sum += job.partials[part * job.shard.cols + col];
      }
      return sum;
    };
    const float norm = total(0);
    job.squared_norms[col] = norm;
    if (!(norm <= kLargestSquare)) *job.skipped = 1;
    if (job.rank == 1 && job.factors != nullptr) job.projected[col] = total(parts);
  }
};

}  // namespace

void fold_partials(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_task<FoldTasks>(jobs, queue);
}

void reduce(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_task<ReduceTasks>(jobs, queue);
  fold_partials(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Channel norms and the rank-1 projection in one read of G: 4 bytes per element in fp32, 2 in bf16.
#include "kernels/cuda/common/columns.cuh"
#include "kernels/math/adam.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// A warp reads several rows at once: more loads in flight, and P is read that much less often.
template <class Case>
SLIMSTEP_INLINE void reduce_rows(const ReduceJob& job, std::int64_t task) {
  constexpr int kRows = Case::kInFlight;
  const Input& gradient = Case::known(job.gradient);
  const std::int64_t cols = job.shard.cols;
  const std::int64_t first = (task * kWarps + warp_index()) * kRows;
  const int rows = up_to_a_pack(job.shard.rows - first);
  float squares[kRows] = {};
  float products[kRows] = {};
  SLIMSTEP_ROLLED
  for (std::int64_t col = 0; col < cols; col += kRunLength) {
    const Slice in_row = Case::slice(col, up_to_a_run(cols - col), cols);
    Pack<float> p;
    in_flight<kRows>(
        [&](int r) { return fetch(gradient, in_row.from(-(first + r) * cols).only_if(r < rows)); },
        [&](int r, const Pack<Bits>& raw) {
          if (r == 0) p = load(job.factors, in_row.only_if(job.factors != nullptr));
          const Pack<float> g = widen(raw, gradient.dtype);
          SLIMSTEP_UNROLL
          for (int i = 0; i < kPack; ++i) {
            squares[r] += g[i] * g[i];
            products[r] += g[i] * p[i];
          }
        });
  }
  SLIMSTEP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float norm = sum_lanes(squares[r]);
    const float product = sum_lanes(products[r]);
    if (lane_index() != 0 || r >= rows) continue;
    job.squared_norms[first + r] = norm;
    if (job.factors != nullptr) job.projected[first + r] = product;
    if (!(norm <= kLargestSquare)) *job.skipped = 1;
  }
}

template <class Case>
SLIMSTEP_INLINE void reduce_columns(const ReduceJob& job, std::int64_t task) {
  const Input& gradient = Case::known(job.gradient);
  const std::int64_t cols = job.shard.cols;
  const Tile tile(task, ceil_div(cols, kRunLength));
  const Range strip(tile.across, kRunLength, cols);
  const Range rows(tile.down, band_rows(job), job.shard.rows);
  const Slice in_row = Case::slice(strip.begin, static_cast<int>(strip.size()), cols);
  ColumnSums sums;
  SLIMSTEP_ROLLED
  for (std::int64_t first = rows.begin + warp_index(); first < rows.end;
       first += kWarps * Case::kInFlight) {
    const int left = up_to_a_run(rows.end - first);
    in_flight<Case::kInFlight>(
        [&](int k) {
          const int down = k * kWarps;
          return fetch_row(job, gradient, in_row, first + down, down < left);
        },
        [&](int /*k*/, const FetchedRow& row) { sums.add(row, gradient.dtype); });
  }
  alignas(16) __shared__ float buffer[kWarps * kRunLength];
  float* squares = job.partials + tile.down * cols;
  store_column_totals(sums.squares, job.shard, strip, squares, buffer);
  store_column_totals(sums.products, job.shard, strip, squares + partial_count(job) * cols, buffer);
}

template <class Case>
struct ReduceTasks {
  static bool serves(const ReduceJob& job) { return fits_reduction<Case>(job); }

  static std::int64_t count(const ReduceJob& job) {
    return job.side == Side::Right ? ceil_div(job.shard.rows, kWarps * Case::kInFlight)
                                   : partial_count(job) * ceil_div(job.shard.cols, kRunLength);
  }

  static SLIMSTEP_INLINE void run(const ReduceJob& job, std::int64_t task) {
    if (job.side == Side::Right) return reduce_rows<Case>(job, task);
    reduce_columns<Case>(job, task);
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
  for_each_case<ReduceTasks, Bf16Case, OddBf16Case, AnyFloatCase>(jobs, queue);
  fold_partials(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

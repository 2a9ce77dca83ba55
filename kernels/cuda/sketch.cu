// The sketch and the channel norms in one read of G: 4 bytes per element in fp32, 2 in bf16,
// and 4 for each element of R.
#include "kernels/cuda/common/columns.cuh"
#include "kernels/math/adam.h"
#include "kernels/math/sketch.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// It lets rows and columns be counted in 32 bits.
constexpr std::int64_t kLongestSide = 1 << 28;
constexpr int kRows = 4;
constexpr int kChunk = kThreads * kPack;
/// The padding spreads a column of the tile over the banks.
constexpr int kTileStride = kRunLength + 2;

/// The runs of `rank` positions that meet a chunk. Places count from its start.
struct ChunkRuns {
  int first;
  int rank;
  int start;  ///< Of the first, which may be in an earlier chunk.

  /// Adds to each row's sum what the first `size` positions of its `staged` chunk give `output`.
  SLIMSTEP_INLINE void gather(const std::int32_t* shifts, const float* staged, int size, int output,
                              float (&sums)[kRows]) const {
    const std::int32_t* shift = shifts + first;
    SLIMSTEP_ROLLED
    for (int at = start; at < size; at += rank) {
      const unsigned k = at + unshifted(output, *shift++, rank);
      if (k >= static_cast<unsigned>(size)) continue;
      SLIMSTEP_UNROLL
      for (unsigned r = 0; r < kRows; ++r) sums[r] += staged[r * kChunk + k];
    }
  }

  SLIMSTEP_INLINE void go_to_next_chunk() {
    const int passed = static_cast<int>(static_cast<unsigned>(kChunk - start) / rank);
    first += passed;
    start += passed * rank - kChunk;
  }
};

/// A block takes a few rows, a chunk at a time. The signed chunks go to shared memory in aligned
/// loads, and each output's thread gathers from there, so that no two threads add to one sum.
template <class Case>
SLIMSTEP_INLINE void sketch_rows(const ReduceJob& job, int task, float* staged) {
  const auto cols = static_cast<int>(job.shard.cols);
  const int first = task * kRows;
  const int rows = static_cast<int>(job.shard.rows) - first;
  const int offset = warp_index() * kRunLength;
  ChunkRuns runs{0, static_cast<int>(job.rank), -SketchRuns(job).lead};
  float squares[kRows] = {};
  // Empty rows still write their zeros.
  SLIMSTEP_ROLLED
  for (int begin = 0; begin == 0 || begin < cols; begin += kChunk) {
    const ReduceJob& own = afresh(job);
    const Input& gradient = Case::known(own.gradient);
    const int size = lesser(cols - begin, kChunk);
    const Slice in_row = Case::slice(begin + offset, size - offset, own.shard.cols);
    const Slice top_row = in_row.from(-first * own.shard.cols);
    const Pack<float> signs = load(own.factors, in_row);
    SLIMSTEP_UNROLL
    for (int top = 0; top < kRows; top += Case::kInFlight) {
      in_flight<Case::kInFlight>(
          [&](int k) {
            return fetch(gradient,
                         top_row.from(-(top + k) * own.shard.cols).only_if(top + k < rows));
          },
          [&](int k, const Pack<Bits>& raw) {
            const Pack<float> g = widen(raw, gradient.dtype);
            SLIMSTEP_UNROLL
            for (int i = 0; i < kPack; ++i) squares[top + k] += g[i] * g[i];
            const int place = (top + k) * kChunk + offset;
            stage(staged + place, in_row.stride, pack_of([&](int i) { return g[i] * signs[i]; }));
          });
    }
    __syncthreads();
    SLIMSTEP_ROLLED
    for (int output = thread_index(); output < runs.rank; output += kThreads) {
      float* out = own.projected + first * own.rank + output;
      float sums[kRows];
      SLIMSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r] = begin > 0 && r < rows ? out[r * own.rank] : 0.0F;
      runs.gather(own.shifts, staged, size, output, sums);
      SLIMSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (r < rows) out[r * own.rank] = sums[r];
      }
    }
    runs.go_to_next_chunk();
    __syncthreads();
  }
  SLIMSTEP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float norm = sum_block(squares[r]);
    if (thread_index() != 0 || r >= rows) continue;
    job.squared_norms[first + r] = norm;
    if (!(norm <= kLargestSquare)) *job.skipped = 1;
  }
}

/// Each warp sums the rows that feed its outputs. They reach R through shared memory, which
/// transposes them so that the stores are whole lines.
template <class Case>
SLIMSTEP_INLINE void sketch_columns(const ReduceJob& job, int task, float* tile) {
  const Tile place(task, ceil_div(job.shard.cols, kRunLength));
  const auto first_col = static_cast<int>(place.across) * kRunLength;
  const int width = lesser(static_cast<int>(job.shard.cols) - first_col, kRunLength);
  const auto rank = static_cast<int>(job.rank);
  const auto first_output = static_cast<int>(place.down) * kSketchOutputs;
  const int outputs = lesser(rank - first_output, kSketchOutputs);
  const auto rows = static_cast<int>(job.shard.rows);
  const int lead = SketchRuns(job).lead;
  ColumnSums sums;
  SLIMSTEP_ROLLED
  for (int j = warp_index(); j < outputs; j += kWarps) {
    sums.products = {};
    SLIMSTEP_ROLLED
    for (int run = 0; run * rank - lead < rows; run += Case::kInFlight) {
      const ReduceJob& own = afresh(job);
      const Input& gradient = Case::known(own.gradient);
      const Slice slice = Case::slice(first_col, width, own.shard.cols);
      in_flight<Case::kInFlight>(
          [&](int k) {
            const int start = (run + k) * rank - lead;
            const int shift = start < rows ? own.shifts[run + k] : 0;
            const unsigned row = start + unshifted(first_output + j, shift, rank);
            return fetch_row(own, gradient, slice, row, row < static_cast<unsigned>(rows));
          },
          [&](int /*k*/, const FetchedRow& row) { sums.add(row, gradient.dtype); });
    }
    const Slice in_line = Case::slice(0, kRunLength, job.shard.cols);
    float* const line = tile + (std::int64_t{j} * kTileStride + in_line.index);
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) line[in_line.at(i)] = sums.products[i];
  }
  __syncthreads();
  const ReduceJob& own = afresh(job);
  const int j = thread_index() % kSketchOutputs;
  for (int col = thread_index() / kSketchOutputs; col < width && j < outputs;
       col += kThreads / kSketchOutputs) {
    own.projected[(first_col + col) * own.rank + first_output + j] = tile[j * kTileStride + col];
  }
  store_column_totals(sums.squares, own.shard, {first_col / kRunLength, kRunLength, own.shard.cols},
                      own.partials + first_output / kSketchOutputs * own.shard.cols,
                      tile + std::ptrdiff_t{kSketchOutputs} * kTileStride);
}

template <class Case>
struct SketchTasks {
  static bool serves(const ReduceJob& job) { return fits_reduction<Case>(job); }

  static std::int64_t count(const ReduceJob& job) {
    if (greater(greater(job.shard.rows, job.shard.cols), job.rank) > kLongestSide) {
      throw std::length_error("on a GPU, the sketch takes no side of over 268,435,456 elements");
    }
    return job.side == Side::Right ? ceil_div(job.shard.rows, kRows)
                                   : partial_count(job) * ceil_div(job.shard.cols, kRunLength);
  }

  static SLIMSTEP_INLINE void run(const ReduceJob& job, std::int64_t task) {
    // One buffer serves both sides, since two would limit occupancy.
    alignas(16) __shared__ float buffer[kRows * kChunk];
    static_assert(kSketchOutputs * kTileStride + kWarps * kRunLength <= kRows * kChunk);
    if (job.side == Side::Right) return sketch_rows<Case>(job, static_cast<int>(task), buffer);
    sketch_columns<Case>(job, static_cast<int>(task), buffer);
  }
};

}  // namespace

void sketch(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_case<SketchTasks, Bf16Case, Fp32Case, AnyFloatCase>(jobs, queue);
  fold_partials(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

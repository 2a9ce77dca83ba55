// The sketch and the channel norms in one read of G: 4 bytes per element in fp32, 2 in bf16,
// and 4 for each element of R.
#include "kernels/cuda/common/columns.cuh"
#include "kernels/math/adam.h"
#include "kernels/math/sketch.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

constexpr int kChunkPacks = 2;
constexpr int kChunk = kChunkPacks * kThreads * kPack;
/// The padding spreads a column of the tile over the banks.
constexpr int kTileStride = kRunLength + 2;

/// A block takes a row, a chunk at a time. The signed chunk goes to shared memory in aligned
/// loads, and each output's thread gathers from there, so that no two threads add to one sum.
SLIMSTEP_INLINE void sketch_row(const ReduceJob& job, std::int64_t row, float* staged) {
  const SketchRuns runs(job);
  const std::int64_t start = row * runs.length;
  float* out = job.projected + row * job.rank;
  const int stride = stride_for(runs.length);
  float squares = 0;
  // An empty row still writes its zeros.
  for (std::int64_t begin = 0; begin == 0 || begin < runs.length; begin += kChunk) {
    const std::int64_t end = lesser(begin + kChunk, runs.length);
    Pack<Bits> raw[kChunkPacks];
    SLIMSTEP_UNROLL
    for (int p = 0; p < kChunkPacks; ++p) {
      const int offset = (p * kWarps + warp_index()) * kRunLength;
      raw[p] = fetch(job.gradient, Slice(start + begin + offset, start + end, stride));
    }
    SLIMSTEP_UNROLL
    for (int p = 0; p < kChunkPacks; ++p) {
      const int offset = (p * kWarps + warp_index()) * kRunLength;
      const Pack<float> signs = load(job.factors, Slice(begin + offset, end, stride));
      const Pack<float> g = widen(raw[p], job.gradient.dtype);
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) squares += g[i] * g[i];
      stage(staged + offset, stride, pack_of([&](int i) { return g[i] * signs[i]; }));
    }
    __syncthreads();
    const std::int64_t first_run = begin == 0 ? 0 : (begin + runs.lead) / job.rank;
    for (std::int64_t output = thread_index(); output < job.rank; output += kThreads) {
      float sum = begin == 0 ? 0.0F : out[output];
      for (std::int64_t run = first_run; runs.start(run) < end; ++run) {
        const std::int64_t k = runs.source(run, output);
        if (k >= begin && k < end) sum += staged[k - begin];
      }
      out[output] = sum;
    }
    __syncthreads();
  }
  const float norm = sum_block(squares);
  if (thread_index() != 0) return;
  job.squared_norms[row] = norm;
  if (!(norm <= kLargestSquare)) *job.skipped = 1;
}

/// Each warp sums the rows that feed its outputs. They reach R through shared memory, which
/// transposes them so that the stores are whole lines.
SLIMSTEP_INLINE void sketch_columns(const ReduceJob& job, std::int64_t task, float* tile) {
  const SketchRuns runs(job);
  const std::int64_t strips = ceil_div(job.shard.cols, kRunLength);
  const std::int64_t part = task / strips;
  const Range strip(task % strips, kRunLength, job.shard.cols);
  const Range outputs(part, kSketchOutputs, job.rank);
  ColumnSums sums;
  for (int j = warp_index(); j < outputs.size(); j += kWarps) {
    sums.products = {};
    for (std::int64_t run = 0; runs.start(run) < runs.length; ++run) {
      const std::int64_t row = runs.source(run, outputs.begin + j);
      if (row < 0 || row >= runs.length) continue;
      sums.add(fetch(job.gradient, strip_slice(job.shard, strip, row, true)), job.gradient.dtype,
               job.factors[row]);
    }
    const Slice own(0, kRunLength, stride_for(job.shard.cols));
    float* const line = tile + (std::int64_t{j} * kTileStride + own.index);
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) line[own.at(i)] = sums.products[i];
  }
  __syncthreads();
  const int j = thread_index() % kSketchOutputs;
  for (int col = thread_index() / kSketchOutputs; col < strip.size() && j < outputs.size();
       col += kThreads / kSketchOutputs) {
    job.projected[(strip.begin + col) * job.rank + outputs.begin + j] = tile[j * kTileStride + col];
  }
  store_column_totals(sums.squares, job.shard, strip, job.partials + part * job.shard.cols);
}

struct SketchTasks {
  static std::int64_t count(const ReduceJob& job) {
    return job.side == Side::Right ? job.shard.rows
                                   : partial_count(job) * ceil_div(job.shard.cols, kRunLength);
  }

  static SLIMSTEP_INLINE void run(const ReduceJob& job, std::int64_t task) {
    // One buffer serves both sides, since two would limit occupancy.
    alignas(16) __shared__ float buffer[kSketchOutputs * kTileStride];
    static_assert(kChunk <= kSketchOutputs * kTileStride);
    if (job.side == Side::Right) return sketch_row(job, task, buffer);
    sketch_columns(job, task, buffer);
  }
};

}  // namespace

void sketch(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_task<SketchTasks>(jobs, queue);
  fold_partials(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

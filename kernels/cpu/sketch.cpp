// The sketch and the channel norms in one read of G: 4 bytes per element in fp32, 2 in bf16,
// and 4 for each element of R.
#include "kernels/math/sketch.h"

#include "kernels/cpu/common/rows.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// Columns in one task of the left sketch, whose sums then stay in cache.
constexpr std::int64_t kSketchCols = 2048;

/// Whether a row is whole runs, and a run is whole vectors.
bool is_regular(const ReduceJob& job) {
  return job.rank % kLanes == 0 && job.shard.col_offset % job.rank == 0 &&
         job.shard.cols % job.rank == 0 && job.shard.cols > 0;
}

/// Adds one run of each row to R, or with `kFirst` sets R to it. The vectors follow R's boundaries,
/// so one of them is made of the run's two ends.
template <bool kFirst, class Gradient, class Group>
SLIMSTEP_INLINE void add_run(const ReduceJob& job, const Gradient* gradient, Group group,
                             std::int64_t run, Floats (&squares)[Group::kSize]) {
  const std::int64_t rank = job.rank;
  const std::int64_t shift = job.shifts[run];
  const std::int64_t lead = shift % kLanes;
  const std::int64_t ahead = greater(rank * std::int64_t{sizeof(Gradient)}, kBytesAhead);
  auto add = [&](std::int64_t output, auto read) SLIMSTEP_LAMBDA {
    const Floats signs = read(job.factors + run * rank);
    SLIMSTEP_UNROLL
    for (int r = 0; r < Group::kSize; ++r) {
      const Gradient* from = gradient + group[r] * job.shard.cols + run * rank;
      prefetch(from + output, ahead);
      const Floats g = read(from);
      float* to = job.projected + group[r] * rank + output;
      squares[r] += g * g;
      store(to, kFirst ? g * signs : load(to, kLanes) + g * signs, kLanes);
    }
  };
  std::int64_t output = shift - lead;
  const std::int64_t seam = output;
  for (std::int64_t k = kLanes - lead; k + kLanes <= rank; k += kLanes) {
    output = output + kLanes == rank ? 0 : output + kLanes;
    add(output, [&](const auto* from) SLIMSTEP_LAMBDA { return load(from + k, kLanes); });
  }
  const Bits across = lane_indices() + static_cast<std::uint32_t>(kLanes - lead);
  add(seam, [&](const auto* from) SLIMSTEP_LAMBDA {
    return picked(load(from + rank - kLanes, kLanes), load(from, kLanes), across);
  });
}

template <class Gradient>
void sketch_regular_rows(const ReduceJob job, const Gradient* gradient, Range rows) {
  const std::int64_t runs = job.shard.cols / job.rank;
  for_each_row_group(rows, [&](auto group) SLIMSTEP_LAMBDA {
    Floats squares[group.kSize] = {};
    add_run<true>(job, gradient, group, 0, squares);
    for (std::int64_t run = 1; run < runs; ++run)
      add_run<false>(job, gradient, group, run, squares);
    SLIMSTEP_UNROLL
    for (int r = 0; r < group.kSize; ++r) write_norm(job, group[r], squares[r]);
  });
}

/// Each run is added at its shift into a buffer of twice the rank, whose halves are then summed.
/// That rotates it without a wrap in the middle of a vector.
template <class Gradient>
void sketch_rows(const ReduceJob job, const Gradient* gradient, Range rows) {
  const SketchRuns runs(job);
  const Scratch scratch(2 * job.rank);
  float* sums = scratch.data();
  __builtin_memset(sums, 0, 2 * job.rank * sizeof(float));
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const Gradient* from = gradient + row * runs.length;
    float* out = job.projected + row * job.rank;
    Floats squares{};
    Floats other_squares{};
    for (std::int64_t run = 0; runs.start(run) < runs.length; ++run) {
      const std::int64_t start = runs.start(run);
      const std::int64_t shift = job.shifts[run] - start;
      for_each_vector(greater<std::int64_t>(start, 0), lesser(start + job.rank, runs.length),
                      [&](std::int64_t k, auto lanes) SLIMSTEP_LAMBDA {
                        const Floats g = stream(from + k, lanes);
                        float* to = sums + (k + shift);
                        add_square(squares, other_squares, g);
                        store(to, load(to, lanes) + g * load(job.factors + k, lanes), lanes);
                      });
    }
    for_each_vector(0, job.rank, [&](std::int64_t j, auto lanes) SLIMSTEP_LAMBDA {
      prefetch(out + j, kBytesAhead);
      store(out + j, load(sums + j, lanes) + load(sums + job.rank + j, lanes), lanes);
      store(sums + j, Floats{}, lanes);
      store(sums + job.rank + j, Floats{}, lanes);
    });
    write_norm(job, row, squares + other_squares);
  }
}

/// Adds the strip of `kCount` rows, each times its sign, to `sums`.
template <int kCount, class Gradient>
SLIMSTEP_INLINE void add_rows(const ReduceJob& job, const Gradient* strip, std::int64_t width,
                              const std::int64_t* rows, float* sums, float* squares) {
  const Gradient* from[kCount];
  float signs[kCount];
  for (int r = 0; r < kCount; ++r) {
    from[r] = strip + rows[r] * job.shard.cols;
    signs[r] = job.factors[rows[r]];
  }
  for_each_vector(0, width, [&](std::int64_t col, auto lanes) SLIMSTEP_LAMBDA {
    Floats sum = load(sums + col, lanes);
    Floats square = load(squares + col, lanes);
    SLIMSTEP_UNROLL
    for (int r = 0; r < kCount; ++r) {
      prefetch(from[r] + col, job.shard.cols * std::int64_t{sizeof(Gradient)});
      const Floats g = load(from[r] + col, lanes);
      sum += g * signs[r];
      square += g * g;
    }
    store(sums + col, sum, lanes);
    store(squares + col, square, lanes);
  });
}

// The padding keeps the rows that the transposition reads in different cache sets.
constexpr std::int64_t kStride = kSketchCols + 16;

void transpose_into_r(const ReduceJob& job, const float* sums, Range outputs, Range strip) {
  const std::int64_t rank = job.rank;
  float* corner = job.projected + strip.begin * rank + outputs.begin;
  for_each_vector(0, strip.size(), [&](std::int64_t col, auto cols) SLIMSTEP_LAMBDA {
    for (int i = 0; i < cols; ++i)
      prefetch(corner + (col + i) * rank, 16 * rank * std::int64_t{sizeof(float)});
    for_each_vector(0, outputs.size(), [&](std::int64_t j, auto lanes) SLIMSTEP_LAMBDA {
      Floats tile[kLanes];
      SLIMSTEP_UNROLL
      for (int i = 0; i < kLanes; ++i) tile[i] = load(sums + (j + i) * kStride + col, kLanes);
      transpose(tile);
      for (int i = 0; i < cols; ++i) store(corner + (col + i) * rank + j, tile[i], lanes);
    });
  });
}

/// Sums the rows that feed each of a few outputs, and then transposes them into R.
template <class Gradient>
void sketch_columns(const ReduceJob job, const Gradient* gradient, std::int64_t part, Range strip) {
  const SketchRuns runs(job);
  const Range outputs(part, kSketchOutputs, job.rank);
  const Scratch scratch(kSketchOutputs * kStride);
  float* squares = job.partials + part * job.shard.cols + strip.begin;
  __builtin_memset(squares, 0, strip.size() * sizeof(float));
  for (std::int64_t j = 0; j < kSketchOutputs; ++j) {
    float* sums = scratch.data() + j * kStride;
    __builtin_memset(sums, 0, (strip.size() + kLanes) * sizeof(float));
    std::int64_t rows[kStreams];
    int count = 0;
    for (std::int64_t run = 0; j < outputs.size() && runs.start(run) < runs.length; ++run) {
      rows[count] = runs.source(run, outputs.begin + j);
      if (rows[count] < 0 || rows[count] >= runs.length || ++count < kStreams) continue;
      add_rows<kStreams>(job, gradient + strip.begin, strip.size(), rows, sums, squares);
      count = 0;
    }
    for (int r = 0; r < count; ++r)
      add_rows<1>(job, gradient + strip.begin, strip.size(), rows + r, sums, squares);
  }
  transpose_into_r(job, scratch.data(), outputs, strip);
}

}  // namespace

void sketch(std::span<const ReduceJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue,
      [](const ReduceJob& job) {
        return job.side == Side::Right ? ceil_div(job.shard.rows, grouped_task_rows(job.shard))
                                       : partial_count(job) * ceil_div(job.shard.cols, kSketchCols);
      },
      [](const ReduceJob& job, std::int64_t task) {
        visit(job.gradient, [&](const auto* gradient) {
          if (job.side == Side::Right) {
            const Range rows(task, grouped_task_rows(job.shard), job.shard.rows);
            return is_regular(job) ? sketch_regular_rows(job, gradient, rows)
                                   : sketch_rows(job, gradient, rows);
          }
          const std::int64_t strips = ceil_div(job.shard.cols, kSketchCols);
          sketch_columns(job, gradient, task / strips,
                         Range(task % strips, kSketchCols, job.shard.cols));
        });
      });
  fold_partials(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Slim in one pass: a team of warps keeps a row in registers or shared memory between measuring and
// stepping it. What lies beyond 4,096 columns is read again at once, from the cache.
// Bytes per element: 12 in fp32, 6 in bf16, and 6 or 4 with int8 weights.
#include "kernels/cuda/common/weights.cuh"
#include "kernels/math/slim.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

/// The packs of a row that a thread keeps.
constexpr int kHeldPacks = 2;

/// The warps that share a row: as few as can hold it.
struct Team {
  int doublings = 0;

  explicit SLIMSTEP_INLINE Team(std::int64_t cols) {
    while (warps() < kWarps && std::int64_t{warps()} * kHeldPacks * kRunLength < cols) ++doublings;
  }
  [[nodiscard]] SLIMSTEP_INLINE int warps() const { return 1 << doublings; }
  [[nodiscard]] SLIMSTEP_INLINE int first_warp() const { return warp_index() & -warps(); }

  /// The row of its band that a warp has in this turn.
  [[nodiscard]] SLIMSTEP_INLINE int row(int turn, int warp) const {
    return (turn * kWarps + warp) >> doublings;
  }

  /// The column at which this warp's `k`th run begins.
  template <class Index>
  [[nodiscard]] SLIMSTEP_INLINE Index run(Index k) const {
    return ((k << doublings) + warp_index() - first_warp()) * kRunLength;
  }

  /// The whole block must call it, with `turn` changing from 0 to 1 and back between calls.
  [[nodiscard]] SLIMSTEP_INLINE float sum(float x, int turn) const {
    __shared__ float sums[2][kWarps];
    x = sum_lanes(x);
    if (lane_index() == 0) sums[turn][warp_index()] = x;
    __syncthreads();
    return sum_lanes(lane_index() < warps() ? sums[turn][first_warp() + lane_index()] : 0.0F);
  }
};

SLIMSTEP_INLINE Pack<float> from_sector(const Sector& sector) {
  Pack<Bits> raw;
  unpack(sector.low, raw, 0);
  unpack(sector.high, raw, 4);
  return widen(raw, Dtype::F32);
}

/// A warp's run of a row, in any format and at any alignment.
template <class Format>
class AnyRun {
 public:
  using Index = std::int64_t;
  static constexpr bool kFitsRegisters = false;

  static bool serves(const SlimJob& job);

  SLIMSTEP_INLINE AnyRun(const SlimJob& job, std::int64_t row, Index col)
      : job_(job), row_(row), col_(col) {}

  /// From an array with an element for each column.
  [[nodiscard]] SLIMSTEP_INLINE Pack<float> read(const float* all) const {
    return load(all, in_row());
  }
  SLIMSTEP_INLINE void write(float* all, const Pack<float>& x) const { store(all, in_row(), x); }

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> gradient() const {
    return widen(fetch(job_.gradient, in_matrix()), job_.gradient.dtype);
  }

  /// These weights would take too many registers while they wait.
  SLIMSTEP_INLINE void prefetch_weights() {}

  SLIMSTEP_INLINE void step(const Pack<float>& x, StepScalars step) const {
    const Format weights(job_.weights, in_matrix(),
                         row_ * ceil_div(job_.shard.cols, kRunLength) + col_ / kRunLength);
    const Pack<float> w = weights.values();
    weights.write(pack_of([&](int i) { return stepped(w[i], x[i], step); }),
                  Positions(job_.shard, row_, in_row()).all());
  }

 private:
  [[nodiscard]] SLIMSTEP_INLINE Slice in_row() const {
    return {col_, job_.shard.cols, stride_for(job_.shard.cols)};
  }
  [[nodiscard]] SLIMSTEP_INLINE Slice in_matrix() const {
    return in_row().from(-row_ * job_.shard.cols);
  }

  const SlimJob& job_;
  std::int64_t row_;
  Index col_;
};

/// The same for the usual case, with nothing left to test: bf16, aligned, and rounded with noise.
class Bf16Run {
 public:
  using Index = int;
  static constexpr bool kFitsRegisters = true;

  static bool serves(const SlimJob& job) {
    auto is_aligned = [](const void* it) { return reinterpret_cast<std::uintptr_t>(it) % 16 == 0; };
    return job.gradient.dtype == Dtype::BF16 && job.weights.dtype == Dtype::BF16 &&
           !job.weights.is_int8() && job.weights.stochastic && job.shard.cols % kPack == 0 &&
           job.shard.cols < (1 << 30) && is_aligned(job.gradient.data) &&
           is_aligned(job.weights.data) && is_aligned(job.partials) &&
           is_aligned(job.col_averages + job.shard.col_offset);
  }

  SLIMSTEP_INLINE Bf16Run(const SlimJob& job, std::int64_t row, Index col)
      : job_(job), row_(row), col_(col + lane_offset()) {}

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> read(const float* all) const {
    return from_sector(get(reinterpret_cast<const Sector*>(all + col_), is_present()));
  }
  SLIMSTEP_INLINE void write(float* all, const Pack<float>& x) const {
    if (is_present()) put(reinterpret_cast<Sector*>(all + col_), as_sector(x));
  }

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> gradient() const {
    return widened(get(static_cast<const uint4*>(job_.gradient.data) + pack(), is_present()));
  }

  SLIMSTEP_INLINE void prefetch_weights() {
    weights_ = get(static_cast<const uint4*>(job_.weights.data) + pack(), is_present());
  }

  SLIMSTEP_INLINE void step(const Pack<float>& x, StepScalars step) const {
    const Pack<float> w = widened(weights_);
    const auto first = static_cast<Bits>(job_.shard.global_index(row_, col_));
    auto code = [&](int i) {
      return encode_weight(stepped(w[i], x[i], step), Dtype::BF16, /*stochastic=*/true,
                           rounding_noise(first + i, job_.weights.noise_seed));
    };
    auto pair = [&](int i) { return code(i) | code(i + 1) << 16; };
    if (!is_present()) return;
    put(static_cast<uint4*>(job_.weights.data) + pack(), {pair(0), pair(2), pair(4), pair(6)});
  }

 private:
  [[nodiscard]] SLIMSTEP_INLINE bool is_present() const {
    return col_ < static_cast<int>(job_.shard.cols);
  }
  [[nodiscard]] SLIMSTEP_INLINE std::uint64_t pack() const {
    return static_cast<std::uint64_t>(row_ * job_.shard.cols + col_) / kPack;
  }
  static SLIMSTEP_INLINE Pack<float> widened(uint4 words) {
    Pack<Bits> raw{};
    unpack(words, raw, 0);
    return widen(raw, Dtype::BF16);
  }

  const SlimJob& job_;
  std::int64_t row_;
  Index col_;
  uint4 weights_{};
};

template <class Format>
bool AnyRun<Format>::serves(const SlimJob& job) {
  return job.weights.is_int8() == Format::kHasRanges && !Bf16Run::serves(job);
}

/// Each thread's own packs in shared memory. Their halves lie apart, so that no banks conflict.
struct SharedPacks {
  static constexpr int kCount = 4;
  uint4 halves[kCount][2][kThreads];

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> read(int k, int thread = thread_index()) const {
    return from_sector({halves[k][0][thread], halves[k][1][thread]});
  }
  SLIMSTEP_INLINE void write(int k, const Pack<float>& x) {
    const Sector sector = as_sector(x);
    halves[k][0][thread_index()] = sector.low;
    halves[k][1][thread_index()] = sector.high;
  }
};

SLIMSTEP_INLINE Pack<float> with_squares(const Pack<float>& sums, const Pack<float>& x) {
  return pack_of([&](int i) { return sums[i] + x[i] * x[i]; });
}

/// What all threads know, and have no registers for.
struct Common {
  RowScaling rows;
  ColumnScaling columns;
  std::int64_t first_row;
  int row_count;
  float* partial;
};

/// A block's work on its band of rows.
template <class Run>
struct Sweep {
  using Index = typename Run::Index;
  /// Shared memory has the first packs' column sums, and X unless that is in registers.
  static constexpr int kSharedSums = SharedPacks::kCount - (Run::kFitsRegisters ? 0 : kHeldPacks);

  const SlimJob& job;
  SharedPacks& shared;
  const Team team;
  const Common& common;

  [[nodiscard]] SLIMSTEP_INLINE bool has(Index k) const {
    return team.run(k) < static_cast<Index>(job.shard.cols);
  }
  [[nodiscard]] SLIMSTEP_INLINE Run run(std::int64_t row, Index k) const {
    return {job, row, team.run(k)};
  }

  SLIMSTEP_INLINE void clear_sums() const {
    for (int k = 0; k < kSharedSums; ++k) shared.write(k, {});
    for (Index k = kSharedSums; has(k); ++k) run(0, k).write(common.partial, {});
  }

  SLIMSTEP_INLINE void add_to_sums(Index k, const Pack<float>& x) const {
    const auto slot = static_cast<int>(k);
    if (k < kSharedSums) return shared.write(slot, with_squares(shared.read(slot), x));
    run(0, k).write(common.partial, with_squares(run(0, k).read(common.partial), x));
  }

  /// The first team adds up all teams' sums.
  SLIMSTEP_INLINE void write_sums() const {
    __syncthreads();
    for (int k = 0; team.first_warp() == 0 && k < kSharedSums && has(k); ++k) {
      Pack<float> total{};
      for (int thread = thread_index(); thread < kThreads; thread += team.warps() * kWarpSize) {
        const Pack<float> sums = shared.read(k, thread);
        total = pack_of([&](int i) { return total[i] + sums[i]; });
      }
      run(0, k).write(common.partial, total);
    }
  }

  /// X
  [[nodiscard]] SLIMSTEP_INLINE Pack<float> scaled(const Run& run) const {
    const Pack<float> g = run.gradient();
    const Pack<float> averages = run.read(job.col_averages + job.shard.col_offset);
    return pack_of([&](int i) { return g[i] * common.columns.factor(averages[i]); });
  }

  /// Returns whether the row is to be stepped, and gives `sum` that of all its shards.
  SLIMSTEP_INLINE bool note_sum(std::int64_t row, float& sum) const {
    if (job.has_row_sums) {
      sum = job.row_sums[row];
    } else if (thread_index() == team.first_warp() * kWarpSize) {
      job.row_sums[row] = sum;
    }
    if (!common.rows.is_usable(sum)) *job.skipped = 1;
    // Most rows of an embedding have no gradient, and their weights need not be written.
    return common.rows.is_usable(sum) && job.has(SlimStage::Sweep) &&
           (sum > 0 || job.step.shrink != 0);
  }

  /// A team that has run out of rows must still come to the barrier, with one that is not its own.
  SLIMSTEP_INLINE void take_row(std::int64_t row, bool is_own, int turn) const {
    constexpr int kInRegisters = Run::kFitsRegisters ? kHeldPacks : 0;
    float sum = 0;
    auto measured = [&](const Run& run) {
      const Pack<float> x = scaled(run);
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) sum += x[i] * x[i];
      return x;
    };
    Run runs[kHeldPacks] = {run(row, 0), run(row, 1)};
    Pack<float> held[kHeldPacks];
    SLIMSTEP_UNROLL
    for (int k = 0; k < kInRegisters; ++k) held[k] = measured(runs[k]);
    SLIMSTEP_ROLLED
    for (Index k = kInRegisters; has(k); ++k) {
      const Pack<float> x = measured(run(row, k));
      if (k < kHeldPacks) shared.write(kSharedSums + static_cast<int>(k), x);
    }
    SLIMSTEP_UNROLL
    for (int k = 0; k < kInRegisters; ++k) runs[k].prefetch_weights();
    sum = team.sum(sum, turn);
    if (!is_own || !note_sum(row, sum)) return;

    const StepScalars step{common.rows.step_size(job, job.row_averages[row], sum), job.step.shrink};
    SLIMSTEP_UNROLL
    for (int k = 0; k < kInRegisters; ++k) {
      add_to_sums(k, held[k]);
      if (!job.is_survey) runs[k].step(held[k], step);
    }
    SLIMSTEP_ROLLED
    for (Index k = kInRegisters; has(k); ++k) {
      Run later = run(row, k);
      later.prefetch_weights();
      const Pack<float> x =
          k < kHeldPacks ? shared.read(kSharedSums + static_cast<int>(k)) : scaled(later);
      add_to_sums(k, x);
      if (!job.is_survey) later.step(x, step);
    }
  }
};

template <class Run>
struct SweepTasks {
  static std::int64_t count(const SlimJob& job) {
    return job.stage != SlimStage::Averages && Run::serves(job) ? slim_bands(job.shard) : 0;
  }

  static SLIMSTEP_INLINE void run(const SlimJob& job, std::int64_t band) {
    __shared__ SharedPacks shared;
    __shared__ Common common;
    if (job.is_needless()) return;
    if (thread_index() == 0) {
      const Range rows(band, slim_band_rows(job.shard), job.shard.rows);
      common = {RowScaling(job), ColumnScaling(job.history->level), rows.begin,
                static_cast<int>(rows.size()), job.partials + band * job.shard.cols};
    }
    __syncthreads();
    const Sweep<Run> sweep{job, shared, Team(job.shard.cols), common};
    sweep.clear_sums();
    for (int turn = 0; sweep.team.row(turn, 0) < common.row_count; ++turn) {
      const int own = sweep.team.row(turn, warp_index());
      sweep.take_row(common.first_row + lesser(own, common.row_count - 1), own < common.row_count,
                     turn % 2);
    }
    sweep.write_sums();
  }
};

struct ColumnTasks {
  static std::int64_t count(const SlimJob& job) {
    return job.has(SlimStage::Sweep) ? ceil_div(job.shard.cols, kThreads) : 0;
  }

  static SLIMSTEP_INLINE void run(const SlimJob& job, std::int64_t task) {
    const std::int64_t col = task * kThreads + thread_index();
    if (col >= job.shard.cols || job.is_needless()) return;
    const std::int64_t bands = slim_bands(job.shard);
    float sum = 0;
    for (std::int64_t band = 0; band < bands; ++band)
      sum += job.partials[band * job.shard.cols + col];
    const std::int64_t global = job.shard.col_offset + col;
    job.col_sums[global] =
        sum * ColumnScaling(job.history->level).squared_divisor(job.col_averages[global]);
  }
};

struct AverageTasks {
  static std::int64_t count(const SlimJob& job) { return job.has(SlimStage::Averages) ? 1 : 0; }

  static SLIMSTEP_INLINE void run(const SlimJob& job, std::int64_t /*task*/) {
    if (job.is_needless()) return;
    const ColumnScaling columns(job.history->level);
    SlimSums own;
    for (std::int64_t col = thread_index(); col < job.shard.global_cols; col += kThreads) {
      const double sum = job.col_sums[col];
      own.gradient += sum;
      own.scaled += sum * (1 / columns.squared_divisor(job.col_averages[col]));
    }
    const Averaging averaging(job, {sum_block(own.gradient), sum_block(own.scaled)});
    if (!averaging.is_usable) return;
    for (std::int64_t row = thread_index(); row < job.shard.rows; row += kThreads) {
      job.row_averages[row] = averaging.of_row(job.row_averages[row], job.row_sums[row]);
    }
    for (std::int64_t col = thread_index(); col < job.shard.global_cols; col += kThreads) {
      job.col_averages[col] = averaging.of_col(job.col_averages[col], job.col_sums[col]);
    }
    __syncthreads();  // All have read the history.
    if (thread_index() == 0) *job.history = averaging.next;
  }
};

}  // namespace

void slim(std::span<const SlimJob> jobs, const Queue& queue) {
  for_each_task<SweepTasks<Bf16Run>>(jobs, queue);
  for_each_task<SweepTasks<AnyRun<FloatWeights>>>(jobs, queue);
  for_each_task<SweepTasks<AnyRun<ByteWeights>>>(jobs, queue);
  for_each_task<ColumnTasks>(jobs, queue);
  for_each_task<AverageTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Slim in one pass: a team of warps keeps a row in registers or shared memory between measuring and
// stepping it. What lies beyond 4,096 columns is read again at once, from the cache.
// Bytes per element: 12 in fp32, 6 in bf16, and 6 or 4 with int8 weights.
#include "kernels/cuda/common/cases.cuh"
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

/// A warp's run of a row.
template <class Case>
class RowRun {
 public:
  using Index = std::conditional_t<Case::kIsKnown, int, std::int64_t>;
  static constexpr bool kFitsRegisters = Case::kIsKnown;

  SLIMSTEP_INLINE RowRun(const SlimJob& job, std::int64_t row, Index col)
      : job_(job), row_(row), col_(col) {}

  /// From an array with an element for each column.
  [[nodiscard]] SLIMSTEP_INLINE Pack<float> read(const float* all) const {
    return load(all, in_row());
  }
  SLIMSTEP_INLINE void write(float* all, const Pack<float>& x) const { store(all, in_row(), x); }

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> gradient() const {
    const Input& input = Case::known(job_.gradient);
    return widen(fetch(input, in_matrix()), input.dtype);
  }

  /// `stored` is the job's weights as the case knows them.
  [[nodiscard]] SLIMSTEP_INLINE typename Case::Format weights(const Weights& stored) const {
    const std::int64_t run = row_ * ceil_div(job_.shard.cols, kRunLength) + col_ / kRunLength;
    return {stored, in_matrix(), run, exists()};
  }

  SLIMSTEP_INLINE void step(const typename Case::Format& weights, const Pack<float>& x,
                            StepScalars step) const {
    if (!exists()) return;
    const Pack<float> w = weights.values();
    weights.write(pack_of([&](int i) { return stepped(w[i], x[i], step); }),
                  Positions(job_.shard, row_, in_row()).all());
  }

 private:
  [[nodiscard]] SLIMSTEP_INLINE Index left() const {
    return static_cast<Index>(job_.shard.cols) - col_;
  }
  [[nodiscard]] SLIMSTEP_INLINE bool exists() const { return left() > 0; }
  [[nodiscard]] SLIMSTEP_INLINE Slice in_row() const {
    return Case::slice(col_, static_cast<int>(lesser<Index>(left(), kRunLength)), job_.shard.cols);
  }
  [[nodiscard]] SLIMSTEP_INLINE Slice in_matrix() const {
    return in_row().from(-row_ * job_.shard.cols);
  }

  const SlimJob& job_;
  std::int64_t row_;
  Index col_;
};

/// Each thread's own packs in shared memory: the held packs' column sums, and then their X or, if
/// that is in registers, their column factors. Halves lie apart, so that no banks conflict.
struct SharedPacks {
  uint4 halves[2 * kHeldPacks][2][kThreads];

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> read(int k, int thread = thread_index()) const {
    return from_sector({halves[k][0][thread], halves[k][1][thread]});
  }
  SLIMSTEP_INLINE void write(int k, const Pack<float>& x) {
    const Sector sector = as_sector(x);
    halves[k][0][thread_index()] = sector.low;
    halves[k][1][thread_index()] = sector.high;
  }
};

/// With `fmaf`, or the compiler keeps the squares that measured the row, in as many registers
/// again.
SLIMSTEP_INLINE Pack<float> with_squares(const Pack<float>& sums, const Pack<float>& x) {
  return pack_of([&](int i) { return fmaf(x[i], x[i], sums[i]); });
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
template <class Case>
struct Sweep {
  using Run = RowRun<Case>;
  using Index = typename Run::Index;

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
    for (int k = 0; k < kHeldPacks; ++k) shared.write(k, {});
    for (Index k = kHeldPacks; has(k); ++k) run(0, k).write(common.partial, {});
  }

  SLIMSTEP_INLINE void add_to_sums(Index k, const Pack<float>& x) const {
    const auto slot = static_cast<int>(k);
    if (k < kHeldPacks) return shared.write(slot, with_squares(shared.read(slot), x));
    run(0, k).write(common.partial, with_squares(run(0, k).read(common.partial), x));
  }

  /// The first team adds up all teams' sums.
  SLIMSTEP_INLINE void write_sums() const {
    __syncthreads();
    for (int k = 0; team.first_warp() == 0 && k < kHeldPacks && has(k); ++k) {
      Pack<float> total{};
      for (int thread = thread_index(); thread < kThreads; thread += team.warps() * kWarpSize) {
        const Pack<float> sums = shared.read(k, thread);
        total = pack_of([&](int i) { return total[i] + sums[i]; });
      }
      run(0, k).write(common.partial, total);
    }
  }

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> factors(const Run& run) const {
    const Pack<float> averages = run.read(job.col_averages + job.shard.col_offset);
    return pack_of([&](int i) { return common.columns.factor(averages[i]); });
  }

  SLIMSTEP_INLINE void keep_factors() const {
    for (int k = 0; Run::kFitsRegisters && k < kHeldPacks; ++k) {
      shared.write(kHeldPacks + k, factors(run(0, k)));
    }
  }

  /// X
  [[nodiscard]] static SLIMSTEP_INLINE Pack<float> scaled(const Run& run,
                                                          const Pack<float>& factors) {
    const Pack<float> g = run.gradient();
    return pack_of([&](int i) { return g[i] * factors[i]; });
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
    auto measured = [&](const Pack<float>& x) {
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) sum += x[i] * x[i];
      return x;
    };
    const Run runs[kHeldPacks] = {run(row, 0), run(row, 1)};
    Pack<float> held[kHeldPacks];
    SLIMSTEP_UNROLL
    for (int k = 0; k < kInRegisters; ++k)
      held[k] = measured(scaled(runs[k], shared.read(kHeldPacks + k)));
    SLIMSTEP_ROLLED
    for (Index k = kInRegisters; has(k); ++k) {
      const Pack<float> x = measured(scaled(run(row, k), factors(run(row, k))));
      if (!Run::kFitsRegisters && k < kHeldPacks) shared.write(kHeldPacks + static_cast<int>(k), x);
    }
    const Weights& stored = Case::known(job.weights);
    auto early = [&](int k) {
      if constexpr (Run::kFitsRegisters)
        return runs[k].weights(stored);
      else
        return k;
    };
    const decltype(early(0)) weights[] = {early(0), early(1)};
    sum = team.sum(sum, turn);
    if (!is_own || !note_sum(row, sum)) return;

    const StepScalars step{common.rows.step_size(job, job.row_averages[row], sum), job.step.shrink};
    if constexpr (Run::kFitsRegisters) {
      SLIMSTEP_UNROLL
      for (int k = 0; k < kHeldPacks; ++k) {
        add_to_sums(k, held[k]);
        if (!job.is_survey) runs[k].step(weights[k], held[k], step);
      }
    }
    SLIMSTEP_ROLLED
    for (Index k = kInRegisters; has(k); ++k) {
      const Run later = run(row, k);
      const Pack<float> x = !Run::kFitsRegisters && k < kHeldPacks
                                ? shared.read(kHeldPacks + static_cast<int>(k))
                                : scaled(later, factors(later));
      add_to_sums(k, x);
      if (!job.is_survey) later.step(later.weights(stored), x, step);
    }
  }
};

template <class Case>
struct SweepTasks {
  static bool serves(const SlimJob& job) {
    return (!Case::kIsKnown || job.shard.cols < (1 << 30)) &&
           fit<Case>(job.weights, job.gradient, job.shard.cols, job.partials,
                     job.col_averages + job.shard.col_offset);
  }

  static std::int64_t count(const SlimJob& job) {
    return job.stage != SlimStage::Averages ? slim_bands(job.shard) : 0;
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
    const Sweep<Case> sweep{job, shared, Team(job.shard.cols), common};
    sweep.clear_sums();
    sweep.keep_factors();
    for (int turn = 0; sweep.team.row(turn, 0) < common.row_count; ++turn) {
      const int own = sweep.team.row(turn, warp_index());
      const Sweep<Case> again{afresh(job), shared, sweep.team, common};
      again.take_row(common.first_row + lesser(own, common.row_count - 1), own < common.row_count,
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
  for_each_case<SweepTasks, Bf16Case, Int8Case, AnyFloatCase, AnyInt8Case>(jobs, queue);
  for_each_task<ColumnTasks>(jobs, queue);
  for_each_task<AverageTasks>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

constexpr double kBeta = 0.75, kWeight = 0.5, kLevel = 0.5, kClip = 0.5;

/// A step in mid-run, and what it must give.
struct SlimCase {
  Array weights, gradient, rows, cols;
  SlimJob job;
  Values next_weights, next_rows, col_sums;

  /// `bad_row` gets a NaN.
  SlimCase(Memory& memory, const Shard& shard, Dtype dtype, std::int64_t bad_row)
      : weights(memory.random(shard.size(), dtype)),
        gradient(memory.random(shard.size(), dtype)),
        rows(memory.random(shard.rows, Dtype::F32, 0)),
        cols(memory.random(shard.global_cols, Dtype::F32, /*least=*/0.25)),
        job{.weights = weights.weights(),
            .gradient = gradient.input(),
            .clip = {memory.filled(1, kClip).floats()},
            .shard = shard,
            .row_averages = rows.floats(),
            .col_averages = cols.floats(),
            .history = static_cast<SlimHistory*>(memory.array({kWeight, kLevel, 0}).data),
            .beta2 = kBeta,
            .one_minus_beta2 = 1 - kBeta,
            .per_squared_cap = 1,
            .step = {0.25F, 0.125F},
            .row_sums = memory.poisoned(shard.rows).floats(),
            .col_sums = memory.filled(shard.global_cols, 0).floats(),
            .partials = memory.poisoned(slim_bands(shard) * shard.cols).floats(),
            .skipped = memory.filled(1, 0).floats()},
        next_weights(weights.values()),
        next_rows(rows.values()),
        col_sums(shard.global_cols) {
    const Values g = gradient.values();
    for (std::int64_t row = 0; row < shard.rows; ++row) {
      if (row != bad_row) expect_row(row, g.data() + row * shard.cols);
    }
    if (bad_row >= 0) gradient.set((bad_row + 1) * shard.cols - 1, NAN);
  }

  void expect_row(std::int64_t row, const double* g) {
    const Shard& shard = job.shard;
    Values x(shard.cols);
    for (std::int64_t col = 0; col < shard.cols; ++col) {
      x[col] = kClip * g[col] / std::sqrt(cols.floats()[shard.col_offset + col] / kLevel + 1e-4);
      col_sums[shard.col_offset + col] += kClip * kClip * g[col] * g[col];
    }
    const double mean = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) /
                        static_cast<double>(shard.global_cols);
    next_rows[row] = kBeta * next_rows[row] + (1 - kBeta) * mean;
    const double second = std::max(next_rows[row] / (kBeta * kWeight + 1 - kBeta), mean);
    for (std::int64_t col = 0; col < shard.cols; ++col) {
      double& w = next_weights[row * shard.cols + col];
      w -= job.step.shrink * w + job.step.size * x[col] / (std::sqrt(second) + 1e-12);
    }
  }

  [[nodiscard]] Values next_cols() const {
    Values next = cols.values();
    for (std::size_t col = 0; col < next.size(); ++col) {
      const double mean = col_sums[col] / static_cast<double>(job.shard.global_rows);
      next[col] += (mean - next[col]) * (1 - kBeta) / (kBeta * kWeight + 1 - kBeta);
    }
    return next;
  }
};

TEST_P(KernelTest, slim_steps_the_weights_and_the_averages_and_skips_a_bad_row) {
  // Each size of team, several bands, rows that do not fit a block, and a part of a matrix.
  std::vector<Shard> shards{Shard::whole(70, 1000), Shard::whole(35, 2048), Shard::whole(3, 4096),
                            Shard::whole(2, 11008), Shard::whole(2, 8301),  {9, 16, 20, 40, 3, 8}};
  for (const Shard& shard : test_shards()) shards.push_back(Shard::whole(shard.rows, shard.cols));
  for (const Shard& shard : shards) {
    for (const Dtype dtype : kDtypes) {
      const std::int64_t bad_row = dtype == Dtype::F16 ? -1 : shard.rows / 2 - 1;
      const SlimCase it(*this, shard, dtype, bad_row);
      const Values next_cols = it.next_cols();
      run(&Backend::slim, {it.job});
      SCOPED_TRACE(describe(shard));
      ASSERT_TRUE(close(it.weights.values(), it.next_weights, last_place(dtype), 1e-5));
      ASSERT_TRUE(close(it.rows.values(), it.next_rows));
      ASSERT_TRUE(close(it.cols.values(), next_cols));
      ASSERT_EQ(it.job.history->weight, kBeta * kWeight + 1 - kBeta);
      ASSERT_EQ(*it.job.skipped, bad_row >= 0 ? 1 : 0);
    }
  }
}

TEST_P(KernelTest, slims_stages_add_up_to_its_step) {
  SlimCase it(*this, Shard::whole(70, 1000), Dtype::F32, /*bad_row=*/-1);
  const Values start = it.weights.values();
  it.job.stage = SlimStage::RowSums;
  run(&Backend::slim, {it.job});
  ASSERT_EQ(it.weights.values(), start);
  it.job.has_row_sums = true;
  for (const SlimStage stage : {SlimStage::Sweep, SlimStage::Averages}) {
    it.job.stage = stage;
    run(&Backend::slim, {it.job});
  }
  EXPECT_TRUE(close(it.weights.values(), it.next_weights));
  EXPECT_TRUE(close(it.rows.values(), it.next_rows));
}

TEST_P(KernelTest, slims_survey_sets_the_columns_once_and_leaves_the_weights) {
  SlimCase it(*this, Shard::whole(70, 1000), Dtype::BF16, /*bad_row=*/5);
  const Values start = it.weights.values();
  Values expected = it.col_sums;
  for (double& sum : expected) sum /= 70;
  *it.job.history = {};
  it.job.is_survey = true;
  for (int time = 0; time < 2; ++time) {
    run(&Backend::slim, {it.job});
    EXPECT_TRUE(close(it.cols.values(), expected));
    it.job.gradient = random(it.gradient.size, Dtype::BF16).input();
  }
  EXPECT_EQ(it.weights.values(), start);
  EXPECT_EQ(it.job.history->weight, 0);
}

}  // namespace
}  // namespace slimstep::testing

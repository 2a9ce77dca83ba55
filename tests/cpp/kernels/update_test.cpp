#include <cmath>
#include <numeric>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

/// W −= direction, as one row.
void subtract(Memory& memory, const Weights& weights, const Array& direction) {
  memory.run(&Backend::update, {{.weights = weights,
                                 .direction = direction.input(),
                                 .shard = Shard::whole(1, direction.size),
                                 .step = {1, 0},
                                 .skipped = memory.filled(1, 0).floats()}});
}

TEST_P(KernelTest, update_scales_each_channel_in_every_combination_of_types) {
  for (const Shard& shard : test_shards()) {
    for (const Side side : kSides) {
      for (int types = 0; types < 9; ++types) {
        const Array w = random(shard.size(), kDtypes[types % 3]);
        const Array g = random(shard.size(), kDtypes[types / 3]);
        const Array scales = random(shard.channels(side));
        Values expected = w.values();
        const Values direction = g.values();
        for (std::int64_t i = 0; i < w.size; ++i) {
          const double s = scales.floats()[side == Side::Right ? i / shard.cols : i % shard.cols];
          expected[i] = expected[i] * 0.875 - 0.25 * s * direction[i];
        }
        run(&Backend::update, {{w.weights(), g.input(), shard, side, scales.floats(),
                                StepScalars{0.25F, 0.125F}, filled(1, 0).floats()}});
        ASSERT_TRUE(close(w.values(), expected, last_place(w.dtype))) << describe(shard);
      }
    }
  }
}

TEST_P(KernelTest, a_shard_of_odd_width_rounds_as_its_part_of_an_aligned_matrix) {
  auto updated = [&](const Shard& shard) {
    const Array w = filled(shard.size(), 1, Dtype::BF16);
    run(&Backend::update, {{w.weights(), filled(shard.size(), 0x1p-9).input(), shard, Side::Right,
                            nullptr, StepScalars{1, 0}, filled(1, 0).floats()}});
    return w.values();
  };
  const Values whole = updated(Shard::whole(4, 640));
  const Values part = updated({3, 301, 4, 640, 1, 77});
  for (std::size_t i = 0; i < part.size(); ++i) {
    ASSERT_EQ(part[i], whole[(1 + i / 301) * 640 + 77 + i % 301]) << i;
  }
  EXPECT_NE(part, Values(part.size(), part[0]));
}

TEST_P(KernelTest, update_of_a_skipped_matrix_changes_nothing) {
  const Array w = random(64);
  const Values before = w.values();
  run(&Backend::update, {{w.weights(), poisoned(64).input(), Shard::whole(8, 8), Side::Right,
                          nullptr, StepScalars{1, 0.5F}, filled(1, 1).floats()}});
  EXPECT_EQ(w.values(), before);
}

TEST_P(KernelTest, an_update_far_below_the_last_place_counts_on_average) {
  constexpr int kSize = 1 << 16;
  for (const auto& [dtype, start, gap] :
       {std::tuple(Dtype::BF16, -1.5, 0x1p-7), std::tuple(Dtype::F16, 1.5, 0x1p-10),
        std::tuple(Dtype::F16, 0x1p-20, 0x1p-24)}) {
    const Array w = filled(kSize, start, dtype);
    subtract(*this, w.weights(0x9E3779B9), filled(kSize, gap / 20));
    const Values after = w.values();
    const double moved = start - std::reduce(after.begin(), after.end()) / kSize;
    EXPECT_NEAR(moved / (gap / 20), 1, 0.06) << start;
  }
}

TEST_P(KernelTest, a_zero_update_keeps_every_16_bit_value) {
  constexpr int kSize = 1 << 16;
  for (const Dtype dtype : {Dtype::BF16, Dtype::F16}) {
    for (const bool stochastic : {true, false}) {
      const Array w = poisoned(kSize, dtype);
      std::iota(static_cast<std::uint16_t*>(w.data), static_cast<std::uint16_t*>(w.data) + kSize,
                0);
      const Values before = w.values();
      subtract(*this, {w.data, dtype, stochastic, 5}, filled(kSize, 0));
      const Values after = w.values();
      for (int i = 0; i < kSize; ++i) {
        ASSERT_TRUE(std::isfinite(before[i]) ? after[i] == before[i] : !std::isfinite(after[i]))
            << i;
      }
    }
  }
}

TEST_P(KernelTest, without_stochastic_rounding_ties_go_to_even) {
  for (const auto& [dtype, gap] :
       {std::pair(Dtype::BF16, 0x1p-7), std::pair(Dtype::F16, 0x1p-10)}) {
    const Array w = filled(4, 1, dtype);
    subtract(*this, {w.data, dtype, false},
             array({-0.4 * gap, -0.5 * gap, -0.6 * gap, -1.5 * gap}));
    EXPECT_EQ(w.values(), (Values{1, 1, 1 + gap, 1 + 2 * gap}));
  }
}

TEST_P(KernelTest, scales_follow_the_norms_and_the_limiter) {
  const std::int64_t channels = 256 + random_shards().back().cols;
  for (const bool per_channel : {true, false}) {
    for (const double last : {-1.0, 2.0, 1e6}) {
      const Array r = random(channels, Dtype::F32, 0.1);
      const Array n = random(channels, Dtype::F32, 0);
      const Array g = random(channels, Dtype::F32, 0);
      auto sum = [](const Values& x) { return std::reduce(x.begin(), x.end()); };
      Values expected(channels, 3 * std::sqrt(sum(n.values()) / sum(r.values())));
      double squared_norm = 0;
      for (int c = 0; c < channels; ++c) {
        if (per_channel) expected[c] = 3 * std::sqrt(n.floats()[c] / r.floats()[c]);
        squared_norm += expected[c] * expected[c] * g.floats()[c];
      }
      const double limit = last < 0 ? 1 : std::max(std::sqrt(squared_norm) / last, 1.01) / 1.01;
      for (double& scale : expected) scale *= 5 / limit;

      const Array scales = poisoned(channels);
      const Array update_norm = filled(1, last);
      run(&Backend::scales, {{.channels = channels,
                              .input_norms = r.floats(),
                              .direction_norms = n.floats(),
                              .gradient_norms = g.floats(),
                              .totals = static_cast<NormTotals*>(allocate(sizeof(NormTotals))),
                              .scales = scales.floats(),
                              .update_norm = update_norm.floats(),
                              .per_channel = per_channel,
                              .before_limiter = 3,
                              .after_limiter = 5,
                              .skipped = filled(1, 0).floats()}});
      EXPECT_TRUE(close(scales.values(), expected));
      EXPECT_TRUE(close(update_norm.values(), {std::sqrt(squared_norm) / limit}));
    }
  }
}

}  // namespace
}  // namespace slimstep::testing

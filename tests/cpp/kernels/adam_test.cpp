#include <cmath>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

constexpr AdamScalars kAdam{0.9F, 0.1F, 0.99F, 0.01F, 1e-3F};
constexpr StepScalars kStep{0.25F, 0.125F};

/// Random moments, and what Adam should make of them.
struct PlainAdam {
  Array first, second;
  Values expected_first, expected_second, direction;

  PlainAdam(Memory& memory, const Values& x, Dtype dtype)
      : first(memory.random(std::ssize(x), dtype)),
        second(memory.random(std::ssize(x), dtype, 0.25)),
        expected_first(first.values()),
        expected_second(second.values()),
        direction(x.size()) {
    for (std::size_t i = 0; i < x.size(); ++i) {
      if (!std::isfinite(static_cast<float>(x[i] * x[i]))) continue;
      expected_first[i] = 0.9 * expected_first[i] + 0.1 * x[i];
      expected_second[i] = 0.99 * expected_second[i] + 0.01 * x[i] * x[i];
      direction[i] = expected_first[i] / (std::sqrt(expected_second[i]) + 1e-3);
    }
  }

  [[nodiscard]] Moments moments() const {
    return {.first = first.data,
            .second = second.data,
            .format = first.dtype == Dtype::F32 ? StateFormat::F32 : StateFormat::BF16};
  }

  void expect_updated() const {
    EXPECT_TRUE(close(first.values(), expected_first, last_place(first.dtype)));
    EXPECT_TRUE(close(second.values(), expected_second, last_place(first.dtype)));
  }
};

Values squared_row_norms(const Values& matrix, std::int64_t cols) {
  Values norms(matrix.size() / cols);
  for (std::size_t i = 0; i < matrix.size(); ++i) norms[i / cols] += matrix[i] * matrix[i];
  return norms;
}

TEST_P(KernelTest, adamw_matches_the_formulas_in_every_combination_of_types) {
  for (const Shard& shard : test_shards()) {
    for (int types = 0; types < 18; ++types) {
      SCOPED_TRACE(describe(shard) + ", types " + std::to_string(types));
      const Array w = random(shard.size(), kDtypes[types % 3]);
      const Array g = random(shard.size(), kDtypes[types / 3 % 3]);
      const Array skipped = filled(1, 0);
      const PlainAdam adam(*this, g.values(), kDtypes[types / 9]);
      Values expected = w.values();
      for (std::int64_t i = 0; i < w.size; ++i) {
        expected[i] = expected[i] * 0.875 - 0.25 * adam.direction[i];
      }
      run(&Backend::adamw,
          {{w.weights(), g.input(), {}, shard, adam.moments(), kAdam, kStep, skipped.floats()}});
      ASSERT_TRUE(close(w.values(), expected, last_place(w.dtype)));
      adam.expect_updated();
      EXPECT_EQ(skipped.values()[0], 0);
    }
  }
}

TEST_P(KernelTest, adamw_leaves_alone_the_elements_whose_gradient_is_not_finite) {
  const Array w = random(300);
  const Array g = random(300);
  g.set(0, NAN);
  g.set(130, INFINITY);
  g.set(299, -1e20);
  const Values before = w.values();
  const Array skipped = filled(1, 0);
  const PlainAdam adam(*this, g.values(), Dtype::F32);
  run(&Backend::adamw, {{w.weights(),
                         g.input(),
                         {},
                         Shard::whole(1, 300),
                         adam.moments(),
                         kAdam,
                         kStep,
                         skipped.floats()}});
  adam.expect_updated();
  const Values after = w.values();
  for (int i = 0; i < 300; ++i) EXPECT_EQ(after[i] == before[i], i == 0 || i == 130 || i == 299);
  EXPECT_EQ(skipped.values()[0], 1);
}

TEST_P(KernelTest, moments_give_the_direction_or_both_channel_norms) {
  std::vector<std::int64_t> ranks{1, 3, 16, 100, 512};
  for (const Shard& shard : random_shards()) ranks.push_back(shard.cols);
  for (const std::int64_t rank : ranks) {
    for (const Dtype state : {Dtype::F32, Dtype::BF16}) {
      SCOPED_TRACE(rank);
      const Shard shard = Shard::whole(30000 / rank + 1, rank);
      const Array values = random(shard.size());
      const Values input = values.values();
      const PlainAdam adam(*this, input, state);
      const Array input_norms = poisoned(shard.rows);
      const Array direction_norms = poisoned(shard.rows);
      run(&Backend::moments, {{values.floats(),
                               {},
                               shard,
                               adam.moments(),
                               kAdam,
                               input_norms.floats(),
                               direction_norms.floats(),
                               filled(1, 0).floats()}});

      EXPECT_TRUE(close(input_norms.values(), squared_row_norms(input, rank)));
      EXPECT_TRUE(close(direction_norms.values(), squared_row_norms(adam.direction, rank)));
      adam.expect_updated();

      const Array in_place = array(input);
      const PlainAdam other(*this, input, state);
      run(&Backend::moments, {{in_place.floats(),
                               {},
                               shard,
                               other.moments(),
                               kAdam,
                               nullptr,
                               nullptr,
                               filled(1, 0).floats()}});
      EXPECT_TRUE(close(in_place.values(), other.direction));
    }
  }
}

TEST_P(KernelTest, moments_of_a_skipped_matrix_do_not_change) {
  const Array values = random(64);
  const PlainAdam adam(*this, values.values(), Dtype::F32);
  const Values before = adam.first.values();
  run(&Backend::moments, {{values.floats(),
                           {},
                           Shard::whole(16, 4),
                           adam.moments(),
                           kAdam,
                           nullptr,
                           nullptr,
                           filled(1, 1).floats()}});
  EXPECT_EQ(adam.first.values(), before);
}

TEST_P(KernelTest, recoding_to_16_bits_rounds_to_nearest) {
  const Array first = filled(9001, 1 + 0x1.8p-8);
  const Array second = filled(9001, 1 + 0x1p-9);
  const Array new_first = poisoned(9001, Dtype::BF16);
  const Array new_second = poisoned(9001, Dtype::BF16);
  run(&Backend::recode, {{.from = {.first = first.data, .second = second.data},
                          .to = {.first = new_first.data,
                                 .second = new_second.data,
                                 .format = StateFormat::BF16,
                                 .stochastic = false},
                          .count = 9001}});
  EXPECT_EQ(new_first.values(), Values(9001, 1 + 0x1p-7));
  EXPECT_EQ(new_second.values(), Values(9001, 1));
}

TEST_P(KernelTest, a_shard_far_past_two_to_the_31_rounds_as_its_part_of_a_larger_one) {
  constexpr std::int64_t kFar = std::int64_t{3} << 30;
  auto stepped = [&](const Shard& shard) {
    const Array w = filled(shard.size(), 1, Dtype::BF16);
    const Array first = filled(shard.size(), 1, Dtype::BF16);
    const Moments moments{.first = first.data,
                          .second = filled(shard.size(), 1, Dtype::BF16).data,
                          .format = StateFormat::BF16};
    run(&Backend::adamw, {{w.weights(),
                           filled(shard.size(), 0.3).input(),
                           {},
                           shard,
                           moments,
                           kAdam,
                           kStep,
                           filled(1, 0).floats()}});
    return std::pair(w.values(), first.values());
  };
  const auto larger = stepped({20, 50, 2 * kFar, 50, kFar, 0});
  for (const std::int64_t cols : {3, 21}) {
    const auto part = stepped({9, cols, 2 * kFar, 50, kFar + 4, 11});
    for (std::int64_t i = 0; i < 9 * cols; ++i) {
      const std::int64_t in_larger = (4 + i / cols) * 50 + 11 + i % cols;
      ASSERT_EQ(part.first[i], larger.first[in_larger]);
      ASSERT_EQ(part.second[i], larger.second[in_larger]);
    }
  }
  EXPECT_NE(stepped({20, 50, 2 * kFar, 50, 0, 0}), larger);
}

}  // namespace
}  // namespace slimstep::testing

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/partition.h"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

std::vector<Shard> int8_shards() {
  std::vector<Shard> shards = random_shards();
  shards.insert(shards.end(), {Shard::whole(3, 512), Shard::whole(70, 259), Shard::whole(9, 5),
                               Shard::whole(2, 1300)});
  return shards;
}

/// Int8 weights, which start as `start` rounded to the nearest level.
class Quantized {
 public:
  Quantized(Memory& memory, const Shard& shard, const Array& start)
      : memory_(memory), shard_(shard), runs_(shard.rows, shard.cols) {
    weights = {.data = memory.allocate(shard.size(), 1),
               .stochastic = false,
               .ranges = static_cast<AffineRange*>(memory.filled(2 * runs_.count(), 0).data)};
    subtract(start, -1);
    weights.stochastic = true;
  }

  void subtract(const Array& direction, float size) {
    memory_.run(&Backend::update, {{.weights = weights,
                                    .direction = direction.input(),
                                    .shard = shard_,
                                    .step = {size, 0},
                                    .skipped = memory_.filled(1, 0).floats()}});
  }

  [[nodiscard]] Values values() const {
    Values all(shard_.size());
    for (std::int64_t i = 0; i < shard_.size(); ++i) {
      all[i] = static_cast<std::uint8_t*>(weights.data)[i] * double{range_of(i).scale} +
               range_of(i).offset;
    }
    return all;
  }

  /// The largest distance from `expected`, in levels of each element's own run.
  [[nodiscard]] double levels_from(const Values& expected) const {
    const Values actual = values();
    double most = 0;
    for (std::int64_t i = 0; i < shard_.size(); ++i) {
      const double distance = std::abs(actual[i] - expected[i]) / (range_of(i).scale + 1e-6);
      if (!(distance <= most)) most = distance;
    }
    return most;
  }

  Weights weights;

 private:
  [[nodiscard]] AffineRange range_of(std::int64_t i) const {
    return weights.ranges[i / shard_.cols * runs_.per_row + i % shard_.cols / kRunLength];
  }

  Memory& memory_;
  Shard shard_;
  Runs runs_;
};

TEST_P(KernelTest, int8_weights_round_to_a_neighbouring_level_of_their_new_range) {
  for (const Shard& shard : int8_shards()) {
    for (const Dtype dtype : kDtypes) {
      const Array start = random(shard.size(), dtype, 0.5);
      Quantized w(*this, shard, start);
      ASSERT_LE(w.levels_from(start.values()), 0.501) << describe(shard);
      ASSERT_LE(w.weights.ranges[0].scale, 0.5 / 254);
      const Array direction = random(shard.size(), dtype);
      Values expected = w.values();
      std::ranges::transform(expected, direction.values(), expected.begin(), std::minus());
      w.subtract(direction, 1);
      ASSERT_LE(w.levels_from(expected), 1.001) << describe(shard);
    }
  }
}

TEST_P(KernelTest, int8_weights_keep_a_small_update_on_average_and_a_zero_one_exactly) {
  const Shard shard = Shard::whole(128, 500);
  Quantized w(*this, shard, random(shard.size()));
  const Values before = w.values();
  const Array direction = random(shard.size());
  w.subtract(direction, 0);
  ASSERT_EQ(w.values(), before);
  const float size = w.weights.ranges[0].scale / 10;
  w.subtract(direction, size);
  const Values after = w.values();
  const Values d = direction.values();
  double moved = 0;
  for (std::size_t i = 0; i < d.size(); ++i) moved += (before[i] - after[i]) * d[i];
  EXPECT_NEAR(moved / std::inner_product(d.begin(), d.end(), d.begin(), 0.0) / size, 1, 0.06);
}

TEST_P(KernelTest, dequantize_gives_the_values_and_the_rows_norms) {
  for (const Shard& shard : int8_shards()) {
    const Quantized w(*this, shard, random(shard.size()));
    const Values expected = w.values();
    Values norms(shard.rows);
    for (std::int64_t i = 0; i < shard.size(); ++i)
      norms[i / shard.cols] += std::pow(expected[i], 2);
    for (const Dtype dtype : kDtypes) {
      const Array out = poisoned(shard.size(), dtype);
      const Array sums = poisoned(shard.rows);
      run(&Backend::dequantize,
          {{w.weights, shard.rows, shard.cols, out.data, dtype},
           {w.weights, shard.rows, shard.cols, nullptr, dtype, sums.floats()}});
      ASSERT_TRUE(close(out.values(), expected, last_place(dtype))) << describe(shard);
      ASSERT_TRUE(close(sums.values(), norms)) << describe(shard);
    }
  }
}

TEST_P(KernelTest, adamw_steps_int8_weights_with_8_bit_state_in_the_weights_runs) {
  for (const Shard& shard : int8_shards()) {
    const Quantized w(*this, shard, random(shard.size()));
    const Array gradient = random(shard.size(), Dtype::F32, 0.5);
    const std::int64_t runs = Runs(shard.rows, shard.cols).count();
    auto zeros = [&] { return std::memset(allocate(shard.size(), 1), 0, shard.size()); };
    const Moments moments{zeros(), zeros(), static_cast<MomentScales*>(filled(3 * runs, 0).data),
                          StateFormat::Int8};
    // M is G/2 and then 3G/4, and the root of V is G.
    for (const double direction : {0.5, 0.75}) {
      Values expected = w.values();
      for (double& x : expected) x -= 0.125 * direction;
      run(&Backend::adamw, {{w.weights,
                             gradient.input(),
                             {},
                             shard,
                             moments,
                             {0.5F, 0.5F, 0, 1, 0},
                             {0.125F, 0},
                             filled(1, 0).floats()}});
      ASSERT_LE(w.levels_from(expected), direction == 0.5 ? 1.001 : 2) << describe(shard);
    }
  }
}

}  // namespace
}  // namespace slimstep::testing

#include <cmath>
#include <numeric>

#include "kernels/partition.h"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

/// With int8 weights the kernels work row by row, also when the update goes elsewhere.
enum class Destination : std::uint8_t { Weights, Input, InputBesideInt8 };
constexpr Destination kDestinations[] = {Destination::Weights, Destination::Input,
                                         Destination::InputBesideInt8};

void check_adafactor(Memory& memory, std::int64_t batches, std::int64_t rows, std::int64_t cols,
                     Destination destination) {
  const bool to_weights = destination == Destination::Weights;
  const Shard shard = Shard::whole(batches * rows, cols);
  const Array input = memory.random(shard.size(), to_weights ? Dtype::F16 : Dtype::F32);
  const Array row_moments = memory.random(batches * rows, Dtype::F32, 0.1);
  const Array col_moments = memory.random(batches * cols, Dtype::F32, 0.1);
  const Array momentum = memory.random(shard.size());
  const Array weights = memory.random(shard.size());
  auto col_of = [&](std::int64_t i) { return i / (rows * cols) * cols + i % cols; };

  const Values x = input.values();
  Values row_sums(row_moments.size);
  Values col_sums(col_moments.size);
  for (std::int64_t i = 0; i < shard.size(); ++i) {
    row_sums[i / cols] += x[i] * x[i];
    col_sums[col_of(i)] += x[i] * x[i];
  }
  auto averaged = [](Values last, const Values& sums, std::int64_t count) {
    for (std::size_t i = 0; i < last.size(); ++i) {
      last[i] = 0.75 * last[i] + 0.25 * (sums[i] / static_cast<double>(count) + 0.125);
    }
    return last;
  };
  const Values r = averaged(row_moments.values(), row_sums, cols);
  const Values c = averaged(col_moments.values(), col_sums, rows);
  Values update(shard.size());
  double squares = 0;
  for (std::int64_t i = 0; i < shard.size(); ++i) {
    const auto batch = r.begin() + i / (rows * cols) * rows;
    const double mean = std::reduce(batch, batch + rows) / static_cast<double>(rows);
    update[i] = x[i] / std::sqrt(r[i / cols] / mean * c[col_of(i)]);
    squares += update[i] * update[i];
  }
  const double lr = 0.5 * 3;  // The weights' norms below make their RMS 3.
  const double clip = std::max(std::sqrt(squares / static_cast<double>(shard.size())) / 0.5, 1.0);
  Values expected = weights.values();
  for (std::int64_t i = 0; i < shard.size(); ++i) {
    update[i] = 0.5 * momentum.floats()[i] + 0.5 * update[i] * lr / clip;
    if (to_weights) expected[i] = expected[i] * (1 - lr * 0.125) - update[i];
  }

  AdafactorJob job{
      .input = input.input(),
      .shard = shard,
      .batch_rows = rows,
      .row_moments = row_moments.floats(),
      .col_moments = col_moments.floats(),
      .row_factors = memory.array(row_sums).floats(),
      .col_factors =
          (batches == 1 ? memory.array(col_sums) : memory.poisoned(batches * cols)).floats(),
      .beta2 = 0.75,
      .one_minus_beta2 = 0.25,
      .eps = 0.125,
      .lr = 0.5,
      .clip_threshold = 0.5,
      .weight_decay = 0.125,
      .weight_norms = memory.filled(300, 18).floats(),
      .weight_rows = 300,
      .weight_count = 600,
      .momentum = {momentum.data},
      .beta1 = 0.5,
      .one_minus_beta1 = 0.5,
      .step = static_cast<StepScalars*>(memory.allocate(sizeof(StepScalars))),
      .out = to_weights ? nullptr : input.floats(),
      .weights = weights.weights(),
      .skipped = memory.filled(1, 0).floats()};
  if (destination == Destination::InputBesideInt8) {
    job.weights.ranges =
        static_cast<AffineRange*>(memory.poisoned(2 * Runs(shard.rows, cols).count()).data);
  }
  job.partials = memory.poisoned(adafactor_parts(job)).floats();
  memory.run(&Backend::adafactor, {job});
  EXPECT_TRUE(close(row_moments.values(), r));
  EXPECT_TRUE(close(col_moments.values(), c));
  EXPECT_TRUE(close(momentum.values(), update, 1e-5, 1e-5));
  EXPECT_TRUE(close(input.values(), to_weights ? x : update, 1e-5, 1e-5));
  EXPECT_TRUE(close(weights.values(), expected, 1e-5, 1e-5));
}

TEST_P(KernelTest, adafactor_matches_the_formulas_on_vectors_matrices_and_batches) {
  for (const auto& [batches, rows, cols] :
       {std::tuple(1, 1, 1), {1, 1, 777}, {1, 300, 67}, {1, 16, 512}, {700, 3, 3}, {3, 20, 33}}) {
    for (const Destination destination : kDestinations) {
      SCOPED_TRACE(std::to_string(batches) + " of " + describe(Shard::whole(rows, cols)));
      check_adafactor(*this, batches, rows, cols, destination);
    }
  }
  for (const Shard& shard : random_shards()) {
    SCOPED_TRACE(describe(shard));
    check_adafactor(*this, 1 + shard.row_offset % 3, shard.rows, shard.cols,
                    kDestinations[shard.rows % 3]);
  }
}

}  // namespace
}  // namespace slimstep::testing

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/partition.h"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

std::vector<std::int64_t> mask_counts() {
  std::vector<std::int64_t> counts{1, 13, 2048, 2049, 7001};
  for (const Shard& shard : random_shards()) counts.push_back(shard.size());
  return counts;
}

struct RandomMask {
  std::vector<bool> keeps;
  BitMask view;
  std::int64_t kept = 0;

  RandomMask(Memory& memory, std::int64_t count, double density) : keeps(count) {
    const std::int64_t chunks = ceil_div(count, kChunkLength);
    auto* bits = static_cast<std::uint8_t*>(memory.allocate(ceil_div(count, 8), 1));
    auto* starts = static_cast<std::int64_t*>(memory.allocate(8 * (chunks + 1)));
    std::fill_n(bits, ceil_div(count, 8), 0);
    for (std::int64_t i = 0; i < count; ++i) {
      if (i % kChunkLength == 0) starts[i / kChunkLength] = kept;
      keeps[i] = std::bernoulli_distribution(density)(memory.generator);
      if (!keeps[i]) continue;
      bits[i / 8] |= 1U << i % 8;
      ++kept;
    }
    starts[chunks] = kept;
    view = {bits, starts, count};
  }
};

Weights to_nearest(const Array& array) { return {array.data, array.dtype, false}; }

void check_round_trip(Memory& memory, std::int64_t count, double density, Dtype dtype) {
  const RandomMask mask(memory, count, density);
  const Array gradient = memory.random(count, dtype);
  const Array packed = memory.poisoned(mask.kept, dtype);
  const Array residual = memory.filled(count - mask.kept, 1);
  const Values g = gradient.values();
  Values kept;
  Values left_out;
  Values unpacked;
  Values released;
  for (std::int64_t i = 0; i < count; ++i) {
    mask.keeps[i] ? kept.push_back(g[i] / 2) : left_out.push_back(g[i] + 1);
    unpacked.push_back(mask.keeps[i] ? g[i] / 2 : 0);
    released.push_back(mask.keeps[i] ? g[i] / 2 : g[i] + 1);
  }
  memory.run<PackJob>(&Backend::pack,
                      {{gradient.input(), mask.view, to_nearest(packed), residual.floats(), 0.5}});
  EXPECT_EQ(packed.values(), kept);
  EXPECT_EQ(residual.values(), left_out);
  memory.run<UnpackJob>(&Backend::unpack, {{to_nearest(gradient), mask.view, packed.input()}});
  EXPECT_EQ(gradient.values(), unpacked);
  if (left_out.empty()) return;
  memory.run<UnpackJob>(&Backend::unpack,
                        {{to_nearest(gradient), mask.view, {}, residual.floats()}});
  EXPECT_EQ(gradient.values(), released);
  EXPECT_EQ(residual.values(), left_out);
}

TEST_P(KernelTest, packing_and_the_residual_hold_every_element_in_order) {
  for (const std::int64_t count : mask_counts()) {
    for (const double density : {0.0, 0.4, 1.0}) {
      for (const Dtype dtype : kDtypes) {
        SCOPED_TRACE(::testing::Message() << count << " at " << density);
        check_round_trip(*this, count, density, dtype);
      }
    }
  }
}

TEST_P(KernelTest, selection_counts_scores_and_marks_the_first_ties) {
  for (const std::int64_t count : mask_counts()) {
    const Array weights = random(count, Dtype::BF16);
    const Array first = random(count);
    const std::int64_t chunks = ceil_div(count, kChunkLength);
    auto counts = [&](std::int64_t size) {
      return std::fill_n(static_cast<std::int64_t*>(allocate(8 * size)), size, 0) - size;
    };
    // The score is then |M + W/2| exactly, and many are equal.
    SelectJob job{.weights = weights.input(),
                  .moments = {first.data, filled(count, 1).data},
                  .count = count,
                  .first_correction = 2,
                  .second_correction = 4,
                  .weight_decay = 0.5,
                  .floor = std::bit_cast<std::uint32_t>(0.5F),
                  .shift = 15,
                  .counts = counts(kScoreBins),
                  .bits = static_cast<std::uint8_t*>(allocate(ceil_div(count, 8)))};
    const Values w = weights.values();
    std::vector<std::int64_t> bins(kScoreBins);
    std::vector<std::int64_t> by_chunk(2 * chunks);
    std::vector<std::uint8_t> bits(ceil_div(count, 8));
    for (std::int64_t i = 0; i < count; ++i) {
      const double score = std::abs(first.floats()[i] + w[i] / 2);
      if (score < 0.5) continue;
      if (score < 1) ++bins[static_cast<int>((score - 0.5) * 2 * kScoreBins)];
      const std::int64_t so_far = ++by_chunk[i / kChunkLength * 2 + (score == 0.5 ? 1 : 0)];
      if (score > 0.5 || so_far <= 3) bits[i / 8] |= 1U << i % 8;
    }
    run<SelectJob>(&Backend::select, {job});
    EXPECT_EQ(std::vector(job.counts, job.counts + kScoreBins), bins);
    job.pass = SelectJob::Pass::Count;
    job.counts = counts(2 * chunks);
    run<SelectJob>(&Backend::select, {job});
    EXPECT_EQ(std::vector(job.counts, job.counts + 2 * chunks), by_chunk);
    job.pass = SelectJob::Pass::Mark;
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) job.counts[2 * chunk + 1] = 3;
    run<SelectJob>(&Backend::select, {job});
    EXPECT_EQ(std::vector(job.bits, job.bits + bits.size()), bits);
  }
}

}  // namespace
}  // namespace slimstep::testing

#include <array>
#include <cmath>
#include <numbers>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

using Counter = std::array<std::uint32_t, 4>;

Counter plain_philox(Counter x, std::uint64_t key) {
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t a = x[0] * std::uint64_t{0xD2511F53};
    const std::uint64_t b = x[2] * std::uint64_t{0xCD9E8D57};
    auto low = [](std::uint64_t wide) { return static_cast<std::uint32_t>(wide); };
    x = {low(b >> 32) ^ x[1] ^ (low(key) + round * 0x9E3779B9), low(b),
         low(a >> 32) ^ x[3] ^ (low(key >> 32) + round * 0xBB67AE85), low(a)};
  }
  return x;
}

/// The stored format's definition of an entry. It must never change.
double plain_entry(const GenerateJob& job, std::int64_t position) {
  const std::uint64_t counter = position / 64 * 16 + position % 16;
  const std::int64_t word = position % 64 / 16;
  const Counter x =
      plain_philox({static_cast<std::uint32_t>(counter), static_cast<std::uint32_t>(counter >> 32),
                    job.renewal, job.matrix * 4 + static_cast<std::uint32_t>(job.distribution)},
                   job.key);
  if (job.distribution == Distribution::Sign) return x[word] >> 31 != 0 ? -1 : 1;
  const auto rank = static_cast<double>(job.rank);
  if (job.distribution == Distribution::Shift) return std::floor(x[word] * 0x1p-32 * rank);
  auto uniform = [](std::uint32_t bits) { return ((bits >> 9) + 0.5) * 0x1p-23; };
  const std::uint32_t turn = x[word | 1];
  const double angle = (uniform(turn) - 0.5) * std::numbers::pi / 2;
  const double radius = std::sqrt(-2 * std::log(uniform(x[word & 2])) / rank);
  return ((turn & 2) != 0 ? -radius : radius) *
         (((turn ^ word) & 1) != 0 ? std::sin(angle) : std::cos(angle));
}

TEST(Philox, reference_gives_the_published_known_answers) {
  EXPECT_EQ(plain_philox({0, 0, 0, 0}, 0),
            (Counter{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(plain_philox({~0U, ~0U, ~0U, ~0U}, ~std::uint64_t{0}),
            (Counter{0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
}

TEST_P(KernelTest, generated_entries_depend_only_on_key_renewal_and_global_position) {
  const Shard random = random_shards().back();
  for (const auto distribution : {Distribution::Normal, Distribution::Sign, Distribution::Shift}) {
    for (const std::int64_t first :
         {0L, 37L, random.row_offset, (1L << 31) - 9, (1L << 34) - 70, 1L << 45}) {
      for (const std::int64_t count : {0L, 1L, 64L, 4999L, random.cols}) {
        const Array out = poisoned(count);
        const GenerateJob job{distribution, 0x123456789ABCDEF, 3, 2, first, count, 12, out.data};
        run(&Backend::generate, {job});
        Values actual = out.values();
        Values expected(count);
        for (std::int64_t i = 0; i < count; ++i) {
          if (distribution == Distribution::Shift) actual[i] = static_cast<int*>(out.data)[i];
          expected[i] = plain_entry(job, first + i);
        }
        ASSERT_TRUE(close(actual, expected, 2e-6, 1e-6)) << count << " from " << first;
      }
    }
  }
}

}  // namespace
}  // namespace slimstep::testing

#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/partition.h"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

struct Decoded {
  Values first, second;
};

/// 8-bit moments, made by the kernel under test.
class Encoded {
 public:
  Encoded(Memory& memory, const Decoded& values, bool stochastic = false)
      : memory_(memory), count_(std::ssize(values.first)) {
    moments = {.first = memory.allocate(count_),
               .second = memory.allocate(count_),
               .scales = static_cast<MomentScales*>(memory.allocate(scale_bytes())),
               .format = StateFormat::Int8,
               .stochastic = stochastic,
               .noise_seed = static_cast<std::uint32_t>(memory.generator())};
    const Moments from{memory.array(values.first).data, memory.array(values.second).data};
    memory.run(&Backend::recode, {{from, moments, count_}});
  }

  [[nodiscard]] Decoded decoded() const {
    const Array first = memory_.poisoned(count_);
    const Array second = memory_.poisoned(count_);
    memory_.run(&Backend::recode, {{moments, {first.data, second.data}, count_}});
    return {first.values(), second.values()};
  }

  [[nodiscard]] std::string bytes() const {
    auto text = [](const void* data, std::size_t size) {
      return std::string(static_cast<const char*>(data), size);
    };
    return text(moments.first, count_) + text(moments.second, count_) +
           text(moments.scales, scale_bytes());
  }

  Moments moments;

 private:
  [[nodiscard]] std::int64_t scale_bytes() const { return 12 * ceil_div(count_, kRunLength); }

  Memory& memory_;
  std::int64_t count_;
};

/// M around `size`, and V spread over `octaves` around its square.
Decoded random_moments(std::mt19937& generator, int count, double size, double octaves) {
  std::uniform_real_distribution<double> uniform(-1, 1);
  Decoded values;
  for (int i = 0; i < count; ++i) {
    values.first.push_back(size * uniform(generator));
    values.second.push_back(size * size * std::exp2(octaves / 2 * uniform(generator)));
  }
  return values;
}

TEST_P(KernelTest, eight_bit_codes_mean_what_the_stored_format_says) {
  const Encoded encoded(*this, {{-4, 1, 0, 0.25}, {0x1p-10, 0x1p-20, 0, 0x1p-15}});
  EXPECT_EQ(encoded.bytes().substr(0, 8), std::string("\x81\x3F\x00\x20\xFF\x01\x00\x80", 8));
  EXPECT_TRUE(
      close(encoded.decoded().first, {-4, 4 * 63 * 63 / 16129.0, 0, 4 * 32 * 32 / 16129.0}));
  EXPECT_TRUE(close(encoded.decoded().second, {0x1p-10, 0x1p-20, 0, 0x1p-15}, 1e-4, 0));
}

TEST_P(KernelTest, eight_bit_moments_are_close_and_encode_again_to_the_same_bytes) {
  for (const int count : {1, 5, 256, 9001}) {
    for (const double size : {0.0, 1e-12, 1.0, 1e9}) {
      for (const double octaves : {0.0, 1e-5, 1e-2, 8.0}) {
        const Decoded values = random_moments(generator, count, size, octaves);
        const Encoded encoded(*this, values);
        const Decoded decoded = encoded.decoded();
        ASSERT_TRUE(close(decoded.first, values.first, 0, size / 126));
        ASSERT_TRUE(close(decoded.second, values.second, octaves / 254 + 1e-4, 0));
        ASSERT_EQ(Encoded(*this, decoded).bytes(), encoded.bytes()) << size << ' ' << octaves;
      }
    }
  }
}

TEST_P(KernelTest, eight_bit_v_keeps_zeros_and_never_rounds_another_value_to_zero) {
  const Decoded values{{0, 0, 0, 0}, {1, 0, 1e-30, 1e-3}};
  const Values second = Encoded(*this, values, true).decoded().second;
  EXPECT_TRUE(close(second, {1, 0, 0x1p-32, 1e-3}, 0.13, 0));
}

TEST_P(KernelTest, eight_bit_rounding_is_unbiased_below_the_smallest_code) {
  constexpr int kCount = 1 << 17;
  Decoded values{Values(kCount, -2e-5), Values(kCount, 0.3)};
  for (int i = 0; i < kCount; i += kRunLength) {
    values.first[i] = values.second[i] = 1;
    values.second[i + 1] = 1e-9;
  }
  const Decoded decoded = Encoded(*this, values, true).decoded();
  auto sum = [](const Values& x) { return std::reduce(x.begin(), x.end()); };
  EXPECT_NEAR(sum(decoded.first), sum(values.first), 0.02 * 2e-5 * kCount);
  EXPECT_NEAR(sum(decoded.second), sum(values.second), 5e-4 * 0.3 * kCount);
}

TEST_P(KernelTest, eight_bit_adamw_steps_from_the_values_before_they_are_encoded) {
  constexpr AdamScalars kScalars{0.9F, 0.1F, 0.99F, 0.01F, 1e-8F};
  for (const Shard& shard : test_shards()) {
    const Encoded encoded(*this, random_moments(generator, static_cast<int>(shard.size()), 1, 4),
                          true);
    const Decoded before = encoded.decoded();
    const Array first = array(before.first);
    const Array second = array(before.second);
    const Array w = random(shard.size());
    const Array expected = array(w.values());
    const Input g = random(shard.size(), Dtype::BF16).input();
    float* skipped = filled(1, 0).floats();
    run(&Backend::adamw,
        {{w.weights(), g, {}, shard, encoded.moments, kScalars, {1, 0}, skipped},
         {expected.weights(), g, {}, shard, {first.data, second.data}, kScalars, {1, 0}, skipped}});
    EXPECT_TRUE(close(w.values(), expected.values())) << describe(shard);
    EXPECT_TRUE(close(encoded.decoded().first, first.values(), 0, 1.0 / 63));
    EXPECT_TRUE(close(encoded.decoded().second, second.values(), 0.02, 0));
  }
}

TEST_P(KernelTest, four_bit_codes_decode_on_each_runs_own_grid) {
  for (const std::int64_t count : {1L, 130L, 256L, 17001L, random_shards().back().size()}) {
    const std::int64_t runs = ceil_div(count, kRunLength);
    auto* codes = static_cast<std::uint8_t*>(allocate(runs * kHalfRun));
    std::generate_n(codes, runs * kHalfRun, std::ref(generator));
    const auto* ranges = static_cast<AffineRange*>(random(2 * runs).data);
    const Array out = poisoned(count);
    run(&Backend::decode, {{codes, ranges, count, out.floats()}});
    Values expected;
    for (std::int64_t i = 0; i < count; ++i) {
      const int pair = codes[i / 256 * 128 + i % 128];
      const int code = i % 256 < 128 ? pair % 16 : pair / 16;
      expected.push_back(code * double{ranges[i / 256].scale} + ranges[i / 256].offset);
    }
    EXPECT_TRUE(close(out.values(), expected)) << count;
  }
}

}  // namespace
}  // namespace slimstep::testing

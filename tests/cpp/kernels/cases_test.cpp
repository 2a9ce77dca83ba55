// The CUDA kernels for the usual cases, beside the ones that serve any job. The same data reaches
// the latter when it starts off a 16-byte boundary.
#include <cmath>
#include <cstring>

#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

constexpr AdamScalars kUsualAdam{0.9F, 0.1F, 0.99F, 0.01F, 1e-8F};

/// Makes the same random arrays each time, at a given distance from a boundary.
class Arrays : public Memory {
 public:
  Arrays(const Target& target, int lead, Shard shard, Dtype dtype, bool has_int8_weights)
      : Memory(target), shard(shard), lead_(lead), dtype_(dtype), is_int8_(has_int8_weights) {}

  Array values(std::int64_t count, Dtype dtype = Dtype::F32, double least = -1) {
    const Array source = random(count, dtype, least);
    const std::int64_t size = count * (dtype == Dtype::F32 ? 4 : 2);
    return {std::memcpy(room(size), source.data, size), count, dtype};
  }
  float* floats(std::int64_t count) { return values(count, Dtype::F32, 0.25).floats(); }
  float* clear_flag() { return static_cast<float*>(room(4)); }
  Array gradient() { return values(shard.size(), dtype_); }

  Weights weights() {
    if (!is_int8_) return values(shard.size(), dtype_).weights();
    auto* codes = static_cast<std::uint8_t*>(room(shard.size()));
    std::generate_n(codes, shard.size(), std::ref(generator));
    const std::int64_t runs = Runs(shard.rows, shard.cols).count();
    return {.data = codes, .ranges = reinterpret_cast<AffineRange*>(floats(2 * runs))};
  }

  Moments moments(StateFormat format) {
    return {room(2 * shard.size()), room(2 * shard.size()),
            static_cast<MomentScales*>(room(12 * Runs(shard.rows, shard.cols).count())), format};
  }

  /// Zeros, which `bytes` includes.
  void* room(std::int64_t size) {
    char* data = static_cast<char*>(allocate(ceil_div(size + lead_, 16) * 16, 16)) + lead_;
    all_.emplace_back(data, size);
    return std::memset(data, 0, size);
  }

  [[nodiscard]] std::string bytes() const {
    std::string joined;
    for (const std::string_view array : all_) joined += array;
    return joined;
  }

  const Shard shard;

 private:
  int lead_;
  Dtype dtype_;
  bool is_int8_;
  std::vector<std::string_view> all_;
};

void expect_the_same_bytes(const std::function<void(Arrays&)>& run) {
  const Target target{"", &emulator::backend(), emulator::Order::Reverse};
  for (const Shard& shard : {Shard::whole(35, 512), Shard::whole(9, 4360), Shard::whole(5, 4352)}) {
    for (const int types : {0, 1, 2}) {
      auto result = [&](int lead) {
        Arrays arrays(target, lead, shard, types == 0 ? Dtype::F32 : Dtype::BF16, types == 2);
        run(arrays);
        return arrays.bytes();
      };
      EXPECT_TRUE(result(0) == result(4)) << describe(shard) << ", types " << types;
    }
  }
}

TEST(Cases, adamw_agrees_also_where_a_gradient_is_not_finite) {
  expect_the_same_bytes([](Arrays& it) {
    for (const StateFormat format : {StateFormat::BF16, StateFormat::Int8}) {
      const Array g = it.gradient();
      const AdamWJob job{it.weights(),    g.input(),          {},
                         it.shard,        it.moments(format), kUsualAdam,
                         {0.25F, 0.125F}, it.clear_flag()};
      it.run(&Backend::adamw, {job});
      EXPECT_EQ(*job.skipped, 0);
      for (const std::int64_t i : {300L, 2400L, g.size - 1}) g.set(i, NAN);
      it.run(&Backend::adamw, {job});
      EXPECT_EQ(*job.skipped, 1);
    }
  });
}

TEST(Cases, updates_and_reductions_agree) {
  expect_the_same_bytes([](Arrays& it) {
    for (const Side side : kSides) {
      const std::int64_t channels = it.shard.channels(side);
      const Input g = it.gradient().input();
      it.run(&Backend::update, {{it.weights(),
                                 g,
                                 it.shard,
                                 side,
                                 it.floats(channels),
                                 {0.25F, 0.125F},
                                 it.clear_flag()}});
      for (const std::int64_t rank : {1, 3}) {
        const std::int64_t runs = ceil_div(it.shard.reduced(side), rank);
        auto* shifts = static_cast<std::int32_t*>(it.room(4 * runs));
        std::generate_n(shifts, runs, [&] { return it.generator() % rank; });
        ReduceJob job{g,
                      it.shard,
                      side,
                      rank,
                      it.floats(it.shard.reduced(side)),
                      shifts,
                      it.floats(channels * rank),
                      it.floats(channels),
                      nullptr,
                      it.clear_flag()};
        job.partials = it.floats(partial_floats(job));
        it.run(rank == 1 ? &Backend::reduce : &Backend::sketch, {job});
      }
    }
  });
}

TEST(Cases, slim_agrees) {
  expect_the_same_bytes([](Arrays& it) {
    it.run(&Backend::slim, {{.weights = it.weights(),
                             .gradient = it.gradient().input(),
                             .shard = it.shard,
                             .row_averages = it.floats(it.shard.rows),
                             .col_averages = it.floats(it.shard.cols),
                             .history = reinterpret_cast<SlimHistory*>(it.floats(3)),
                             .beta2 = 0.75F,
                             .one_minus_beta2 = 0.25F,
                             .step = {0.25F, 0.125F},
                             .row_sums = it.floats(it.shard.rows),
                             .col_sums = it.floats(it.shard.cols),
                             .partials = it.floats(slim_bands(it.shard) * it.shard.cols),
                             .skipped = it.clear_flag()}});
  });
}

TEST(Cases, adafactor_agrees) {
  expect_the_same_bytes([](Arrays& it) {
    AdafactorJob job{.input = it.gradient().input(),
                     .shard = it.shard,
                     .batch_rows = it.shard.rows,
                     .row_moments = it.floats(it.shard.rows),
                     .col_moments = it.floats(it.shard.cols),
                     .row_factors = it.floats(it.shard.rows),
                     .col_factors = it.floats(it.shard.cols),
                     .beta2 = 0.75F,
                     .one_minus_beta2 = 0.25F,
                     .lr = 0.25F,
                     .clip_threshold = 0.125F,
                     .weight_decay = 0.5F,
                     .momentum = {},
                     .step = static_cast<StepScalars*>(it.room(sizeof(StepScalars))),
                     .weights = it.weights(),
                     .skipped = it.clear_flag()};
    job.partials = it.floats(adafactor_parts(job));
    it.run(&Backend::adafactor, {job});
  });
}

}  // namespace
}  // namespace slimstep::testing

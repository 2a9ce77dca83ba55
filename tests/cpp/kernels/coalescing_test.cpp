#include <cstring>

#include "kernels/cuda/common/access.cuh"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

using emulator::Traffic;

/// Aligned rows, and rows that are odd as LLaMA-1B's 5461 are.
class Coalescing : public ::testing::TestWithParam<Shard>, public Memory {
 protected:
  Coalescing() : Memory({"", &emulator::backend(), emulator::Order::Reverse}) {}

  /// Zeros, aligned as torch's tensors are.
  void* zeros(std::int64_t bytes) { return std::memset(allocate(bytes, 64), 0, bytes); }
  float* floats(std::int64_t count) { return static_cast<float*>(zeros(4 * count)); }

  /// A tensor of the shard's size, whose traffic is watched.
  struct Watched {
    int width;
    void* data;
    Traffic traffic;

    Watched(Coalescing& test, int width)
        : width(width),
          data(test.zeros(width * test.shard.size())),
          traffic(data, width * test.shard.size()) {}

    [[nodiscard]] Dtype dtype() const { return width == 2 ? Dtype::BF16 : Dtype::F32; }
  };

  Weights weights_of(const Watched& w) {
    const std::int64_t runs = Runs(shard.rows, shard.cols).count();
    return {.data = w.data,
            .dtype = w.dtype(),
            .ranges = w.width == 1 ? static_cast<AffineRange*>(zeros(8 * runs)) : nullptr};
  }

  Input gradient_of(const Watched& g) {
    const Array array{g.data, shard.size(), g.dtype()};
    for (std::int64_t i = 0; i < array.size; ++i) array.set(i, 1 + static_cast<int>(i % 7));
    return array.input();
  }

  /// Each byte moves once, and nearly all requests have a whole warp's share.
  void expect_coalesced(const Traffic::Totals& totals, int width) const {
    EXPECT_EQ(totals.bytes, width * shard.size());
    EXPECT_EQ(totals.scattered, 0);
    const std::int64_t elements = shard.cols % 8 == 0 ? kRunLength : emulated::kWarpSize;
    EXPECT_LE(totals.requests * elements, shard.size() * 11 / 10);
  }

  const Shard shard = GetParam();
};

TEST_P(Coalescing, reductions_read_the_gradient_once_in_unbroken_requests) {
  for (const Side side : kSides) {
    for (const std::int64_t rank : {1, 8}) {
      for (const int width : {4, 2}) {
        const Watched g(*this, width);
        ReduceJob job{.gradient = gradient_of(g),
                      .shard = shard,
                      .side = side,
                      .rank = rank,
                      .factors = floats(shard.reduced(side)),
                      .shifts = static_cast<std::int32_t*>(zeros(4 * shard.reduced(side))),
                      .projected = floats(shard.channels(side) * rank),
                      .squared_norms = floats(shard.channels(side)),
                      .skipped = floats(1)};
        job.partials = floats(partial_floats(job));
        run(rank == 1 ? &Backend::reduce : &Backend::sketch, {job});
        expect_coalesced(g.traffic.loads(), width);
      }
    }
  }
}

TEST_P(Coalescing, updates_move_gradient_and_weights_once_in_unbroken_requests) {
  for (const int width : {4, 2, 1}) {
    for (const std::optional<Side> side : {std::optional<Side>(), {Side::Right}, {Side::Left}}) {
      const Watched g(*this, std::max(width, 2));
      const Watched w(*this, width);
      if (side) {
        run(&Backend::update, {{weights_of(w),
                                gradient_of(g),
                                shard,
                                *side,
                                filled(shard.channels(*side), 1).floats(),
                                {1, 0},
                                floats(1)}});
      } else {
        const std::int64_t runs = Runs(shard.rows, shard.cols).count();
        const Moments moments{zeros(shard.size()), zeros(shard.size()),
                              static_cast<MomentScales*>(zeros(12 * runs)), StateFormat::Int8};
        run(&Backend::adamw,
            {{weights_of(w), gradient_of(g), {}, shard, moments, {.eps = 1}, {1, 0}, floats(1)}});
      }
      expect_coalesced(g.traffic.loads(), g.width);
      expect_coalesced(w.traffic.loads(), width);
      expect_coalesced(w.traffic.stores(), width);
    }
  }
}

TEST_P(Coalescing, slim_moves_gradient_and_weights_once_in_unbroken_requests) {
  for (const int width : {4, 2, 1}) {
    const Watched g(*this, std::max(width, 2));
    const Watched w(*this, width);
    run(&Backend::slim, {{.weights = weights_of(w),
                          .gradient = gradient_of(g),
                          .shard = shard,
                          .row_averages = floats(shard.rows),
                          .col_averages = floats(shard.cols),
                          .history = static_cast<SlimHistory*>(zeros(sizeof(SlimHistory))),
                          .step = {1, 0},
                          .row_sums = floats(shard.rows),
                          .col_sums = floats(shard.cols),
                          .partials = floats(slim_bands(shard) * shard.cols),
                          .skipped = floats(1)}});
    expect_coalesced(g.traffic.loads(), g.width);
    expect_coalesced(w.traffic.loads(), width);
    expect_coalesced(w.traffic.stores(), width);
  }
}

INSTANTIATE_TEST_SUITE_P(Shapes, Coalescing,
                         ::testing::Values(Shard::whole(20, 1280), Shard::whole(20, 1365)),
                         [](const auto& test) { return std::to_string(test.param.cols); });

TEST(Emulator, sees_lanes_that_stride_through_memory) {
  static float values[64];
  const Traffic traffic(values, sizeof(values));
  auto read = [](int stride) { emulated::get(values + std::size_t{threadIdx.x} * stride); };
  for (const int stride : {1, 2}) emulated::launch(+read, 1, 32, nullptr, stride);
  EXPECT_EQ(traffic.loads().requests, 2);
  EXPECT_EQ(traffic.loads().scattered, 1);
}

}  // namespace
}  // namespace slimstep::testing

#include <sys/mman.h>

#include <cmath>

#include "kernels/partition.h"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

/// A reduction on random data. Rank 0 asks for the norms alone.
struct Reduction {
  Array gradient, factors, projected, norms, skipped;
  ReduceJob job;

  Reduction(Memory& memory, const Shard& shard, Side side, Dtype dtype, std::int64_t rank)
      : gradient(memory.random(shard.size(), dtype)),
        factors(memory.random(shard.reduced(side))),
        projected(memory.poisoned(shard.channels(side) * rank)),
        norms(memory.poisoned(shard.channels(side))),
        skipped(memory.filled(1, 0)),
        job{.gradient = gradient.input(),
            .shard = shard,
            .side = side,
            .rank = std::max<std::int64_t>(rank, 1),
            .factors = rank > 0 ? factors.floats() : nullptr,
            .projected = projected.floats(),
            .squared_norms = norms.floats(),
            .skipped = skipped.floats()} {
    job.partials = memory.poisoned(partial_floats(job)).floats();
    const std::int64_t runs =
        ceil_div(shard.reduced_offset(side) % job.rank + shard.reduced(side), job.rank);
    auto* shifts = static_cast<std::int32_t*>(memory.allocate(4 * runs, 4));
    std::generate_n(shifts, runs, [&] { return memory.generator() % job.rank; });
    job.shifts = shifts;
  }

  void run(Memory& memory) const {
    memory.run(job.rank > 1 ? &Backend::sketch : &Backend::reduce, {job});
  }

  [[nodiscard]] ::testing::AssertionResult is_right() const {
    const Values g = gradient.values();
    Values expected_norms(norms.size);
    Values expected(projected.size);
    const std::int64_t offset = job.shard.reduced_offset(job.side);
    for (std::int64_t i = 0; i < gradient.size; ++i) {
      std::int64_t channel = i / job.shard.cols;
      std::int64_t k = i % job.shard.cols;
      if (job.side == Side::Left) std::swap(channel, k);
      expected_norms[channel] += g[i] * g[i];
      if (job.factors == nullptr) continue;
      const std::int64_t shift = job.shifts[(offset + k) / job.rank - offset / job.rank];
      expected[channel * job.rank + (offset + k + shift) % job.rank] += g[i] * job.factors[k];
    }
    if (*job.skipped != 0) return ::testing::AssertionFailure() << "flagged as not finite";
    const auto norms_result = close(norms.values(), expected_norms);
    return norms_result ? close(projected.values(), expected, 1e-5, 1e-4) : norms_result;
  }
};

TEST_P(KernelTest, norms_rank_one_and_sketch_match_plain_sums) {
  std::vector<Shard> shards = test_shards();
  shards.push_back({19, 640, 19, 1280, 0, 640});  // Whole runs of the sketch, in many rows.
  shards.push_back({6, 4200, 6, 4300, 0, 96});    // Runs that cross a GPU's chunks.
  shards.push_back({0, 9, 5, 9, 5, 0});
  shards.push_back({9, 0, 9, 5, 0, 5});
  for (const Shard& shard : shards) {
    for (const Side side : kSides) {
      for (const std::int64_t rank : {0, 1, 2, 19, 32, 300}) {
        const Reduction reduction(*this, shard, side, kDtypes[generator() % 3], rank);
        reduction.run(*this);
        ASSERT_TRUE(reduction.is_right()) << describe(shard) << " at rank " << rank;
      }
    }
  }
}

TEST_P(KernelTest, a_reduction_flags_nan_infinity_and_overflowing_squares) {
  for (const double bad : {double{NAN}, -double{INFINITY}, 0x1p70}) {
    for (const Side side : kSides) {
      for (const std::int64_t rank : {0, 1, 5}) {
        const Reduction reduction(*this, Shard::whole(13, 35), side, Dtype::BF16, rank);
        reduction.gradient.set(13 * 35 - 1, bad);
        reduction.run(*this);
        EXPECT_EQ(*reduction.job.skipped, 1) << bad << " at rank " << rank;
      }
    }
  }
}

TEST_P(KernelTest, one_call_serves_more_jobs_than_a_launch_holds) {
  std::vector<Reduction> reductions;
  std::vector<ReduceJob> jobs;
  for (std::int64_t i = 0; i < 150; ++i) {
    reductions.emplace_back(*this, Shard::whole(i % 40, 8 + i), kSides[i % 2], kDtypes[i % 3], 1);
    jobs.push_back(reductions.back().job);
  }
  run(&Backend::reduce, jobs);
  for (const Reduction& reduction : reductions) ASSERT_TRUE(reduction.is_right());
}

TEST_P(KernelTest, reductions_have_the_same_bits_however_tasks_are_shared_out) {
  for (const Side side : kSides) {
    for (const std::int64_t rank : {1, 24}) {
      const Reduction reduction(*this, Shard::whole(400, 130), side, Dtype::F32, rank);
      std::normal_distribution<double> inexact;
      for (std::int64_t i = 0; i < reduction.gradient.size; ++i) {
        reduction.gradient.set(i, inexact(generator));
      }
      queue.parallel_for = nullptr;
      reduction.run(*this);
      const std::pair serial{reduction.projected.values(), reduction.norms.values()};
      queue.parallel_for = [](std::int64_t count, auto body, void* context) {
        for (std::int64_t task = count; task-- > 0;) body(context, task, task + 1);
      };
      reduction.run(*this);
      EXPECT_EQ(std::pair(reduction.projected.values(), reduction.norms.values()), serial);
    }
  }
}

TEST(Indexing, reaches_elements_past_two_to_the_31) {
  // Untouched pages all map to one page of zeros, so this takes no memory.
  const Shard shard = Shard::whole(33, std::int64_t{1} << 26);
  const std::int64_t bytes = 2 * shard.size();
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(data, MAP_FAILED);
  madvise(data, bytes, MADV_HUGEPAGE);
  Array{data, shard.size(), Dtype::BF16}.set(shard.size() - 1, 3);
  std::vector<float> norms(shard.rows);
  float skipped = 0;
  const ReduceJob job{.gradient = {data, Dtype::BF16},
                      .shard = shard,
                      .squared_norms = norms.data(),
                      .skipped = &skipped};
  cpu_backend().reduce({&job, 1}, {});
  munmap(data, bytes);
  EXPECT_EQ(norms.front(), 0);
  EXPECT_EQ(norms.back(), 9);
}

TEST(Emulator, catches_each_barrier_removed_from_the_row_sketch) {
  // Three chunks with a barrier after staging and after gathering, and then the norm's first.
  for (const int barrier : {0, 1, 2, 3, 4, 6}) {
    bool caught = false;
    for (const auto order : {emulator::Order::Forward, emulator::Order::Reverse}) {
      Memory memory({"", &emulator::backend(), order});
      const Reduction reduction(memory, Shard::whole(2, 6000), Side::Right, Dtype::F32, 100);
      emulator::remove_barrier(barrier);
      reduction.run(memory);
      emulator::remove_barrier(-1);
      caught = caught || !reduction.is_right();
    }
    EXPECT_TRUE(caught) << "barrier " << barrier;
  }
}

TEST(EmulatorDeathTest, catches_an_overrun_of_one_element) {
  Memory memory({"", &emulator::backend()});
  Reduction reduction(memory, Shard::whole(3, 21), Side::Right, Dtype::BF16, 1);
  reduction.job.squared_norms = memory.poisoned(2).floats();
  if (kAddressSanitizer) {
    EXPECT_DEATH(reduction.run(memory), "heap-buffer-overflow");
  } else {
    EXPECT_EXIT(reduction.run(memory), ::testing::KilledBySignal(SIGSEGV), "");
  }
}

}  // namespace
}  // namespace slimstep::testing

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/partition.h"
#include "tests/cpp/kernels/fixture.h"

namespace slimstep::testing {
namespace {

/// `direction` as a first moment of this format. It then holds the values as they were stored.
Moments stored(Memory& memory, const Array& direction, StateFormat format, const Runs& runs) {
  const int width = format == StateFormat::F32 ? 4 : format == StateFormat::BF16 ? 2 : 1;
  auto bytes = [&] { return memory.allocate(width * direction.size, width); };
  const Moments plain{direction.data, memory.filled(direction.size, 1).data};
  Moments coded{bytes(), bytes(),
                static_cast<MomentScales*>(memory.poisoned(3 * runs.count()).data), format,
                /*stochastic=*/false};
  memory.run(&Backend::recode, {{plain, coded, direction.size, runs.rows}});
  memory.run(&Backend::recode, {{coded, plain, direction.size, runs.rows}});
  coded.second = nullptr;
  return coded;
}

TEST_P(KernelTest, conjugate_gives_the_lambda_of_the_shortest_direction) {
  for (const Shard& shard : test_shards()) {
    for (const auto format : {StateFormat::F32, StateFormat::BF16, StateFormat::Int8}) {
      for (const bool by_row : {false, true}) {
        const Array gradient = random(shard.size(), kDtypes[generator() % 3]);
        const Array direction = random(shard.size());
        ConjugateJob job{.gradient = gradient.input(),
                         .shard = shard,
                         .moments = stored(*this, direction, format, Runs::of(shard, by_row)),
                         .runs_by_row = by_row,
                         .totals = static_cast<ConjugateTotals*>(allocate(sizeof(ConjugateTotals))),
                         .lambda = poisoned(1).floats(),
                         .max_lambda = 0.9F,
                         .skipped = filled(1, 0).floats()};
        job.partials = poisoned(2 * conjugate_parts(job)).floats();
        run(&Backend::conjugate, {job});

        const Values g = gradient.values();
        const Values d = direction.values();
        double overlap = 0;
        double distance = 0;
        for (std::size_t i = 0; i < g.size(); ++i) {
          overlap += g[i] * (g[i] - d[i]);
          distance += (g[i] - d[i]) * (g[i] - d[i]);
        }
        const double lambda = distance > 0 ? std::clamp(overlap / distance, 0.0, 0.9) : 0;
        // A lane adds up to 4096 terms in fp32.
        ASSERT_TRUE(close({job.totals->overlap, job.totals->distance, *job.lambda, *job.skipped},
                          {overlap, distance, lambda, 0}, /*relative=*/1e-4))
            << describe(shard);

        gradient.set(gradient.size - 1, NAN);
        run(&Backend::conjugate, {job});
        ASSERT_EQ(*job.skipped, 1) << describe(shard);
      }
    }
  }
}

}  // namespace
}  // namespace slimstep::testing

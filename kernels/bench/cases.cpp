#include "kernels/bench/cases.h"

#include <bit>
#include <random>

namespace slimstep::kernels::bench {
namespace {

using enum Type;
using enum Use;

constexpr AdamScalars kAdam{0.9F, 0.1F, 0.999F, 0.001F, 1e-8F};
constexpr StepScalars kStep{1e-4F, 1e-6F};

std::vector<Shard> facing(Side side, std::vector<Shard> matrices) {
  for (Shard& shard : matrices) {
    if (side == Side::Left) shard = Shard::whole(shard.cols, shard.rows);
  }
  return matrices;
}

void generate(Workload& work, const Size& size, Distribution distribution) {
  work.plan(&Backend::generate, size.matrices, [&](const Shard& shard) -> GenerateJob {
    const std::int64_t count = shard.cols * size.rank;
    return {.distribution = distribution,
            .count = count,
            .rank = size.rank,
            .out = work.floats(count, Write)};
  });
}

void project(Workload& work, const Size& size, Type type, Side side, std::int64_t rank) {
  const auto kernel = rank == 1 ? &Backend::reduce : &Backend::sketch;
  work.plan(kernel, facing(side, size.matrices), [&](const Shard& shard) {
    std::vector<std::int32_t> shifts(ceil_div(shard.reduced(side), rank));
    std::mt19937 generator(shard.rows);
    for (std::int32_t& shift : shifts) shift = static_cast<std::int32_t>(generator() % rank);
    ReduceJob job{.gradient = work.input(shard, type),
                  .shard = shard,
                  .side = side,
                  .rank = rank,
                  .factors = work.repeated<float>({1, -1, -1}, shard.reduced(side), Read),
                  .shifts = work.repeated(shifts, std::ssize(shifts), Scratch),
                  .projected = work.floats(shard.channels(side) * rank, Write),
                  .squared_norms = work.floats(shard.channels(side), Write),
                  .skipped = work.one<float>()};
    job.partials = work.floats(partial_floats(job), Scratch);
    return job;
  });
}

void reduce(Workload& work, const Size& size, Type type, Side side) {
  project(work, size, type, side, 1);
}

void sketch(Workload& work, const Size& size, Type type, Side side) {
  project(work, size, type, side, size.rank);
}

void moments(Workload& work, const Size& size, Type state) {
  work.plan(&Backend::moments, size.matrices, [&](const Shard& shard) -> MomentsJob {
    return {.values = work.floats(shard.rows * size.rank, Read),
            .shard = Shard::whole(shard.rows, size.rank),
            .moments = work.moments(shard.rows * size.rank, state),
            .adam = kAdam,
            .input_norms = work.floats(shard.rows, Write),
            .direction_norms = work.floats(shard.rows, Write),
            .skipped = work.one<float>()};
  });
}

void scales(Workload& work, const Size& size) {
  work.plan(&Backend::scales, size.matrices, [&](const Shard& shard) -> ScalesJob {
    return {.channels = shard.rows,
            .input_norms = work.floats(shard.rows, Read),
            .direction_norms = work.floats(shard.rows, Read),
            .gradient_norms = work.floats(shard.rows, Read),
            .totals = work.one<NormTotals>(),
            .scales = work.floats(shard.rows, Write),
            .update_norm = work.one(-1.0F),
            .skipped = work.one<float>()};
  });
}

void update(Workload& work, const Size& size, Type type, Side side) {
  work.plan(&Backend::update, facing(side, size.matrices), [&](const Shard& shard) -> UpdateJob {
    return {.weights = work.weights(shard, type),
            .direction = work.input(shard, type),
            .shard = shard,
            .side = side,
            .scales = work.floats(shard.channels(side), Read),
            .step = kStep,
            .skipped = work.one<float>()};
  });
}

void adamw(Workload& work, const Size& size, Type type, Type state) {
  work.plan(&Backend::adamw, size.matrices, [&](const Shard& shard) -> AdamWJob {
    return {.weights = work.weights(shard, type),
            .gradient = work.input(shard, type),
            .shard = shard,
            .moments = work.moments(shard.size(), state),
            .adam = kAdam,
            .step = kStep,
            .skipped = work.one<float>()};
  });
}

void adafactor(Workload& work, const Size& size, Type type) {
  work.plan(&Backend::adafactor, size.matrices, [&](const Shard& shard) {
    const std::int64_t before = work.bytes_moved;
    const Input input = work.input(shard, type);
    work.bytes_moved += work.bytes_moved - before;  // Once for the norm, and once for the update.
    AdafactorJob job{.input = input,
                     .shard = shard,
                     .batch_rows = shard.rows,
                     .row_moments = work.floats(shard.rows, Rewrite),
                     .col_moments = work.floats(shard.cols, Rewrite),
                     .row_factors = work.floats(shard.rows, Rewrite),
                     .col_factors = work.floats(shard.cols, Rewrite),
                     .beta2 = kAdam.beta2,
                     .one_minus_beta2 = kAdam.one_minus_beta2,
                     .lr = kStep.size,
                     .momentum = {},
                     .step = work.one<StepScalars>(),
                     .weights = work.weights(shard, type),
                     .skipped = work.one<float>()};
    job.partials = work.floats(adafactor_parts(job), Scratch);
    return job;
  });
}

void slim(Workload& work, const Size& size, Type type) {
  work.plan(&Backend::slim, size.matrices, [&](const Shard& shard) -> SlimJob {
    return {.weights = work.weights(shard, type),
            .gradient = work.input(shard, type),
            .shard = shard,
            .row_averages = work.floats(shard.rows, Rewrite),
            .col_averages = work.floats(shard.cols, Rewrite),
            .history = work.one(SlimHistory{1, 1, 0}),
            .beta2 = kAdam.beta2,
            .one_minus_beta2 = kAdam.one_minus_beta2,
            .per_squared_cap = 1,
            .step = kStep,
            .row_sums = work.floats(shard.rows, Scratch),
            .col_sums = work.floats(shard.cols, Scratch),
            .partials = work.floats(slim_bands(shard) * shard.cols, Scratch),
            .skipped = work.one<float>()};
  });
}

void recode(Workload& work, const Size& size, Type from, Type to) {
  work.plan(&Backend::recode, size.matrices, [&](const Shard& shard) {
    RecodeJob job{.from = work.moments(shard.size(), from, Read),
                  .to = work.moments(shard.size(), to, Write),
                  .count = shard.size()};
    job.to.stochastic = false;
    return job;
  });
}

void decode(Workload& work, const Size& size) {
  work.plan(&Backend::decode, size.matrices, [&](const Shard& shard) -> DecodeJob {
    const std::int64_t runs = ceil_div(shard.size(), kRunLength);
    return {.codes = static_cast<std::uint8_t*>(work.values(runs * kHalfRun, Int8, Read)),
            .ranges = work.repeated<AffineRange>({{0.01F, -0.1F}}, runs, Read),
            .count = shard.size(),
            .out = work.floats(shard.size(), Write)};
  });
}

void dequantize(Workload& work, const Size& size, Type type) {
  work.plan(&Backend::dequantize, size.matrices, [&](const Shard& shard) -> DequantizeJob {
    const Weights out = work.weights(shard, type, Write);
    return {work.weights(shard, Int8, Read), shard.rows, shard.cols, out.data, out.dtype};
  });
}

void conjugate(Workload& work, const Size& size, Type type, Type state) {
  work.plan(&Backend::conjugate, size.matrices, [&](const Shard& shard) {
    ConjugateJob job{.gradient = work.input(shard, type),
                     .shard = shard,
                     .moments = work.moments(shard.size(), state, Read, /*has_second=*/false),
                     .totals = work.one<ConjugateTotals>(),
                     .lambda = work.one<float>(),
                     .skipped = work.one<float>()};
    job.partials = work.floats(2 * conjugate_parts(job), Scratch);
    return job;
  });
}

void select(Workload& work, const Size& size, Type type) {
  work.plan(&Backend::select, size.matrices, [&](const Shard& shard) -> SelectJob {
    return {.weights = work.input(shard, type),
            .moments = work.moments(shard.size(), type, Read),
            .count = shard.size(),
            .eps = kAdam.eps,
            .shift = 23,
            .counts = work.repeated<std::int64_t>({0}, kScoreBins, Scratch)};
  });
}

/// Keeps about 40% of the elements, at random. `kept` gets how many.
BitMask random_mask(Workload& work, std::int64_t count, std::int64_t& kept) {
  std::vector<std::uint8_t> pattern(std::size_t{64} * kChunkLength / 8);
  std::mt19937 generator(count);
  for (std::size_t i = 0; i < 8 * pattern.size(); ++i) {
    pattern[i / 8] |= (generator() % 5 < 2 ? 1U : 0U) << i % 8;
  }
  std::vector<std::int64_t> starts;
  kept = 0;
  for (std::int64_t byte = 0; byte < count / 8; ++byte) {
    if (byte % (kChunkLength / 8) == 0) starts.push_back(kept);
    kept += std::popcount(pattern[byte % pattern.size()]);
  }
  starts.push_back(kept);
  return {work.repeated(pattern, count / 8, Read), work.repeated(starts, std::ssize(starts), Read),
          count};
}

void pack(Workload& work, const Size& size, Type type) {
  work.plan(&Backend::pack, size.matrices, [&](const Shard& shard) -> PackJob {
    std::int64_t kept = 0;
    const BitMask mask = random_mask(work, shard.size(), kept);
    return {work.input(shard, type), mask, work.weights(Shard::whole(1, kept), type, Write),
            work.floats(shard.size() - kept, Rewrite)};
  });
}

void unpack(Workload& work, const Size& size, Type type) {
  work.plan(&Backend::unpack, size.matrices, [&](const Shard& shard) -> UnpackJob {
    std::int64_t kept = 0;
    const BitMask mask = random_mask(work, shard.size(), kept);
    return {work.weights(shard, type, Write), mask, work.input(Shard::whole(1, kept), type)};
  });
}

std::string name_of(Type type) {
  constexpr const char* kNames[] = {"fp32", "bf16", "fp16", "int8"};
  return kNames[static_cast<int>(type)];
}
std::string name_of(Side side) { return side == Side::Right ? "right" : "left"; }
std::string name_of(Distribution kind) { return kind == Distribution::Normal ? "normal" : "sign"; }

}  // namespace

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  auto add = [&](std::string name, auto plan, auto... variant) {
    (name.append("/").append(name_of(variant)), ...);
    cases.push_back(
        {name, [=](Workload& work, const Size& size) { plan(work, size, variant...); }});
  };
  for (const Distribution kind : {Distribution::Normal, Distribution::Sign}) {
    add("generate", generate, kind);
  }
  for (const Side side : {Side::Right, Side::Left}) {
    for (const Type type : {F32, BF16, F16}) add("reduce", reduce, type, side);
    for (const Type type : {F32, BF16, F16}) add("sketch", sketch, type, side);
    for (const Type type : {F32, BF16, F16, Int8}) add("update", update, type, side);
  }
  for (const Type state : {F32, BF16, Int8}) add("moments", moments, state);
  add("scales", scales);
  for (const Type type : {F32, BF16, F16, Int8}) {
    add("slim", slim, type);
    for (const Type state : {type == F32 ? F32 : BF16, Int8}) add("adamw", adamw, type, state);
  }
  add("recode", recode, F32, Int8);
  add("recode", recode, Int8, F32);
  add("decode", decode);
  add("conjugate", conjugate, F32, Int8);
  for (const Type type : {F32, BF16}) {
    add("conjugate", conjugate, type, type);
    add("adafactor", adafactor, type);
    add("dequantize", dequantize, type);
    add("select", select, type);
    add("pack", pack, type);
    add("unpack", unpack, type);
  }
  return cases;
}

}  // namespace slimstep::kernels::bench

// AdamW in one pass. Bytes per element: 28 in fp32, 14 in bf16, and 16 or 10 with 8-bit state.
#include "kernels/cuda/common/cases.cuh"
#include "kernels/cuda/common/state.cuh"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

constexpr unsigned kAdamWRuns = 2 * kTaskRuns;

template <class Case, StateFormat kState>
struct WithState : Case {
  using Case::fits;
  using Case::known;

  static bool fits(const Moments& moments) {
    return moments.format == kState && moments.stochastic && fits(moments.first) &&
           fits(moments.second);
  }
  static SLIMSTEP_INLINE Moments known(const Moments& it) {
    return {it.first, it.second, it.scales, kState, /*stochastic=*/true, it.noise_seed};
  }

  /// Its runs and its positions then follow each other from the first element to the last.
  static bool fits(const Shard& shard) {
    return shard.cols == shard.global_cols && fits(shard.size()) && has_few_runs(shard) &&
           (!Case::Format::kHasRanges || shard.cols % kRunLength == 0);
  }
  static SLIMSTEP_INLINE Shard known(Shard shard) {
    shard.global_cols = shard.cols;
    return shard;
  }
};

struct Bf16StateCase : WithState<Bf16Case, StateFormat::BF16> {};
struct Fp32CodesCase : WithState<Fp32Case, StateFormat::Int8> {};
struct Bf16CodesCase : WithState<Bf16Case, StateFormat::Int8> {};
struct Int8CodesCase : WithState<Int8Case, StateFormat::Int8> {};

template <class Case>
struct AdamWTasks {
  using Format = typename Case::Format;

  static bool serves(const AdamWJob& job) {
    return fit<Case>(job.weights, job.gradient, job.moments, job.shard);
  }

  static std::int64_t count(const AdamWJob& job) {
    return ceil_div(Runs::of(job.shard, Format::kHasRanges).count(), kAdamWRuns);
  }

  /// Without `kIsCareful` it changes nothing, and returns false, if a gradient may not be usable.
  template <bool kIsCareful>
  static SLIMSTEP_INLINE bool step(const AdamWJob& job, const AdamScalars& adam, Slice slice,
                                   std::int64_t run) {
    const Input& gradient = Case::known(job.gradient);
    const Weights& stored = Case::known(job.weights);
    const Moments& moments = Case::known(job.moments);
    const Shard& shard = Case::known(job.shard);
    const Pack<Bits> raw_gradient = fetch(gradient, slice);
    const Format weights(stored, slice, run);
    float unit = 1;
    Pack<MomentPair> pairs = read_in_units(moments, slice, run, unit);
    const Pack<float> g = widen(raw_gradient, gradient.dtype);
    Pack<float> w = weights.values();
    float squares = 0;
    bool all_usable = true;
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      squares += g[i] * g[i];
      if (kIsCareful && !is_usable(g[i])) {
        pairs[i].first *= unit;
        all_usable = false;
        continue;
      }
      pairs[i] = advanced(pairs[i], g[i], adam.in_units(unit));
      w[i] = stepped(w[i], direction_of(pairs[i], adam), job.step);
    }
    if (!kIsCareful && any_lane(!(squares <= kLargestSquare))) return false;
    if (!all_usable) *job.skipped = 1;
    const Positions positions(shard, slice);
    weights.write(w, positions.all());
    write(moments, positions, slice, run, pairs);
    return true;
  }

  static SLIMSTEP_INLINE void run(const AdamWJob& job, std::int64_t task) {
    if (job.is_cancelled()) return;
    const AdamScalars adam = job.scalars();
    const Runs runs = Runs::of(job.shard, Format::kHasRanges);
    const Range indices(task, kAdamWRuns, runs.count());
    if constexpr (Case::kIsKnown) {
      const auto end = static_cast<unsigned>(indices.end);
      // A bit for each turn that needs care, which keeps that out of the first loop. Both count
      // for the whole block: a counter for each warp makes them spill.
      unsigned left = 0;
      auto step_each = [&]<bool kIsCareful>(std::bool_constant<kIsCareful> /*how*/) {
        SLIMSTEP_ROLLED
        for (auto first = static_cast<unsigned>(indices.begin); first < end; first += kWarps) {
          const unsigned run = first + warp_index();
          const unsigned turn = 1U << (first % kAdamWRuns / kWarps);
          if (run >= end || (kIsCareful && (left & turn) == 0)) continue;
          const std::int64_t begin = std::int64_t{run} * kRunLength;
          const Slice slice = Slice::wide(begin, up_to_a_run(job.shard.size() - begin));
          if (!step<kIsCareful>(job, adam, slice, run)) left |= turn;
        }
      };
      step_each(std::false_type{});
      if (left != 0) step_each(std::true_type{});
    } else {
      const int stride = Format::kHasRanges ? stride_for(job.shard.cols) : 1;
      for_each_run(runs, indices, stride,
                   [&](Slice slice, std::int64_t run) { step<true>(job, adam, slice, run); });
    }
  }
};

}  // namespace

void adamw(std::span<const AdamWJob> jobs, const Queue& queue) {
  for_each_case<AdamWTasks, Bf16StateCase, Fp32CodesCase, Bf16CodesCase, Int8CodesCase,
                AnyFloatCase, AnyInt8Case>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

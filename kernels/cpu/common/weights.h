// Weight formats. `rewrite` replaces each vector w of a run by `next(index, lanes, w)`, rounded.
#pragma once

#include "kernels/cpu/common/access.h"
#include "kernels/math/int8.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

template <class Element, Dtype kDtype>
struct FloatWeights {
  static constexpr std::int64_t kLongestRun = std::int64_t{1} << 30;
  Weights weights;

  template <class Next>
  SLIMSTEP_INLINE void rewrite(const Shard& shard, Run run, Next next) const {
    Element* data = static_cast<Element*>(weights.data);
    if constexpr (kDtype == Dtype::F32) {
      replace(run, next);
    } else {
      with_noise(shard, run, weights.stochastic, weights.noise_seed,
                 [&](bool stochastic, auto noise) SLIMSTEP_LAMBDA {
                   map_weights(run, [&](std::int64_t i, int lanes) SLIMSTEP_LAMBDA {
                     return narrow(encode_weight(next(i, lanes, stream(data + i, lanes)), kDtype,
                                                 stochastic, noise(i)));
                   });
                 });
    }
  }

  /// The same, rounded to nearest, for a stretch of any length.
  template <class Next>
  SLIMSTEP_INLINE void replace(Run run, Next next) const {
    const Element* data = static_cast<Element*>(weights.data);
    map_weights(run, [&](std::int64_t i, int lanes) SLIMSTEP_LAMBDA {
      const Floats x = next(i, lanes, stream(data + i, lanes));
      if constexpr (kDtype == Dtype::F32) {
        return x;
      } else {
        return narrow(encode_weight(x, kDtype, /*stochastic=*/false, Bits{}));
      }
    });
  }

  template <class Make>
  SLIMSTEP_INLINE void map_weights(Run run, Make make) const {
    Element* data = static_cast<Element*>(weights.data);
    map_vectors(run.begin, run.end, make,
                [&](std::int64_t i, int lanes, auto stored)
                    SLIMSTEP_LAMBDA { store_raw(data + i, stored, lanes); });
  }
};

/// The new values wait in a buffer until the run's range is known.
struct ByteWeights {
  static constexpr std::int64_t kLongestRun = kRunLength;
  Weights weights;

  template <class Next>
  SLIMSTEP_INLINE void rewrite(const Shard& shard, Run run, Next next) const {
    auto* codes = static_cast<std::uint8_t*>(weights.data);
    prefetch_codes(codes, run);
    const AffineRange old = weights.ranges[run.index];
    Floats waiting[kRunLength / kLanes];
    Floats* slot = waiting;
    Floats least = splat(__builtin_inff());
    Floats most = -least;
    Bits changes{};
    for_each_vector(run.begin, run.end, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
      const Floats w = level_value(load_bytes(codes + i, lanes), old);
      Floats x = next(i, lanes, w);
      if (lanes < kLanes) x = is_present(lanes) ? x : splat(x[0]);
      changes |= is_present(lanes) ? as_bits(x) ^ as_bits(w) : Bits{};
      least = smaller_of(least, x);
      most = larger_of(most, x);
      *slot++ = x;
    });
    // Encoding again could move a code or the range by a rounding error.
    if (!all_lanes(changes == 0U)) encode(weights, shard, run, waiting, Levels(least, most));
  }

 private:
  static SLIMSTEP_INLINE void encode(const Weights& weights, const Shard& shard, Run run,
                                     const Floats* values, const Levels levels) {
    auto* codes = static_cast<std::uint8_t*>(weights.data);
    const bool stochastic = weights.stochastic;
    weights.ranges[run.index] = levels.range();
    Noise noise(positions(shard, run.begin), weights.noise_seed);
    auto next_codes = [&]() SLIMSTEP_LAMBDA {
      const Bits result = levels.encode(*values++, stochastic, noise.bits());
      noise.advance(kLanes);
      return result;
    };
    for_each_four(
        run.begin, run.end,
        [&](std::int64_t i) SLIMSTEP_LAMBDA {
          store_raw(codes + i,
                    four_to_bytes<false>({next_codes(), next_codes(), next_codes(), next_codes()}),
                    4 * kLanes);
        },
        [&](std::int64_t i, auto lanes)
            SLIMSTEP_LAMBDA { store_raw(codes + i, to_bytes(next_codes()), lanes); });
  }
};

template <class Body>
SLIMSTEP_INLINE void visit_floats(const Weights& weights, Body body) {
  switch (weights.dtype) {
    case Dtype::F32:
      return body(FloatWeights<float, Dtype::F32>{weights});
    case Dtype::BF16:
      return body(FloatWeights<BFloat16, Dtype::BF16>{weights});
    case Dtype::F16:
      return body(FloatWeights<Half, Dtype::F16>{weights});
  }
}

template <class Body>
SLIMSTEP_INLINE void visit(const Weights& weights, Body body) {
  if (weights.is_int8()) return body(ByteWeights{weights});
  visit_floats(weights, body);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

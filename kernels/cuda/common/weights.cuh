// Weight formats. Each fetches a thread's slice of a run when it is made, gives it as fp32, and
// writes it back rounded.
#pragma once

#include "kernels/cuda/common/access.cuh"
#include "kernels/math/int8.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

SLIMSTEP_INLINE void write_floats(const Weights& weights, Slice slice, const Pack<float>& x,
                                  const Pack<Bits>& position) {
  auto noise = [&](int i) { return rounding_noise(position[i], weights.noise_seed); };
  if (weights.dtype == Dtype::F32) return store(weights.data, slice, x);
  auto bf16 = [&](int i) { return bf16_weight_above(x[i], weights.stochastic, noise(i)); };
  auto f16 = [&](int i) {
    return encode_weight(x[i], Dtype::F16, weights.stochastic, noise(i)) << 16;
  };
  store_16_bits<1>(weights.data, slice,
                   weights.dtype == Dtype::BF16 ? pack_of(bf16) : pack_of(f16));
}

class FloatWeights {
 public:
  static constexpr bool kHasRanges = false;

  SLIMSTEP_INLINE FloatWeights(const Weights& weights, Slice slice, std::int64_t /*run*/,
                               bool /*is_run*/ = true)
      : weights_(weights), slice_(slice), raw_(fetch(weights.data, weights.dtype, slice)) {}

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> values() const { return widen(raw_, weights_.dtype); }

  SLIMSTEP_INLINE void write(const Pack<float>& x, const Pack<Bits>& position) const {
    write_floats(weights_, slice_, x, position);
  }

 private:
  const Weights& weights_;
  Slice slice_;
  Pack<Bits> raw_;
};

/// A whole warp writes one run together.
class ByteWeights {
 public:
  static constexpr bool kHasRanges = true;

  /// Without `is_run` the whole warp is past the end, and must not write.
  SLIMSTEP_INLINE ByteWeights(const Weights& weights, Slice slice, std::int64_t run,
                              bool is_run = true)
      : weights_(weights),
        slice_(slice),
        run_(run),
        raw_(fetch_bytes(weights.data, slice)),
        old_(get(weights.ranges + run, is_run)) {}

  [[nodiscard]] SLIMSTEP_INLINE Pack<float> values() const {
    return pack_of([&](int i) { return level_value(byte_of(raw_, i), old_); });
  }

  SLIMSTEP_INLINE void write(const Pack<float>& x, const Pack<Bits>& position) const {
    const Pack<float> w = values();
    float least = as_floats(0x7F800000U);
    float most = -least;
    Bits changes = 0;
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (!slice_.has(i)) continue;
      changes |= as_bits(x[i]) ^ as_bits(w[i]);
      least = fminf(least, x[i]);
      most = fmaxf(most, x[i]);
    }
    // Encoding again could move a code or the range by a rounding error.
    if (!any_lane(changes != 0)) return;
    const Levels levels(least, most);
    if (lane_index() == 0) weights_.ranges[run_] = levels.range();
    store_bytes(weights_.data, slice_, pack_of([&](int i) {
                  return levels.encode(x[i], weights_.stochastic,
                                       rounding_noise(position[i], weights_.noise_seed));
                }));
  }

 private:
  const Weights& weights_;
  Slice slice_;
  std::int64_t run_;
  uint2 raw_;
  AffineRange old_;
};

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

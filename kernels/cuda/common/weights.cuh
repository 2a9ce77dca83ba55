// Weight formats. Each fetches a thread's slice of a run when it is made, gives it as fp32, and
// writes it back rounded.
#pragma once

#include "kernels/cuda/common/access.cuh"
#include "kernels/math/int8.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

SLIMSTEP_INLINE void write_floats(const Weights& weights, Slice slice, const Pack<float>& x,
                                  const Pack<Bits>& position) {
  auto codes = [&](Dtype dtype) {
    return pack_of([&](int i) {
      return encode_weight(x[i], dtype, weights.stochastic,
                           rounding_noise(position[i], weights.noise_seed));
    });
  };
  if (weights.dtype == Dtype::F32) return store(weights.data, slice, x);
  store_16_bits(weights.data, slice,
                weights.dtype == Dtype::BF16 ? codes(Dtype::BF16) : codes(Dtype::F16));
}

class FloatWeights {
 public:
  static constexpr bool kHasRanges = false;

  SLIMSTEP_INLINE FloatWeights(const Weights& weights, Slice slice, std::int64_t /*run*/)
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

  SLIMSTEP_INLINE ByteWeights(const Weights& weights, Slice slice, std::int64_t run)
      : weights_(weights),
        slice_(slice),
        stored_(weights.ranges + run),
        raw_(fetch_bytes(weights.data, slice)),
        old_(*stored_) {}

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
      if (i >= slice_.count) continue;
      changes |= as_bits(x[i]) ^ as_bits(w[i]);
      least = lesser(least, x[i]);
      most = greater(most, x[i]);
    }
    // Encoding again could move a code or the range by a rounding error.
    if (across_lanes(changes, [](Bits a, Bits b) { return a | b; }) == 0) return;
    const Levels levels(least, most);
    if (lane_index() == 0) *stored_ = levels.range();
    store_bytes(weights_.data, slice_, pack_of([&](int i) {
                  return levels.encode(x[i], weights_.stochastic,
                                       rounding_noise(position[i], weights_.noise_seed));
                }));
  }

 private:
  const Weights& weights_;
  Slice slice_;
  AffineRange* stored_;
  uint2 raw_;
  AffineRange old_;
};

/// `Tasks` for the jobs whose weights have this format, and none for the others.
template <template <class> class Tasks, class Format>
struct TasksOfFormat : Tasks<Format> {
  template <class Job>
  static std::int64_t count(const Job& job) {
    return job.weights.is_int8() == Format::kHasRanges ? Tasks<Format>::count(job) : 0;
  }
};

/// Int8 weights get a kernel of their own, so that the others do not pay for its registers.
template <template <class> class Tasks, class Job>
void for_each_format(std::span<const Job> jobs, const Queue& queue) {
  for_each_task<TasksOfFormat<Tasks, FloatWeights>>(jobs, queue);
  for_each_task<TasksOfFormat<Tasks, ByteWeights>>(jobs, queue);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

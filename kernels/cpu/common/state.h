// State codecs. A run is read a vector at a time, and written whole, once its range is known.
// Without `kBoth` there is only a first moment, and the second reads as zero.
#pragma once

#include <optional>

#include "kernels/cpu/common/access.h"
#include "kernels/math/codec8.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// A run's moments in fp32, which stay in the first-level cache. Offsets count from its start.
class RunMoments {
 public:
  [[nodiscard]] SLIMSTEP_INLINE MomentPair at(std::int64_t offset) const {
    return {load(first_ + offset, kLanes), load(second_ + offset, kLanes)};
  }
  SLIMSTEP_INLINE void set(std::int64_t offset, const MomentPair& pair) {
    store(first_ + offset, pair.first, kLanes);
    store(second_ + offset, pair.second, kLanes);
  }

  /// Sets each vector to `make(offset, lanes)`.
  template <class Make>
  SLIMSTEP_INLINE void fill(Run run, Make make) {
    map_vectors<2>(0, run.size(), make,
                   [&](std::int64_t j, int /*lanes*/, const MomentPair& pair)
                       SLIMSTEP_LAMBDA { set(j, pair); });
  }

  std::optional<MomentScales> scales;  ///< For 8-bit codes, if whoever set the moments has them.

 private:
  alignas(64) float first_[kRunLength];
  alignas(64) float second_[kRunLength];
};

/// Gives a run's codes as `(offset, lanes)`.
template <bool kBoth = true>
SLIMSTEP_INLINE auto codes_of(const Moments& moments, Run run) {
  const auto* first = static_cast<const std::int8_t*>(moments.first);
  const auto* second = static_cast<const std::uint8_t*>(moments.second);
  prefetch_codes(first, run);
  if (kBoth) prefetch_codes(second, run);
  return [=](std::int64_t j, int lanes) SLIMSTEP_LAMBDA {
    return CodePair{load_bytes(first + run.begin + j, lanes),
                    kBoth ? load_bytes(second + run.begin + j, lanes) : Bits{}};
  };
}

/// Calls `body(read)`, where `read(offset, lanes)` gives the moments at that offset in the run.
template <bool kBoth = true, class Body>
SLIMSTEP_INLINE void read_floats(const Moments& moments, Run run, Body body) {
  auto read_as = [&]<class Element>(Element /*type*/) SLIMSTEP_LAMBDA {
    const Element* first = static_cast<const Element*>(moments.first) + run.begin;
    const Element* second = kBoth ? static_cast<const Element*>(moments.second) + run.begin : first;
    body([=](std::int64_t j, int lanes) SLIMSTEP_LAMBDA {
      return MomentPair{stream(first + j, lanes), kBoth ? stream(second + j, lanes) : Floats{}};
    });
  };
  if (moments.format == StateFormat::F32) return read_as(float{});
  read_as(BFloat16{});
}

/// The same for any format.
template <bool kBoth = true, class Body>
SLIMSTEP_INLINE void read_run(const Moments& moments, Run run, Body body) {
  if (moments.format != StateFormat::Int8) return read_floats<kBoth>(moments, run, body);
  const auto codes = codes_of<kBoth>(moments, run);
  const Codebook codebook(moments.scales[run.index]);
  body([=](std::int64_t j, int lanes) SLIMSTEP_LAMBDA { return codebook.decode(codes(j, lanes)); });
}

SLIMSTEP_INLINE MomentScales scales_of(const RunMoments& pairs, Run run) {
  if (pairs.scales) return *pairs.scales;
  MomentRange range;
  map_vectors(
      0, run.size(), [&](std::int64_t j, int /*lanes*/) SLIMSTEP_LAMBDA { return pairs.at(j); },
      [&](std::int64_t /*j*/, int /*lanes*/, const MomentPair& pair)
          SLIMSTEP_LAMBDA { range.add(pair); });
  return Codebook::scales_for(range);
}

template <bool kBoth>
SLIMSTEP_INLINE void write_bytes(const Moments& moments, const Shard& shard, Run run,
                                 const RunMoments& pairs) {
  const Codebook codebook(moments.scales[run.index] = scales_of(pairs, run));
  auto* first = static_cast<std::int8_t*>(moments.first);
  auto* second = static_cast<std::uint8_t*>(moments.second);
  with_noise(shard, run, moments.stochastic, moments.noise_seed,
             [&](bool stochastic, auto noise) SLIMSTEP_LAMBDA {
               auto encode = [&](std::int64_t j) SLIMSTEP_LAMBDA {
                 return codebook.encode(
                     pairs.at(j), stochastic ? noise(run.begin + j) : splat(kNearestCodeNoise));
               };
               for_each_four(
                   0, run.size(),
                   [&](std::int64_t j) SLIMSTEP_LAMBDA {
                     Bits firsts[4];
                     Bits seconds[4];
                     SLIMSTEP_UNROLL
                     for (std::int64_t k = 0; k < 4; ++k) {
                       const CodePair codes = encode(j + k * kLanes);
                       firsts[k] = codes.first;
                       seconds[k] = codes.second;
                     }
                     store_raw(first + run.begin + j, four_to_bytes<true>(firsts), 4 * kLanes);
                     if (kBoth)
                       store_raw(second + run.begin + j, four_to_bytes<false>(seconds), 4 * kLanes);
                   },
                   [&](std::int64_t j, auto lanes) SLIMSTEP_LAMBDA {
                     const CodePair codes = encode(j);
                     store_raw(first + run.begin + j, to_bytes(codes.first), lanes);
                     if (kBoth) store_raw(second + run.begin + j, to_bytes(codes.second), lanes);
                   });
             });
}

template <bool kBoth = true>
__attribute__((noinline)) void write_run(const Moments& moments, const Shard& shard, Run run,
                                         const RunMoments& pairs) {
  if (moments.format == StateFormat::Int8) return write_bytes<kBoth>(moments, shard, run, pairs);
  auto write_each = [&]<class Element>(Element /*type*/, auto encode) SLIMSTEP_LAMBDA {
    auto* first = static_cast<Element*>(moments.first);
    auto* second = static_cast<Element*>(moments.second);
    map_vectors<2>(0, run.size(), encode,
                   [&](std::int64_t j, int lanes, const auto& codes) SLIMSTEP_LAMBDA {
                     store_raw(first + run.begin + j, codes.first, lanes);
                     if (kBoth) store_raw(second + run.begin + j, codes.second, lanes);
                   });
  };
  if (moments.format == StateFormat::F32) {
    return write_each(float{},
                      [&](std::int64_t j, int /*lanes*/) SLIMSTEP_LAMBDA { return pairs.at(j); });
  }
  struct ShortPair {
    Shorts first, second;
  };
  with_noise(shard, run, moments.stochastic, moments.noise_seed,
             [&](bool stochastic, auto noise) SLIMSTEP_LAMBDA {
               write_each(BFloat16{}, [&](std::int64_t j, int /*lanes*/) SLIMSTEP_LAMBDA {
                 const CodePair codes = encode_bf16(pairs.at(j), stochastic, noise(run.begin + j));
                 return ShortPair{narrow(codes.first), narrow(codes.second)};
               });
             });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

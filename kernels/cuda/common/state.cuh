// State codecs. A whole warp reads and writes one run together.
#pragma once

#include "kernels/cuda/common/access.cuh"
#include "kernels/math/codec8.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// Empty if there is no second moment, which then reads as zero.
SLIMSTEP_INLINE Slice second_slice(const Moments& moments, Slice slice) {
  return slice.only_if(moments.second != nullptr);
}

SLIMSTEP_INLINE Pack<CodePair> fetch_codes(const Moments& moments, Slice slice) {
  const uint2 first = fetch_bytes(moments.first, slice);
  const uint2 second = fetch_bytes(moments.second, second_slice(moments, slice));
  return pack_of([&](int i) {
    return CodePair{signed_byte_in(i < 4 ? first.x : first.y, i % 4), byte_of(second, i)};
  });
}

SLIMSTEP_INLINE Pack<MomentPair> read(const Moments& moments, Slice slice, std::int64_t run) {
  if (moments.format == StateFormat::Int8) {
    const Pack<CodePair> codes = fetch_codes(moments, slice);
    const Codebook codebook(moments.scales[run]);
    return pack_of([&](int i) { return codebook.decode(codes[i]); });
  }
  const Dtype dtype = moments.format == StateFormat::F32 ? Dtype::F32 : Dtype::BF16;
  const Pack<Bits> raw_first = fetch(moments.first, dtype, slice);
  const Pack<Bits> raw_second = fetch(moments.second, dtype, second_slice(moments, slice));
  const Pack<float> first = widen(raw_first, dtype);
  const Pack<float> second = widen(raw_second, dtype);
  return pack_of([&](int i) { return MomentPair{first[i], second[i]}; });
}

/// The same, with M in multiples of `unit`.
SLIMSTEP_INLINE Pack<MomentPair> read_in_units(const Moments& moments, Slice slice,
                                               std::int64_t run, float& unit) {
  unit = 1;
  if (moments.format != StateFormat::Int8) return read(moments, slice, run);
  const Pack<CodePair> codes = fetch_codes(moments, slice);
  const Codebook codebook(moments.scales[run]);
  unit = codebook.first_unit();
  return pack_of([&](int i) { return codebook.decode_in_units(codes[i]); });
}

SLIMSTEP_INLINE void write(const Moments& moments, const Positions& positions, Slice slice,
                           std::int64_t run, const Pack<MomentPair>& pairs) {
  const Slice second = second_slice(moments, slice);
  if (moments.format == StateFormat::F32) {
    store(moments.first, slice, pack_of([&](int i) { return pairs[i].first; }));
    store(moments.second, second, pack_of([&](int i) { return pairs[i].second; }));
    return;
  }
  const Pack<Bits> position = positions.all();
  auto noise = [&](int i) { return rounding_noise(position[i], moments.noise_seed); };
  if (moments.format == StateFormat::BF16) {
    const auto codes =
        pack_of([&](int i) { return encode_bf16(pairs[i], moments.stochastic, noise(i)); });
    store_16_bits(moments.first, slice, pack_of([&](int i) { return codes[i].first; }));
    store_16_bits(moments.second, second, pack_of([&](int i) { return codes[i].second; }));
    return;
  }
  MomentRange range;
  SLIMSTEP_UNROLL
  for (int i = 0; i < kPack; ++i) range.add(pairs[i]);
  // Its shuffles come after every lane has used the old scales, and so before they are replaced.
  const MomentScales scales = Codebook::scales_for(range);
  if (lane_index() == 0) moments.scales[run] = scales;
  const Codebook codebook(scales);
  const auto codes = pack_of([&](int i) {
    return codebook.encode(pairs[i], moments.stochastic ? noise(i) : kNearestCodeNoise);
  });
  store_bytes(moments.first, slice, pack_of([&](int i) { return codes[i].first; }));
  store_bytes(moments.second, second, pack_of([&](int i) { return codes[i].second; }));
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

// Adam's moments and direction for one run, in any format.
#pragma once

#include "kernels/cpu/common/state.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// Elements that are not usable keep their moments, and have a direction of zero.
__attribute__((noinline, cold)) inline void advance_usable_ones(const Moments& moments,
                                                                const Input& input,
                                                                const AdamScalars& adam, Run run,
                                                                RunMoments& next,
                                                                float* directions) {
  read_run(moments, run, [&](auto read) {
    for_each_vector(0, run.size(), [&](std::int64_t j, int lanes) {
      const Floats x = load(input, run.begin + j, lanes);
      MomentPair pair = read(j, lanes);
      store(directions + j, adam_direction(pair, x, is_usable(x), adam), lanes);
      next.set(j, pair);
    });
  });
}

/// Writes only `next` and `directions`. Returns whether all of the input was usable.
__attribute__((noinline)) inline bool advance_run(const Moments& moments, const Input& input,
                                                  const AdamScalars& scalars, Run run,
                                                  RunMoments& next, float* directions) {
  Bits largest_square{};
  visit(input, [&](const auto* all) SLIMSTEP_LAMBDA {
    const auto* from = all + run.begin;
    // No store can alias a copy of the scalars, so it stays in registers.
    auto advance = [&](const AdamScalars adam, auto read, auto note) SLIMSTEP_LAMBDA {
      for_each_vector(0, run.size(), [&](std::int64_t j, auto lanes) SLIMSTEP_LAMBDA {
        const Floats x = stream(from + j, lanes);
        // As bits, a NaN of either sign is larger than any number.
        largest_square = greater(largest_square, as_bits(x * x));
        const MomentPair pair = advanced(read(j, lanes), x, adam);
        next.set(j, pair);
        note(pair);
        store(directions + j, direction_of(pair, adam), lanes);
      });
    };
    if (moments.format != StateFormat::Int8) {
      return read_floats(moments, run, [&](auto read) SLIMSTEP_LAMBDA {
        advance(scalars, read, [](const MomentPair& /*pair*/) {});
      });
    }
    const auto codes = codes_of(moments, run);
    const Codebook codebook(moments.scales[run.index]);
    MomentRange range;
    advance(
        scalars.in_units(codebook.first_unit()),
        [&](std::int64_t j, int lanes)
            SLIMSTEP_LAMBDA { return codebook.decode_in_units(codes(j, lanes)); },
        [&](const MomentPair& pair) SLIMSTEP_LAMBDA { range.add(pair); });
    // This is a long chain, which the next loop hides.
    next.scales = Codebook::scales_for(range);
  });
  if (all_lanes(largest_square <= scalar_bits(kLargestSquare))) return true;
  next.scales.reset();
  advance_usable_ones(moments, input, scalars, run, next, directions);
  return false;
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

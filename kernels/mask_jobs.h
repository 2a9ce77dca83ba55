// What the kernels for sparse gradient exchange are asked to do.
#pragma once

#include "kernels/jobs.h"

namespace slimstep::kernels {

/// A mask is worked on in chunks of this many elements: one block's share on a GPU.
inline constexpr int kChunkLength = 2048;
inline constexpr int kScoreBins = 256;

/// Bit i % 8 of byte i / 8 says whether element i is kept.
struct BitMask {
  const std::uint8_t* bits = nullptr;
  const std::int64_t* starts = nullptr;  ///< How many are kept before each chunk, and in all.
  std::int64_t count = 0;
};

/// One pass of a radix selection by the score |M̂/(√V̂ + eps) + weight_decay·W|. Scores are compared
/// as bits, and worked out anew in each pass so that they need no memory.
struct SelectJob {
  enum class Pass : std::uint8_t {
    Histogram,  ///< Adds to `counts[(score − floor) >> shift]`, where there is such a bin.
    Count,      ///< For each chunk, `counts` gets how many are above `floor`, and how many at it.
    Mark,       ///< Keeps those above `floor`, and as many ties as `counts` says, first come first.
  };
  Pass pass = Pass::Histogram;
  Input weights;
  Moments moments;
  std::int64_t count = 0;
  float first_correction = 1, second_correction = 1;  ///< Factors that give M̂ and V̂.
  float eps = 0, weight_decay = 0;
  std::uint32_t floor = 0, shift = 0;
  std::int64_t* counts = nullptr;
  std::uint8_t* bits = nullptr;
};

/// Writes the kept elements in order, times `scale`, and adds the others in order to `residual`.
struct PackJob {
  Input gradient;
  BitMask mask;
  Weights packed;
  float* residual = nullptr;
  float scale = 1;
};

/// Puts `packed` in the kept places and zeros in the others. Or, given a `residual`, adds that to
/// the others.
struct UnpackJob {
  Weights gradient;
  BitMask mask;
  Input packed;
  const float* residual = nullptr;
};

}  // namespace slimstep::kernels

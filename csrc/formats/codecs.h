// The formats in which moments are held.
#pragma once

#include "csrc/engine/state.h"
#include "kernels/jobs.h"

namespace slimstep::detail {

inline constexpr std::string_view kFirstMoment = "exp_avg", kSecondMoment = "exp_avg_sq",
                                  kMomentScales = "moment_scales";

struct Codec {
  /// Stored as `codec`, so it never changes. Plain floats have none, since their type names them.
  std::int64_t id;
  std::int64_t bits;  ///< The `state_bits` that ask for it.
  kernels::StateFormat format;
  at::ScalarType first, second;
  std::int64_t version = 1;  ///< Of the state's format, that it first appeared in.
  /// What embeddings take in its place, if it does not suit them.
  std::optional<std::int64_t> bits_for_tables = std::nullopt;

  /// Whether each block of elements shares some scales.
  [[nodiscard]] bool has_scales() const { return id != kAbsent; }
};

/// Null if no codec has that many.
const Codec* codec_with(std::int64_t bits);

/// Moments in some codec. Adafactor has no second.
struct Moments {
  const Codec* codec;
  at::Tensor first, second, scales = {};
  bool by_row = false;  ///< Whether blocks start afresh at each index of the first dimension.

  static Moments in(const State& state);

  /// As the kernels take them, from an index of the first dimension at which a block starts.
  [[nodiscard]] kernels::Moments operand(std::int64_t row = 0) const;
  /// The same for a matrix of a stack, without the cost of holding the tensors.
  static kernels::Moments operand_in(const State& state, std::int64_t matrix);

  /// Overwrites as many rows as `from` has, and rounds to nearest.
  void write(const Moments& from, std::int64_t row = 0) const;

  [[nodiscard]] Moments decoded() const;
};

}  // namespace slimstep::detail

// Vector loads and stores of any alignment, length and float type.
#pragma once

#include <utility>

#include "kernels/math/rounding.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

/// The lane count of every vector but a loop's last, as a type, so that the loop has no test in it.
struct Full {
  constexpr operator int() const { return kLanes; }  // NOLINT(google-explicit-constructor)
};

/// Calls `body(index, lanes)` for each vector of [begin, end).
template <class Body>
SLIMSTEP_INLINE void for_each_vector(std::int64_t begin, std::int64_t end, Body body) {
  std::int64_t i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, Full{});
  if (i < end) body(i, static_cast<int>(end - i));
}

/// The same, but `four(index)` takes four whole vectors at a time while there are that many.
template <class Four, class Body>
SLIMSTEP_INLINE void for_each_four(std::int64_t begin, std::int64_t end, Four four, Body body) {
  constexpr std::int64_t kFour = std::int64_t{4} * kLanes;
  for (; begin + kFour <= end; begin += kFour) four(begin);
  for_each_vector(begin, end, body);
}

/// Calls `keep(index, lanes, make(index, lanes))` for each vector. Several are made before any is
/// kept, so that the compiler may interleave their arithmetic.
template <std::int64_t kTogether = 4, class Make, class Keep>
SLIMSTEP_INLINE void map_vectors(std::int64_t begin, std::int64_t end, Make make, Keep keep) {
  for (; begin + kTogether * kLanes <= end; begin += kTogether * kLanes) {
    [&]<std::int64_t... kIndex>(std::integer_sequence<std::int64_t, kIndex...>) SLIMSTEP_LAMBDA {
      const decltype(make(begin, Full{})) made[] = {make(begin + kIndex * kLanes, Full{})...};
      (keep(begin + kIndex * kLanes, Full{}, made[kIndex]), ...);
    }
    (std::make_integer_sequence<std::int64_t, kTogether>{});
  }
  for_each_vector(begin, end, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    keep(i, lanes, make(i, lanes));
  });
}

/// Calls `body(run)` for each run of [begin, end), which starts on a run's boundary.
template <class Body>
SLIMSTEP_INLINE void for_each_run(std::int64_t begin, std::int64_t end, Body body) {
  for (std::int64_t run = begin / kRunLength; run * kRunLength < end; ++run) {
    const Range range(run, kRunLength, end);
    body(Run{run, range.begin, range.end});
  }
}

/// Calls `body(run)` for the runs whose indices are in `indices`.
template <class Body>
SLIMSTEP_INLINE void for_each_run(const Runs& runs, Range indices, Body body) {
  for (std::int64_t index = indices.begin; index < indices.end; ++index) body(runs[index]);
}

SLIMSTEP_INLINE Mask is_present(int lanes) {
  return lanes == kLanes ? ~Mask{} : lane_indices() < static_cast<std::uint32_t>(lanes);
}

/// Missing lanes read as zero.
template <class Vector, class Element>
SLIMSTEP_INLINE Vector load_raw(const Element* from, int lanes) {
  Vector x{};
  __builtin_memcpy(&x, from, sizeof(Element) * lanes);
  return x;
}

template <class Vector, class Element>
SLIMSTEP_INLINE void store_raw(Element* to, Vector x, int lanes) {
  __builtin_memcpy(to, &x, sizeof(Element) * lanes);
}

enum class BFloat16 : std::uint16_t {};
enum class Half : std::uint16_t {};

SLIMSTEP_INLINE Floats load(const float* from, int lanes) { return load_raw<Floats>(from, lanes); }

SLIMSTEP_INLINE Floats load(const BFloat16* from, int lanes) {
  return as_floats(widen_high(load_raw<Shorts>(from, lanes)));
}

SLIMSTEP_INLINE Floats load(const Half* from, int lanes) {
#ifdef SLIMSTEP_HARDWARE_F16
  return from_f16(load_raw<Shorts>(from, lanes));
#else
  return from_f16(widen(load_raw<Shorts>(from, lanes)));
#endif
}

SLIMSTEP_INLINE Bits load_bytes(const std::uint8_t* from, int lanes) {
  return widen(load_raw<Bytes>(from, lanes));
}

SLIMSTEP_INLINE Bits load_bytes(const std::int8_t* from, int lanes) {
  return widen_signed(load_raw<Bytes>(from, lanes));
}

SLIMSTEP_INLINE void store(float* to, Floats x, int lanes) { store_raw(to, x, lanes); }

/// Asks for the memory `bytes` after `address`, which may lie outside the array.
SLIMSTEP_INLINE void prefetch(const void* address, std::int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(address) + bytes));
}

inline constexpr std::int64_t kBytesAhead = 1536;

/// Loads from an array that is being read from end to end, and asks for what comes a little later.
/// The hardware's own prefetching stops at each page, and leaves some of the bandwidth unused.
template <class Element>
SLIMSTEP_INLINE Floats stream(const Element* from, int lanes) {
  prefetch(from, kBytesAhead);
  return load(from, lanes);
}

/// The same for the codes of a later run.
SLIMSTEP_INLINE void prefetch_codes(const void* codes, Run run) {
  SLIMSTEP_UNROLL
  for (int line = 0; line < kRunLength; line += 64) prefetch(codes, run.end + kRunLength + line);
}

/// Calls `body` with the input's pointer in its own type.
template <class Body>
SLIMSTEP_INLINE void visit(const Input& input, Body body) {
  switch (input.dtype) {
    case Dtype::F32:
      return body(static_cast<const float*>(input.data));
    case Dtype::BF16:
      return body(static_cast<const BFloat16*>(input.data));
    case Dtype::F16:
      return body(static_cast<const Half*>(input.data));
  }
}

/// For rare paths, which should not have a copy for each type.
SLIMSTEP_INLINE Floats load(const Input& input, std::int64_t i, int lanes) {
  Floats x{};
  visit(input, [&](const auto* data) SLIMSTEP_LAMBDA { x = load(data + i, lanes); });
  return x;
}

/// The low words of the global indices of the vector at local index `i`.
SLIMSTEP_INLINE Bits positions(const Shard& shard, std::int64_t i) {
  if (shard.cols == shard.global_cols || i % shard.cols + kLanes <= shard.cols) [[likely]] {
    return static_cast<std::uint32_t>(shard.global_index(i)) + lane_indices();
  }
  std::uint32_t across_rows[kLanes];
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) {
    across_rows[lane] = static_cast<std::uint32_t>(shard.global_index(i + lane));
  }
  return load_raw<Bits>(across_rows, kLanes);
}

/// Calls `body(stochastic, noise)`, where `noise(i)` serves the run's vectors, in order. The usual
/// case gets a copy of `body` to itself, with no test and no multiplication for the position.
template <class Body>
SLIMSTEP_INLINE void with_noise(const Shard& shard, Run run, bool stochastic, std::uint32_t seed,
                                Body body) {
  if (stochastic &&
      (shard.cols == shard.global_cols || run.begin % shard.cols + run.size() <= shard.cols)) {
    Noise noise(static_cast<std::uint32_t>(shard.global_index(run.begin)) + lane_indices(), seed);
    return body(true, [&](std::int64_t /*i*/) SLIMSTEP_LAMBDA {
      const Bits bits = noise.bits();
      noise.advance(kLanes);
      return bits;
    });
  }
  body(stochastic, [&](std::int64_t i) SLIMSTEP_LAMBDA {
    return stochastic ? rounding_noise(positions(shard, i), seed) : Bits{};
  });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

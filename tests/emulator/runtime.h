// Stands in for kernels/cuda/common/runtime.cuh and for the names that nvcc has built in.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "tests/emulator/emulator.h"
#include "tests/emulator/traffic.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads slimstep::emulator::block_barrier
#define threadIdx slimstep::emulator::thread_index()
#define blockIdx slimstep::emulator::block_index()

// A misaligned access traps here as it does on a GPU, through -fsanitize=alignment.
struct alignas(16) uint4 {
  std::uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  std::uint32_t x, y;
};

inline std::uint32_t __float_as_uint(float x) { return std::bit_cast<std::uint32_t>(x); }
inline float __uint_as_float(std::uint32_t x) { return std::bit_cast<float>(x); }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

#define SLIMSTEP_INLINE inline
#define SLIMSTEP_UNROLL
#define SLIMSTEP_ROLLED

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr int kWarpSize = 32;

template <class T>
T exchange(T value, int distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::exchange(bits, distance);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline std::uint32_t most_of_lanes(std::uint32_t x) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    x = std::max(x, exchange(x, distance));
  }
  return x;
}

inline bool any_lane(bool x) { return most_of_lanes(x ? 1 : 0) != 0; }

struct Sector {
  uint4 low, high;
};

template <class T>
T get(const T* from, bool present = true) {
  if (emulator::Traffic::is_watched()) emulator::Traffic::note({from, sizeof(T), false, present});
  return present ? *from : T{};
}

template <class T>
void put(T* to, const T& value, bool present) {
  if (emulator::Traffic::is_watched()) emulator::Traffic::note({to, sizeof(T), true, present});
  if (present) *to = value;
}

inline std::uint32_t byte_in(std::uint32_t word, int index) { return word >> (8 * index) & 0xFFU; }

inline std::uint32_t signed_byte_in(std::uint32_t word, int index) {
  return (byte_in(word, index) ^ 0x80U) - 0x80U;
}

inline std::uint32_t halves_of(std::uint32_t a, std::uint32_t b, int half) {
  return (a >> (16 * half) & 0xFFFFU) | b >> (16 * half) << 16;
}

inline std::uint32_t low_bytes(std::uint32_t a, std::uint32_t b, std::uint32_t c, std::uint32_t d) {
  return (a & 0xFFU) | (b & 0xFFU) << 8 | (c & 0xFFU) << 16 | d << 24;
}

inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; }
inline float inverse_root(float x) { return 1 / std::sqrt(x); }
inline std::uint32_t saturated_byte(float x) {
  return x > 0 ? static_cast<std::uint32_t>(std::min(x, 255.0F)) : 0;
}
inline float positive_share(float x) { return std::clamp(x, 0.0F, 1.0F); }
inline float rough_root(float x) { return std::sqrt(flushed(x)); }
inline float quotient(float x, float divisor) { return x * flushed(1 / flushed(divisor)); }

template <class Job>
const Job& afresh(const Job& job) {
  return job;
}

inline int count_bits(std::uint32_t x) { return std::popcount(x); }

/// Threads take turns here, so any addition is atomic.
template <class T>
void add_atomically(T* to, int x) {
  *to += x;
}

template <class Argument>
void launch(void (*kernel)(Argument), unsigned blocks, unsigned threads, void* /*stream*/,
            const Argument& argument) {
  emulator::run_grid(blocks, threads, [&] { kernel(argument); });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

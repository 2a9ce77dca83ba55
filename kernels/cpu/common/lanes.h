// Vectors of the instruction set being compiled for. All of the intrinsics are in this file.
#pragma once

#include <cstdint>

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#define SLIMSTEP_NEON
#include <arm_neon.h>
#endif

#define SLIMSTEP_INLINE inline __attribute__((always_inline))
#define SLIMSTEP_LAMBDA __attribute__((always_inline))
#define SLIMSTEP_UNROLL _Pragma("GCC unroll 16")

namespace slimstep::kernels::SLIMSTEP_TARGET {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(8 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Longs = std::uint64_t __attribute__((vector_size(4 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
using Mask = Ints;

struct WideProduct {
  Bits high, low;
};

template <class To, class From>
SLIMSTEP_INLINE To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}

SLIMSTEP_INLINE Bits as_bits(Floats x) { return same_bits<Bits>(x); }
SLIMSTEP_INLINE Floats as_floats(Bits x) { return same_bits<Floats>(x); }

/// Reads each lane as a signed integer, which is the conversion that every processor has.
SLIMSTEP_INLINE Floats to_floats(Bits x) {
  return __builtin_convertvector(same_bits<Ints>(x), Floats);
}

SLIMSTEP_INLINE Floats rounded_to_floats(Doubles x) { return __builtin_convertvector(x, Floats); }

/// Towards zero, as a signed integer.
SLIMSTEP_INLINE Bits truncated(Floats x) {
  return same_bits<Bits>(__builtin_convertvector(x, Ints));
}

SLIMSTEP_INLINE std::uint32_t scalar_bits(float x) { return same_bits<std::uint32_t>(x); }
SLIMSTEP_INLINE float scalar_float(std::uint32_t x) { return same_bits<float>(x); }

// `multiply_even` gives the 64-bit products of the even lanes. `narrow` takes values below 2^16.
#if defined(__AVX512F__)
#define SLIMSTEP_HARDWARE_F16
SLIMSTEP_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
SLIMSTEP_INLINE Floats larger_of(Floats a, Floats b) { return _mm512_max_ps(a, b); }
SLIMSTEP_INLINE Floats smaller_of(Floats a, Floats b) { return _mm512_min_ps(a, b); }
SLIMSTEP_INLINE Longs multiply_even(Longs a, Longs b) {
  return same_bits<Longs>(_mm512_mul_epu32(same_bits<__m512i>(a), same_bits<__m512i>(b)));
}
SLIMSTEP_INLINE Bits widen(Shorts x) {
  return same_bits<Bits>(_mm512_cvtepu16_epi32(same_bits<__m256i>(x)));
}
SLIMSTEP_INLINE Shorts narrow(Bits x) {
  return same_bits<Shorts>(_mm512_cvtepi32_epi16(same_bits<__m512i>(x)));
}
SLIMSTEP_INLINE Floats from_f16(Shorts code) { return _mm512_cvtph_ps(same_bits<__m256i>(code)); }
SLIMSTEP_INLINE Bits nearest_f16(Floats x) {
  return widen(same_bits<Shorts>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
}
SLIMSTEP_INLINE Bits widen(Bytes x) {
  return same_bits<Bits>(_mm512_cvtepu8_epi32(same_bits<__m128i>(x)));
}
SLIMSTEP_INLINE Bits widen_signed(Bytes x) {
  return same_bits<Bits>(_mm512_cvtepi8_epi32(same_bits<__m128i>(x)));
}
#elif defined(__AVX2__)
#define SLIMSTEP_HARDWARE_F16
SLIMSTEP_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
SLIMSTEP_INLINE Floats larger_of(Floats a, Floats b) { return _mm256_max_ps(a, b); }
SLIMSTEP_INLINE Floats smaller_of(Floats a, Floats b) { return _mm256_min_ps(a, b); }
SLIMSTEP_INLINE Longs multiply_even(Longs a, Longs b) {
  return same_bits<Longs>(_mm256_mul_epu32(same_bits<__m256i>(a), same_bits<__m256i>(b)));
}
SLIMSTEP_INLINE Bits widen(Shorts x) {
  return same_bits<Bits>(_mm256_cvtepu16_epi32(same_bits<__m128i>(x)));
}
SLIMSTEP_INLINE Shorts narrow(Bits x) {
  const auto all = same_bits<__m256i>(x);
  return same_bits<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
SLIMSTEP_INLINE Floats from_f16(Shorts code) { return _mm256_cvtph_ps(same_bits<__m128i>(code)); }
SLIMSTEP_INLINE Bits nearest_f16(Floats x) {
  return widen(same_bits<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
}
SLIMSTEP_INLINE Bits widen(Bytes x) {
  return same_bits<Bits>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(same_bits<std::int64_t>(x))));
}
SLIMSTEP_INLINE Bits widen_signed(Bytes x) {
  return same_bits<Bits>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(same_bits<std::int64_t>(x))));
}
#elif defined(SLIMSTEP_NEON)
#define SLIMSTEP_HARDWARE_F16
SLIMSTEP_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
SLIMSTEP_INLINE Floats larger_of(Floats a, Floats b) { return vmaxq_f32(a, b); }
SLIMSTEP_INLINE Floats smaller_of(Floats a, Floats b) { return vminq_f32(a, b); }
SLIMSTEP_INLINE Longs multiply_even(Longs a, Longs b) {
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
}
SLIMSTEP_INLINE Bits widen(Shorts x) { return vmovl_u16(x); }
SLIMSTEP_INLINE Shorts narrow(Bits x) { return vmovn_u32(x); }
SLIMSTEP_INLINE Floats from_f16(Shorts code) { return vcvt_f32_f16(vreinterpret_f16_u16(code)); }
SLIMSTEP_INLINE Bits nearest_f16(Floats x) { return widen(vreinterpret_u16_f16(vcvt_f16_f32(x))); }
SLIMSTEP_INLINE Bits widen(Bytes x) {
  return widen(
      vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(same_bits<std::uint32_t>(x))))));
}
SLIMSTEP_INLINE Bits widen_signed(Bytes x) {
  const int8x8_t twice = vreinterpret_s8_u32(vdup_n_u32(same_bits<std::uint32_t>(x)));
  return same_bits<Bits>(vmovl_s16(vget_low_s16(vmovl_s8(twice))));
}
#else
SLIMSTEP_INLINE Floats larger_of(Floats a, Floats b) { return a > b ? a : b; }
SLIMSTEP_INLINE Floats smaller_of(Floats a, Floats b) { return a < b ? a : b; }
SLIMSTEP_INLINE Floats square_root(Floats x) {
#ifdef __SSE2__
  return _mm_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}
SLIMSTEP_INLINE Longs multiply_even(Longs a, Longs b) {
#ifdef __SSE2__
  return same_bits<Longs>(_mm_mul_epu32(same_bits<__m128i>(a), same_bits<__m128i>(b)));
#else
  return (a & 0xFFFFFFFFU) * (b & 0xFFFFFFFFU);
#endif
}
SLIMSTEP_INLINE Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
SLIMSTEP_INLINE Shorts narrow(Bits x) { return __builtin_convertvector(x, Shorts); }
SLIMSTEP_INLINE Bits widen(Bytes x) { return __builtin_convertvector(x, Bits); }
SLIMSTEP_INLINE Bits widen_signed(Bytes x) {
  return same_bits<Bits>(same_bits<Ints>(widen(x) << 24) >> 24);
}
#endif

SLIMSTEP_INLINE Floats inverse_root(Floats x) { return 1.0F / square_root(x); }

SLIMSTEP_INLINE Floats rough_root(Floats x) { return square_root(x); }
SLIMSTEP_INLINE Floats quotient(Floats x, Floats divisor) { return x / divisor; }
SLIMSTEP_INLINE float quotient(float x, float divisor) { return x / divisor; }

SLIMSTEP_INLINE Bytes to_bytes(Bits x) { return __builtin_convertvector(x, Bytes); }

/// Each short in the high half of its lane.
SLIMSTEP_INLINE Bits widen_high(Shorts x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The load does the broadcast, which leaves one shuffle in place of a widening and a shift.
  const Bits order = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                      0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
  return same_bits<Bits>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(same_bits<__m128i>(x)),
                                             same_bits<__m256i>(order)));
#else
  return widen(x) << 16;
#endif
}

/// The low bytes of four vectors, in order. With `kSigned` the values are in [-128, 127], and
/// otherwise in [0, 255]. Narrowing four costs little more than one.
template <bool kSigned>
SLIMSTEP_INLINE Bits four_to_bytes(const Bits (&x)[4]) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_packs_epi32(same_bits<__m512i>(x[0]), same_bits<__m512i>(x[1]));
  const __m512i high = _mm512_packs_epi32(same_bits<__m512i>(x[2]), same_bits<__m512i>(x[3]));
  return same_bits<Bits>(_mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
      kSigned ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high)));
#elif defined(__AVX2__)
  const __m256i low = _mm256_packs_epi32(same_bits<__m256i>(x[0]), same_bits<__m256i>(x[1]));
  const __m256i high = _mm256_packs_epi32(same_bits<__m256i>(x[2]), same_bits<__m256i>(x[3]));
  return same_bits<Bits>(_mm256_permutevar8x32_epi32(
      kSigned ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high),
      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#elif defined(SLIMSTEP_NEON)
  auto halves = [&](int i) SLIMSTEP_LAMBDA {
    return vreinterpretq_u8_u16(
        vuzp1q_u16(vreinterpretq_u16_u32(x[i]), vreinterpretq_u16_u32(x[i + 1])));
  };
  return vreinterpretq_u32_u8(vuzp1q_u8(halves(0), halves(2)));
#else
  const Bytes bytes[] = {to_bytes(x[0]), to_bytes(x[1]), to_bytes(x[2]), to_bytes(x[3])};
  return __builtin_bit_cast(Bits, bytes);
#endif
}

SLIMSTEP_INLINE Floats magnitude(Floats x) { return as_floats(as_bits(x) & 0x7FFFFFFFU); }

/// For an x that is at most 1.
SLIMSTEP_INLINE Floats positive_share(Floats x) {
  const auto bits = same_bits<Ints>(x);
  return same_bits<Floats>(bits > 0 ? bits : Ints{});
}

/// Rounded down, and at most 255, for an x above −1.
SLIMSTEP_INLINE Bits saturated_byte(Floats x) {
  const Bits whole = truncated(x);
  return whole < 255U ? whole : 255U - Bits{};
}

/// As a signed integer.
SLIMSTEP_INLINE Bits nearest_byte(Floats x) {
#if defined(__AVX512F__)
  return same_bits<Bits>(_mm512_cvtps_epi32(x));
#elif defined(__AVX2__)
  return same_bits<Bits>(_mm256_cvtps_epi32(x));
#elif defined(SLIMSTEP_NEON)
  return same_bits<Bits>(vcvtnq_s32_f32(x));
#else
  // Beside this number a float's last place is 1, so the addition rounds.
  return as_bits(x + 0x1.8p23F) - scalar_bits(0x1.8p23F);
#endif
}

/// x, but zero where `source` is. As a signed integer, `source` must not be negative.
SLIMSTEP_INLINE Bits zero_with(Bits x, Bits source) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return same_bits<Bits>(_mm256_sign_epi32(same_bits<__m256i>(x), same_bits<__m256i>(source)));
#else
  return source == 0U ? Bits{} : x;
#endif
}

SLIMSTEP_INLINE Bits lane_indices() {
  Bits indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

SLIMSTEP_INLINE WideProduct multiply_wide(Bits a, std::uint32_t b) {
  const auto pairs = same_bits<Longs>(a);
  const Longs factor = Longs{} + b;
  const auto even = same_bits<Bits>(multiply_even(pairs, factor) >> 32);
  const auto odd = same_bits<Bits>(multiply_even(pairs >> 32, factor));
  return {(lane_indices() & 1U) != 0U ? odd : even, a * b};
}

/// The lanes that `indices` name, of `low` followed by `high`.
SLIMSTEP_INLINE Floats picked(Floats low, Floats high, Bits indices) {
#ifdef __clang__
  Floats x{};
  for (int i = 0; i < kLanes; ++i) x[i] = (indices[i] < kLanes ? low : high)[indices[i] % kLanes];
  return x;
#else
  return __builtin_shuffle(low, high, indices);
#endif
}

SLIMSTEP_INLINE void transpose(Floats (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  Floats pairs[kLanes];
  SLIMSTEP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  SLIMSTEP_UNROLL
  for (int i = 0; i < 4; ++i) {
    auto quad = [&](int first) SLIMSTEP_LAMBDA {
      const Floats a = pairs[first + i / 2];
      const Floats b = pairs[first + i / 2 + 2];
      return i % 2 == 0 ? _mm256_shuffle_ps(a, b, 0x44) : _mm256_shuffle_ps(a, b, 0xEE);
    };
    rows[i] = _mm256_permute2f128_ps(quad(0), quad(4), 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quad(0), quad(4), 0x31);
  }
#else
  // Each round interleaves the two halves, which rotates the bits of an element's position by one.
  const Bits low = lane_indices() / 2 + lane_indices() % 2 * kLanes;
  SLIMSTEP_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
    SLIMSTEP_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      next[i] = picked(rows[i / 2], rows[(i + kLanes) / 2], i % 2 == 0 ? low : low + kLanes / 2);
    }
    __builtin_memcpy(rows, next, sizeof(next));
  }
#endif
}

/// Combines the lanes as a tree, in one fixed order.
template <class Vector, class Combine>
SLIMSTEP_INLINE auto across_lanes(Vector x, Combine combine) {
  SLIMSTEP_UNROLL
  for (std::uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
#ifdef __clang__
    Vector other = x;
    for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ distance];
#else
    const Vector other = __builtin_shuffle(x, lane_indices() ^ distance);
#endif
    x = combine(x, other);
  }
  return x[0];
}

SLIMSTEP_INLINE std::uint32_t most_of_lanes(Bits x) {
  return across_lanes(x, [](Bits a, Bits b) { return a > b ? a : b; });
}

SLIMSTEP_INLINE float most_of_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return larger_of(a, b); });
}

SLIMSTEP_INLINE float sum_lanes(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; });
}

/// Adds x² to two sums in turn, so that an addition need not wait for the one before it.
SLIMSTEP_INLINE void add_square(Floats& sum, Floats& other, Floats x) {
  const Floats next = other + x * x;
  other = sum;
  sum = next;
}

// `compressed` moves the lanes whose bit is set to the front, and leaves anything after them.
// `expanded` is its inverse, with zeros in the other lanes.
#if defined(__AVX512F__)
SLIMSTEP_INLINE Floats compressed(Floats x, std::uint32_t bits) {
  return _mm512_maskz_compress_ps(static_cast<__mmask16>(bits), x);
}
SLIMSTEP_INLINE Floats expanded(Floats x, std::uint32_t bits) {
  return _mm512_maskz_expand_ps(static_cast<__mmask16>(bits), x);
}
#elif defined(__AVX2__)
/// For each mask, the lane that each lane comes from. A negative one is to be zero.
struct LaneOrders {
  std::int8_t compress[256][kLanes] = {}, expand[256][kLanes] = {};
  constexpr LaneOrders() {
    for (int bits = 0; bits < 256; ++bits) {
      std::int8_t next = 0;
      for (std::int8_t lane = 0; lane < kLanes; ++lane) {
        expand[bits][lane] = -1;
        if ((bits >> lane & 1) == 0) continue;
        expand[bits][lane] = next;
        compress[bits][next++] = lane;
      }
    }
  }
};
inline constexpr LaneOrders kLaneOrders;

SLIMSTEP_INLINE __m256i lane_order(const std::int8_t* order) {
  return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(order)));
}
SLIMSTEP_INLINE Floats compressed(Floats x, std::uint32_t bits) {
  return _mm256_permutevar8x32_ps(x, lane_order(kLaneOrders.compress[bits]));
}
SLIMSTEP_INLINE Floats expanded(Floats x, std::uint32_t bits) {
  const __m256i order = lane_order(kLaneOrders.expand[bits]);
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(x, order), Floats{}, same_bits<__m256>(order));
}
#else
SLIMSTEP_INLINE Floats compressed(Floats x, std::uint32_t bits) {
  Floats result{};
  for (std::uint32_t lane = 0, next = 0; lane < kLanes; next += bits >> lane++ & 1U) {
    result[next] = x[lane];
  }
  return result;
}
SLIMSTEP_INLINE Floats expanded(Floats x, std::uint32_t bits) {
  Floats result{};
  for (std::uint32_t lane = 0, next = 0; lane < kLanes; next += bits >> lane++ & 1U) {
    result[lane] = (bits >> lane & 1U) != 0 ? x[next] : 0;
  }
  return result;
}
#endif

SLIMSTEP_INLINE bool all_lanes(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(same_bits<__m512i>(mask)) == 0xFFFF;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(same_bits<__m256>(mask)) == 0xFF;
#elif defined(__SSE2__)
  return _mm_movemask_ps(same_bits<__m128>(mask)) == 0xF;
#elif defined(SLIMSTEP_NEON)
  return vminvq_u32(same_bits<Bits>(mask)) != 0;
#else
  return across_lanes(mask, [](Mask a, Mask b) { return a & b; }) != 0;
#endif
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

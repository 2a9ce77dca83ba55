// Everything that is particular to NVIDIA's runtime and hardware. The tests' emulator stands in
// for this file and runtime.cu, and a port to another GPU would replace them.
#pragma once

#ifdef SLIMSTEP_EMULATED
#include "tests/emulator/runtime.h"
#else

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define SLIMSTEP_INLINE __device__ __forceinline__
#define SLIMSTEP_UNROLL _Pragma("unroll")
#define SLIMSTEP_ROLLED _Pragma("unroll 1")
#define SLIMSTEP_HARDWARE_F16

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr int kWarpSize = 32;

/// The value that lane (this lane xor `distance`) holds. The whole warp must call it.
template <class T>
SLIMSTEP_INLINE T exchange(T value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, distance);
}

/// The whole warp must call these two.
SLIMSTEP_INLINE bool any_lane(bool x) { return __any_sync(0xFFFFFFFFU, x) != 0; }

SLIMSTEP_INLINE std::uint32_t most_of_lanes(std::uint32_t x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xFFFFFFFFU, x);
#else
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) x = max(x, exchange(x, distance));
  return x;
#endif
}

/// Eight floats, which move as two adjacent halves.
struct Sector {
  uint4 low, high;
};

/// Packs move to and from global memory through these, where the emulator can count them.
template <class T>
SLIMSTEP_INLINE T get(const T* from, bool present = true) {
  return present ? *from : T{};
}

template <class T>
SLIMSTEP_INLINE void put(T* to, const T& value, bool present) {
  if (present) *to = value;
}

// nvcc splits a plain wide store, to share its instructions with the narrow ones beside it.
SLIMSTEP_INLINE void put(uint2* to, uint2 value, bool present) {
  if (present) __stwb(to, value);
}
SLIMSTEP_INLINE void put(uint4* to, uint4 value, bool present) {
  if (present) __stwb(to, value);
}
SLIMSTEP_INLINE void put(Sector* to, const Sector& value, bool present) {
  put(&to->low, value.low, present);
  put(&to->high, value.high, present);
}

SLIMSTEP_INLINE std::uint32_t byte_in(std::uint32_t word, int index) {
  return __byte_perm(word, 0, 0x4440 + index);
}

SLIMSTEP_INLINE std::uint32_t signed_byte_in(std::uint32_t word, int index) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x8880 + 0x1111 * index));
  return word;
}

SLIMSTEP_INLINE std::uint32_t halves_of(std::uint32_t a, std::uint32_t b, int half) {
  return __byte_perm(a, b, 0x5410 + 0x2222 * half);
}

SLIMSTEP_INLINE std::uint32_t low_bytes(std::uint32_t a, std::uint32_t b, std::uint32_t c,
                                        std::uint32_t d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

/// For a normal x. `rsqrtf` spends three more instructions on subnormal ones.
SLIMSTEP_INLINE float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Rounded down, into [0, 255].
SLIMSTEP_INLINE std::uint32_t saturated_byte(float x) {
  std::uint32_t byte = 0;
  asm("cvt.rzi.sat.u8.f32 %0, %1;" : "=r"(byte) : "f"(x));
  return byte;
}

/// For an x that is at most 1. The instruction that makes x does this too.
SLIMSTEP_INLINE float positive_share(float x) { return __saturatef(x); }

/// It takes a subnormal x as zero.
SLIMSTEP_INLINE float rough_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// For a `divisor` that is normal, as its reciprocal must be.
SLIMSTEP_INLINE float quotient(float x, float divisor) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(divisor));
  return x * divisor;
}

/// Makes the compiler read a job's fields again. It would read them before the loop, and spill
/// them.
template <class Job>
SLIMSTEP_INLINE const Job& afresh(const Job& job) {
  int zero = 0;
  asm volatile("" : "+r"(zero));
  return (&job)[zero];
}

SLIMSTEP_INLINE int count_bits(std::uint32_t x) { return __popc(x); }

// Integers only, whose sum does not depend on the order.
SLIMSTEP_INLINE void add_atomically(int* to, int x) { atomicAdd(to, x); }
SLIMSTEP_INLINE void add_atomically(std::int64_t* to, int x) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(x));
}

SLIMSTEP_INLINE float from_f16(std::uint32_t code) {
  return __half2float(__ushort_as_half(static_cast<unsigned short>(code)));
}

SLIMSTEP_INLINE std::uint32_t nearest_f16(float x) { return __half_as_ushort(__float2half_rn(x)); }

/// Throws, with the versions of the driver and the build, and the remedy.
[[noreturn]] void fail_to_launch(cudaError_t status);

template <class Argument>
void launch(void (*kernel)(Argument), unsigned blocks, unsigned threads, void* stream,
            const Argument& argument) {
  void* arguments[] = {const_cast<Argument*>(&argument)};
  const cudaError_t status =
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                       arguments, 0, static_cast<cudaStream_t>(stream));
  if (status != cudaSuccess) fail_to_launch(status);
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET

#endif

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
SLIMSTEP_INLINE void put(uint2* to, uint2 value) { __stwb(to, value); }
SLIMSTEP_INLINE void put(uint4* to, uint4 value) { __stwb(to, value); }
SLIMSTEP_INLINE void put(Sector* to, const Sector& value) {
  put(&to->low, value.low);
  put(&to->high, value.high);
}

/// For a normal x. `rsqrtf` spends three more instructions on subnormal ones.
SLIMSTEP_INLINE float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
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

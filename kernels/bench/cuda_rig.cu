#include <cuda_runtime.h>

#include <stdexcept>

#include "kernels/bench/rig.h"

namespace slimstep::kernels::bench {
namespace {

constexpr int kThreads = 256;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

Block allocate(std::int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

void upload(void* to, const void* from, std::int64_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice));
}

/// The zeros never make it write, but the compiler cannot know.
__global__ void read_zeros(int4* data, int count) {
  const int i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (i >= count) return;
  const int4 value = data[i];
  if ((value.x | value.y | value.z | value.w) != 0) data[i] = {};
}

/// It only reads, so that the timed work has no lines to write back. It also keeps the GPU busy
/// while the host launches that work, so that events time no gap.
void flush_l2() {
  static const int bytes = [] {
    int l2 = 0;
    check(cudaDeviceGetAttribute(&l2, cudaDevAttrL2CacheSize, 0));
    return 4 * l2;
  }();
  static const Block zeros = [] {
    Block block = allocate(bytes);
    check(cudaMemset(block.get(), 0, bytes));
    return block;
  }();
  const int count = bytes / static_cast<int>(sizeof(int4));
  read_zeros<<<count / kThreads + 1, kThreads>>>(static_cast<int4*>(zeros.get()), count);
  check(cudaGetLastError());
}

struct Event {
  cudaEvent_t id = nullptr;
  Event() { check(cudaEventCreate(&id)); }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(id); }
};

double seconds(const std::function<void()>& work) {
  const Event start;
  const Event end;
  flush_l2();
  check(cudaEventRecord(start.id));
  work();
  check(cudaEventRecord(end.id));
  check(cudaEventSynchronize(end.id));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.id, end.id));
  return milliseconds / 1e3;
}

__global__ void stream_quads(float4* y, const float4* x, std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float4 a = y[i];
  const float4 b = x[i];
  y[i] = {a.x + 0.5F * b.x, a.y + 0.5F * b.y, a.z + 0.5F * b.z, a.w + 0.5F * b.w};
}

void stream(float* y, const float* x, std::int64_t count) {
  stream_quads<<<static_cast<unsigned>(count / 4 / kThreads + 1), kThreads>>>(
      reinterpret_cast<float4*>(y), reinterpret_cast<const float4*>(x), count / 4);
  check(cudaGetLastError());
}

}  // namespace

std::vector<Rig> cuda_rigs() {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return {};
  return {{&cuda_backend(), {}, true, allocate, upload, seconds, stream}};
}

}  // namespace slimstep::kernels::bench

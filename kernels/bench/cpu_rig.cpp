#include <omp.h>

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "kernels/bench/rig.h"
#include "kernels/partition.h"

namespace slimstep::kernels::bench {
namespace {

/// One equal part for each thread, as torch has it.
void parallel_for(std::int64_t count, void (*body)(void*, std::int64_t, std::int64_t),
                  void* context) {
#pragma omp parallel
  {
    const Range part(omp_get_thread_num(), ceil_div(count, omp_get_num_threads()), count);
    if (part.size() > 0) body(context, part.begin, part.end);
  }
}

Block allocate(std::int64_t bytes) {
  void* data = std::aligned_alloc(64, (bytes / 64 + 1) * 64);
  if (data == nullptr) throw std::bad_alloc();
  return {data, std::free};
}

void upload(void* to, const void* from, std::int64_t bytes) { std::memcpy(to, from, bytes); }

double seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void stream_part(float* y, const float* x, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) y[i] += 0.5F * x[i];
}

void stream(float* y, const float* x, std::int64_t count) {
#pragma omp parallel
  {
    const Range part(omp_get_thread_num(), ceil_div(count, omp_get_num_threads()), count);
    if (part.size() > 0) stream_part(y + part.begin, x + part.begin, part.size());
  }
}

}  // namespace

std::vector<Rig> cpu_rigs() {
  std::vector<Rig> rigs;
  for (const Backend* backend : cpu_backends()) {
    rigs.push_back({backend, {nullptr, parallel_for}, false, allocate, upload, seconds, stream});
  }
  return rigs;
}

}  // namespace slimstep::kernels::bench

// What a benchmark needs of a backend: its memory, its clock, and a streaming kernel to match.
#pragma once

#include <functional>
#include <memory>

#include "kernels/backend.h"

namespace slimstep::kernels::bench {

using Block = std::shared_ptr<void>;

struct Rig {
  const Backend* backend;
  Queue queue;
  bool is_gpu;

  Block (*allocate)(std::int64_t bytes);
  void (*upload)(void* to, const void* from, std::int64_t bytes);
  double (*seconds)(const std::function<void()>& work);
  /// y += x/2, which moves 12 bytes an element.
  void (*stream)(float* y, const float* x, std::int64_t count);
};

/// One for each instruction set that the processor runs.
std::vector<Rig> cpu_rigs();

/// Empty without a GPU. Defined only in a build with CUDA.
std::vector<Rig> cuda_rigs();

}  // namespace slimstep::kernels::bench

// The kernels and the queue that serve a torch device.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/backend.h"

namespace slimstep::ops {

struct Device {
  at::Device id;
  const kernels::Backend* backend;
  kernels::Queue queue;

  /// Uses the device's current stream. Throws while that stream is capturing a CUDA graph.
  static Device open(at::Device id);

  /// The same for work that a graph may replay.
  static Device open_capturable(at::Device id);

  /// The meta device, on which kernels do nothing: for finding out what a step would take.
  static Device rehearsal() { return {at::kMeta, nullptr, {}}; }

  template <class Job>
  void run(kernels::Kernel<Job> kernels::Backend::*kernel, std::span<const Job> jobs) const {
    if (!jobs.empty() && backend != nullptr) (backend->*kernel)(jobs, queue);
  }

  template <class Job>
  void run_one(kernels::Kernel<Job> kernels::Backend::*kernel, const Job& job) const {
    run(kernel, std::span<const Job>(&job, 1));
  }
};

bool has_cuda();

/// Whether ATen multiplies matrices of this type into an fp32 result on the device.
bool has_mixed_products(at::Device device, at::ScalarType type);

/// For tests and trials: serves CPU tensors with `backend`. Null restores the usual one.
void replace_cpu_backend(const kernels::Backend* backend);

/// Whether the tensor is an ordinary dense one, with memory of its own.
bool is_plain(const at::Tensor& tensor);

/// Each throws a ValueError that starts with `describe()`. The last is the other two together.
void check_plain(const at::Tensor& tensor, const std::function<std::string()>& describe);
void check_device_and_type(const at::Tensor& tensor, const std::function<std::string()>& describe);
void check_supported(const at::Tensor& tensor, const std::function<std::string()>& describe);

kernels::Dtype dtype_of(const at::Tensor& tensor);

/// The address of element `index` of a contiguous tensor, which may be on the meta device.
template <class T = void>
T* element(const at::Tensor& tensor, std::int64_t index = 0) {
  void* address = static_cast<char*>(tensor.data_ptr()) + index * tensor.element_size();
  return static_cast<T*>(address);
}

}  // namespace slimstep::ops

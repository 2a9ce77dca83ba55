// Sums of squares. ATen's norm would copy a 16-bit tensor to fp32, or round its result to 16 bits.
#pragma once

#include "csrc/ops/device.h"

namespace slimstep::ops {

/// Reads many tensors of one device in one pass, and writes partial sums for one after the other.
class NormPass {
 public:
  static std::int64_t floats_for(const at::Tensor& tensor);

  NormPass(float* sums, at::Device device);

  /// The tensor must last until `run`.
  void add(const at::Tensor& tensor);
  void run();

 private:
  float* next_;
  Device device_;
  at::Tensor unread_flag_;
  std::vector<kernels::ReduceJob> jobs_;
};

/// As an fp64 scalar on the tensor's device.
at::Tensor squared_norm(const at::Tensor& tensor);

}  // namespace slimstep::ops

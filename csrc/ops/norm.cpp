#include "csrc/ops/norm.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

namespace slimstep::ops {
namespace {

constexpr std::int64_t kSummedLength = 4096;

}  // namespace

std::int64_t NormPass::floats_for(const at::Tensor& tensor) {
  return kernels::ceil_div(tensor.numel(), kSummedLength);
}

NormPass::NormPass(float* sums, at::Device device)
    : next_(sums),
      device_(Device::open(device)),
      unread_flag_(at::empty({1}, at::dtype(at::kFloat).device(device))) {}

void NormPass::add(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  const std::int64_t whole = dense.numel() / kSummedLength;
  auto add_rows = [&](std::int64_t first, std::int64_t count, std::int64_t length) {
    if (count * length == 0) return;
    jobs_.push_back({.gradient = {element(dense, first * kSummedLength), dtype_of(dense)},
                     .shard = kernels::Shard::whole(count, length),
                     .squared_norms = std::exchange(next_, next_ + count),
                     .skipped = unread_flag_.data_ptr<float>()});
  };
  add_rows(0, whole, kSummedLength);
  add_rows(whole, 1, dense.numel() % kSummedLength);
  if (!dense.is_same(tensor)) run();  // So that one copy exists at a time.
}

void NormPass::run() {
  device_.run<kernels::ReduceJob>(&kernels::Backend::reduce, jobs_);
  jobs_.clear();
}

at::Tensor squared_norm(const at::Tensor& tensor) {
  const c10::DeviceGuard guard(tensor.device());
  const at::Tensor sums =
      at::empty({NormPass::floats_for(tensor)}, tensor.options().dtype(at::kFloat));
  NormPass pass(sums.data_ptr<float>(), tensor.device());
  pass.add(tensor);
  pass.run();
  return sums.sum(at::kDouble);
}

}  // namespace slimstep::ops

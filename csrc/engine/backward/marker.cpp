#include "csrc/engine/backward/marker.h"

#include <ATen/ops/_lazy_clone.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/variable.h>

namespace slimstep::detail {
namespace {

constexpr const char* kMarkerName = "slimstep's marker";

/// Writing to it does not count as writing to the tensor.
at::Tensor first_element(const at::Tensor& tensor) {
  return tensor.variable_data().as_strided({}, {});
}

}  // namespace

std::optional<at::Tensor> Marker::leave(const std::vector<Param*>& params, const at::Tensor& norm) {
  const at::Tensor* smallest = nullptr;
  for (const Param* param : params) {
    const std::int64_t size = param->leaf.numel();
    if (size == 0 || !param->is_trainable) continue;
    if (smallest != nullptr && size >= smallest->numel()) continue;
    smallest = &param->leaf;
    is_sharded_ = param->layout.placement != nullptr;
    position_ = param->position;
  }
  if (smallest == nullptr) return std::nullopt;
  if (is_sharded_) {
    alias_ = smallest->mutable_grad() = at::zeros_like(*smallest);
    return *smallest;
  }
  at::Tensor zeros = at::zeros(smallest->sizes(), smallest->options());
  // With the parameter's strides, as autograd would give it.
  if (smallest->is_non_overlapping_and_dense()) {
    zeros = zeros.as_strided(smallest->sizes(), smallest->strides());
  }
  value_ = first_element(zeros).copy_(norm).clone();
  const at::Tensor& gradient = smallest->mutable_grad() = zeros.variable_data();
  torch::autograd::impl::set_name(gradient, kMarkerName);
  alias_ = gradient.detach();
  return *smallest;
}

void Marker::watch_shard(const at::Tensor& shard) {
  // Clipping changes neither a DTensor's version nor a zero. But a write parts it from a lazy copy.
  shard_ = shard;
  value_ = at::_lazy_clone(shard);
}

const at::Tensor* Marker::holder(Params all) const {
  return position_ < std::ssize(all) ? &all[position_].leaf : nullptr;
}

bool Marker::was_changed(Params all) {
  if (!is_out()) return false;
  if (is_sharded_) {
    return !all.empty() && shard_.defined() && shard_.const_data_ptr() != value_.const_data_ptr();
  }
  const at::Tensor* param = holder(all);
  const at::Tensor& now = param != nullptr && param->grad().defined() ? param->grad() : alias_;
  const bool was_written = alias_._version() != 0;
  // LibTorch's clip_grad_norm_ leaves the version alone, so it shows only when it binds. That is
  // likeliest at first, and reading the value waits for a GPU.
  constexpr std::int64_t kReadingsOnGpu = 10;
  if (!was_written && now.is_alias_of(alias_) && !now.is_cpu() && ++readings_ > kReadingsOnGpu) {
    return false;
  }
  const auto value = first_element(now).item<double>();
  const auto norm = value_.item<double>();
  if (value == 0 && norm != 0) return false;
  // The margin is for a model that has been converted to another type.
  return was_written || std::abs(value - norm) > 0.01 * norm;
}

void Marker::take_back(Params all) {
  if (!is_out()) return;
  if (const at::Tensor* param = holder(all)) {
    param->mutable_grad().reset();
    all[position_].gradient.reset();
  }
  alias_.reset();
}

void Marker::abandon_if_sharded() {
  if (is_sharded_) alias_.reset();
}

bool is_marker(const at::Tensor& gradient) {
  return gradient.name() == kMarkerName && gradient._version() == 0;
}

}  // namespace slimstep::detail

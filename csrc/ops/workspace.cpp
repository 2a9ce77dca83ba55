#include "csrc/ops/workspace.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include "csrc/ops/memory.h"

namespace slimstep::ops {

void* Workspace::take_bytes(std::int64_t bytes) {
  // What cuBLAS wants; it also keeps two threads' pieces off one cache line.
  constexpr std::int64_t kAlignment = 256;
  if (!block_.defined()) block_ = allocate({peak_}, at::kByte, device_);
  const std::int64_t offset = used_;
  std::erase_if(overflow_, [&](const auto& piece) { return piece.first >= offset; });
  used_ += (std::max<std::int64_t>(bytes, 1) + kAlignment - 1) / kAlignment * kAlignment;
  peak_ = std::max(peak_, used_);
  if (device_.is_meta()) return this;  // Any address will do, since no kernel reads it.
  if (used_ <= block_.numel()) return block_.data_ptr<std::uint8_t>() + offset;
  return overflow_.emplace_back(offset, allocate({used_ - offset}, at::kByte, device_))
      .second.data_ptr();
}

at::Tensor Workspace::take(at::IntArrayRef sizes, at::ScalarType type) {
  const auto width = static_cast<std::int64_t>(c10::elementSize(type));
  return view(take_bytes(c10::multiply_integers(sizes) * width), sizes, type);
}

at::Tensor Workspace::view(void* data, at::IntArrayRef sizes, at::ScalarType type) const {
  if (device_.is_meta()) return allocate(sizes, type, device_);
  return at::from_blob(data, sizes, at::TensorOptions(device_).dtype(type));
}

void Workspace::reset() {
  used_ = 0;
  overflow_.clear();
  if (block_.defined() && block_.numel() < peak_) block_.reset();
}

void Workspace::rest() {
  reset();
  if (!device_.is_cpu()) {
    block_.reset();
  } else if (!block_.defined()) {
    block_ = allocate({peak_}, at::kByte, device_);
  }
}

}  // namespace slimstep::ops

// Checked views of the tensors that the temporal code reads and writes.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace slimstep::temporal {

template <class T>
std::span<T> elements(const at::Tensor& tensor, const char* name, at::IntArrayRef sizes,
                      at::Device device = at::kCPU) {
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<std::remove_const_t<T>>::value;
  TORCH_CHECK_VALUE(tensor.device() == device && tensor.is_contiguous() &&
                        tensor.scalar_type() == kType && tensor.sizes() == sizes,
                    name, " must be a contiguous ", kType, " tensor of shape ", sizes, " on ",
                    device, ", but is ", tensor.toString(), tensor.sizes());
  return {static_cast<T*>(tensor.data_ptr()), static_cast<std::size_t>(tensor.numel())};
}

/// The same for indices, which must lie in [least, end).
inline std::span<const std::int64_t> indices(const at::Tensor& tensor, const char* name,
                                             at::IntArrayRef sizes, std::int64_t end,
                                             std::int64_t least = 0) {
  const auto values = elements<const std::int64_t>(tensor, name, sizes);
  for (const std::int64_t value : values) {
    TORCH_CHECK_VALUE(value >= least && value < end, name, " has ", value, ", which is not in [",
                      least, ", ", end, ")");
  }
  return values;
}

}  // namespace slimstep::temporal

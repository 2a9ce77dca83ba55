#include "csrc/ops/int8.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/ops/memory.h"
#include "kernels/partition.h"

namespace slimstep::ops {
namespace {

// It travels with the tensor itself, so the optimizers find it however the tensor reaches them.
struct Attachment : c10::BackendMeta {
  explicit Attachment(Int8Matrix matrix) : matrix(std::move(matrix)) {}
  Int8Matrix matrix;
};

std::array<std::int64_t, 3> range_sizes(std::int64_t rows, std::int64_t cols) {
  return {rows, kernels::Runs(rows, cols).per_row, 2};
}

std::string describe_codes() { return "an int8 weight"; }

}  // namespace

Int8Matrix Int8Matrix::zeros(std::int64_t rows, std::int64_t cols, at::Device device) {
  return {allocate({rows, cols}, at::kByte, device).zero_(),
          at::zeros(range_sizes(rows, cols), at::dtype(at::kFloat).device(device))};
}

void Int8Matrix::check() const {
  TORCH_CHECK_VALUE(
      codes.dim() == 2 && codes.scalar_type() == at::kByte && codes.is_contiguous() &&
          ranges.scalar_type() == at::kFloat && ranges.is_contiguous() &&
          ranges.sizes() == at::IntArrayRef(range_sizes(codes.size(0), codes.size(1))) &&
          ranges.device() == codes.device(),
      "an int8 weight is damaged: its codes are ", codes.toString(), codes.sizes(),
      " and its ranges ", ranges.toString(), ranges.sizes());
}

kernels::Weights Int8Matrix::weights(std::int64_t first_row) const {
  return {
      .data = element(codes, first_row * codes.size(1)),
      .ranges = static_cast<kernels::AffineRange*>(ranges.data_ptr()) + first_row * ranges.size(1)};
}

void Int8Matrix::encode(const at::Tensor& values, std::optional<std::uint32_t> seed) const {
  const at::NoGradGuard no_grad;
  check_plain(codes, describe_codes);
  const at::Tensor source =
      values.to(codes.device()).expand(codes.sizes()).resolve_neg().contiguous();
  check_supported(source, [] { return "the tensor to quantize"; });
  if (source.numel() == 0) return;
  const auto [least, most] = at::aminmax(source);
  TORCH_CHECK_VALUE(std::isfinite(most.item<float>() - least.item<float>()),
                    "weights that are not finite cannot be quantized");
  const c10::DeviceGuard guard(codes.device());
  const Device device = Device::open(codes.device());
  // Encoding is a step from zero, by the values.
  codes.zero_();
  ranges.zero_();
  const at::Tensor not_skipped = at::zeros({1}, ranges.options());
  kernels::UpdateJob job{.weights = weights(),
                         .direction = {source.data_ptr(), dtype_of(source)},
                         .shard = kernels::Shard::whole(codes.size(0), codes.size(1)),
                         .step = {.size = -1},
                         .skipped = not_skipped.data_ptr<float>()};
  job.weights.stochastic = seed.has_value();
  job.weights.noise_seed = seed.value_or(0);
  device.run_one(&kernels::Backend::update, job);
}

void Int8Matrix::decode_into(const at::Tensor& out, std::int64_t first_row) const {
  check_plain(codes, describe_codes);
  check_supported(out, describe_codes);
  const c10::DeviceGuard guard(codes.device());
  Device::open_capturable(codes.device())
      .run_one(&kernels::Backend::dequantize, {.from = weights(first_row),
                                               .rows = out.size(0),
                                               .cols = codes.size(1),
                                               .out = out.data_ptr(),
                                               .dtype = dtype_of(out)});
}

at::Tensor Int8Matrix::decoded(at::ScalarType type) const {
  check();
  at::Tensor out = at::empty(codes.sizes(), codes.options().dtype(type));
  decode_into(out);
  return out;
}

void attach_int8(const at::Tensor& stand_in, const Int8Matrix& matrix) {
  matrix.check();
  stand_in.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Attachment>(matrix));
}

const Int8Matrix* int8_of(const at::Tensor& tensor) {
  const auto* found = dynamic_cast<Attachment*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return found == nullptr ? nullptr : &found->matrix;
}

}  // namespace slimstep::ops

#include "csrc/formats/int8.h"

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

/// Calls `body(first_row, band)` with room for a few rows in fp32.
template <class Body>
void for_each_band(const at::Tensor& codes, Body body) {
  const std::int64_t elements = std::int64_t{1} << (codes.is_cpu() ? 18 : 24);
  const std::int64_t rows = codes.size(0);
  const std::int64_t length = std::clamp<std::int64_t>(elements / codes.size(1), 1, rows);
  const at::Tensor room = at::empty({length, codes.size(1)}, codes.options().dtype(at::kFloat));
  for (std::int64_t row = 0; row < rows; row += length) {
    body(row, room.narrow(0, 0, std::min(length, rows - row)));
  }
}

void encode_band(const Int8Matrix& matrix, std::int64_t first_row, const at::Tensor& band,
                 std::optional<std::uint32_t> seed) {
  // Encoding is a step from zero, by the values.
  matrix.codes.narrow(0, first_row, band.size(0)).zero_();
  matrix.ranges.narrow(0, first_row, band.size(0)).zero_();
  const at::Tensor not_skipped = at::zeros({1}, band.options());
  kernels::UpdateJob job{.weights = matrix.weights(first_row),
                         .direction = {band.data_ptr(), kernels::Dtype::F32},
                         .shard = kernels::Shard::whole(matrix.codes.size(0), band.size(1)),
                         .step = {.size = -1},
                         .skipped = not_skipped.data_ptr<float>()};
  job.shard.rows = band.size(0);
  job.shard.row_offset = first_row;
  job.weights.stochastic = seed.has_value();
  job.weights.noise_seed = seed.value_or(0);
  Device::open(band.device()).run_one(&kernels::Backend::update, job);
}

void decode_codes(const Int8Matrix& matrix, std::int64_t first_row, const at::Tensor& out) {
  Device::open_capturable(out.device())
      .run_one(&kernels::Backend::dequantize, {.from = matrix.weights(first_row),
                                               .rows = out.size(0),
                                               .cols = matrix.codes.size(1),
                                               .out = out.data_ptr(),
                                               .dtype = dtype_of(out)});
}

}  // namespace

Int8Matrix Int8Matrix::zeros(std::int64_t rows, std::int64_t cols, at::Device device) {
  return {allocate({rows, cols}, at::kByte, device).zero_(),
          at::zeros(range_sizes(rows, cols), at::dtype(at::kFloat).device(device)),
          Outliers::none(device)};
}

void Int8Matrix::check() const {
  TORCH_CHECK_VALUE(
      codes.dim() == 2 && codes.scalar_type() == at::kByte && codes.is_contiguous() &&
          ranges.scalar_type() == at::kFloat && ranges.is_contiguous() &&
          ranges.sizes() == at::IntArrayRef(range_sizes(codes.size(0), codes.size(1))) &&
          ranges.device() == codes.device(),
      "an int8 weight is damaged: its codes are ", codes.toString(), codes.sizes(),
      " and its ranges ", ranges.toString(), ranges.sizes());
  const auto& [places, values] = outliers;
  TORCH_CHECK_VALUE(places.scalar_type() == at::kLong && values.scalar_type() == at::kFloat &&
                        places.dim() == 1 && values.dim() == 1 &&
                        places.device() == codes.device() && values.device() == codes.device(),
                    "an int8 weight is damaged: its outliers are ", places.toString(),
                    places.sym_sizes(), " and ", values.toString(), values.sym_sizes());
}

void Int8Matrix::check_stored() const {
  check();
  const auto& [places, values] = outliers;
  TORCH_CHECK_VALUE(places.numel() == values.numel() &&
                        (outliers.empty() || places.is_meta() ||
                         (places.ge(0).logical_and(places.lt(codes.numel())).all().item<bool>() &&
                          places.diff().gt(0).all().item<bool>())),
                    "an int8 weight is damaged: its outliers are not at rising places inside it");
}

kernels::Weights Int8Matrix::weights(std::int64_t first_row) const {
  return {
      .data = element(codes, first_row * codes.size(1)),
      .ranges = static_cast<kernels::AffineRange*>(ranges.data_ptr()) + first_row * ranges.size(1)};
}

void Int8Matrix::encode(const at::Tensor& values, std::optional<std::uint32_t> seed) const {
  const at::NoGradGuard no_grad;
  check_plain(codes, describe_codes);
  const at::Tensor source = values.to(codes.device()).expand(codes.sizes());
  check_supported(source, [] { return "the tensor to quantize"; });
  if (source.numel() == 0) return;
  const auto [least, most] = at::aminmax(source);
  TORCH_CHECK_VALUE(std::isfinite(most.item<float>() - least.item<float>()),
                    "weights that are not finite cannot be quantized");
  const c10::DeviceGuard guard(codes.device());
  outliers.clear();
  for_each_band(codes, [&](std::int64_t row, const at::Tensor& band) {
    band.copy_(source.narrow(0, row, band.size(0)));
    outliers.merge(Outliers::taken_from(band), row * band.size(1));
    encode_band(*this, row, band, seed);
  });
}

void Int8Matrix::separate_outliers() const {
  if (codes.numel() == 0) return;
  const c10::DeviceGuard guard(codes.device());
  for_each_band(codes, [&](std::int64_t row, const at::Tensor& band) {
    decode_codes(*this, row, band);
    const Outliers found = Outliers::taken_from(band);
    if (found.empty()) return;
    outliers.merge(found, row * band.size(1));
    encode_band(*this, row, band, std::nullopt);
  });
}

void Int8Matrix::decode_into(const at::Tensor& out, std::int64_t first_row) const {
  check_plain(codes, describe_codes);
  check_supported(out, describe_codes);
  const c10::DeviceGuard guard(codes.device());
  decode_codes(*this, first_row, out);
  outliers.add_to(out, first_row * codes.size(1), /*is_whole=*/out.size(0) == codes.size(0));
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

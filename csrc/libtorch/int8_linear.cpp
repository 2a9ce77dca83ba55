#include <slimstep/int8_linear.h>
#include <torch/serialize/archive.h>

#include "csrc/formats/int8.h"
#include "csrc/formats/linear.h"

namespace slimstep {
namespace {

at::Tensor stand_in(const at::Tensor& codes, torch::Dtype dtype) {
  return at::full({1}, NAN, codes.options().dtype(dtype)).expand(codes.sizes()).detach();
}

ops::Int8Matrix quantized(const at::Tensor& values) {
  auto matrix = ops::Int8Matrix::zeros(values.size(0), values.size(1), values.device());
  matrix.encode(values);
  return matrix;
}

}  // namespace

Int8LinearImpl::Int8LinearImpl(const torch::nn::LinearOptions& options)
    : Int8LinearImpl(torch::nn::Linear(options)) {}

Int8LinearImpl::Int8LinearImpl(const torch::nn::Linear& layer) : options_(layer->options) {
  quantize(layer);
}

void Int8LinearImpl::reset() { quantize(torch::nn::Linear(options_)); }

void Int8LinearImpl::quantize(const torch::nn::Linear& layer) {
  adopt(quantized(layer->weight), options_.bias() ? layer->bias.detach().clone() : at::Tensor(),
        layer->weight.scalar_type());
  weight.set_requires_grad(layer->weight.requires_grad());
  if (options_.bias()) bias.set_requires_grad(layer->bias.requires_grad());
}

/// The tensors keep their identities, so that an optimizer made earlier still has them.
void Int8LinearImpl::adopt(const ops::Int8Matrix& matrix, const at::Tensor& new_bias,
                           torch::Dtype dtype) {
  const at::NoGradGuard no_grad;
  const auto& [codes, ranges, outliers] = matrix;
  if (named_buffers(/*recurse=*/false).is_empty()) {
    weight = register_parameter("weight", stand_in(codes, dtype));
    if (options_.bias()) bias = register_parameter("bias", new_bias);
    codes_ = register_buffer("codes", codes);
    ranges_ = register_buffer("ranges", ranges);
  } else {
    weight.set_data(stand_in(codes, dtype));
    codes_.set_data(codes);
    ranges_.set_data(ranges);
  }
  if (options_.bias()) bias.set_data(new_bias.to(codes.device(), dtype));
  outlier_places_ = outliers.places;
  outlier_values_ = outliers.values;
  ops::attach_int8(weight, stored());
}

ops::Int8Matrix Int8LinearImpl::stored() const {
  return {codes_, ranges_, {outlier_places_, outlier_values_}};
}

torch::Tensor Int8LinearImpl::forward(const torch::Tensor& input) {
  TORCH_CHECK(ops::int8_of(weight) != nullptr, "Int8Linear's weight has been replaced");
  return ops::linear(input, weight, bias.defined() ? std::optional(bias) : std::nullopt);
}

torch::Tensor Int8LinearImpl::dequantized_weight() const {
  return stored().decoded(weight.scalar_type());
}

void Int8LinearImpl::pretty_print(std::ostream& stream) const {
  stream << "slimstep::Int8Linear(in_features=" << options_.in_features()
         << ", out_features=" << options_.out_features()
         << ", bias=" << (options_.bias() ? "true" : "false") << ")";
}

// The base's would convert the codes to floats.
void Int8LinearImpl::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  auto moved = [&](const at::Tensor& part) { return part.to(device, non_blocking); };
  adopt({moved(codes_), moved(ranges_), {moved(outlier_places_), moved(outlier_values_)}}, bias,
        dtype);
}

void Int8LinearImpl::to(torch::Dtype dtype, bool non_blocking) {
  to(weight.device(), dtype, non_blocking);
}

void Int8LinearImpl::to(torch::Device device, bool non_blocking) {
  to(device, weight.scalar_type(), non_blocking);
}

std::shared_ptr<torch::nn::Module> Int8LinearImpl::clone(
    const std::optional<torch::Device>& device) const {
  auto copy = std::static_pointer_cast<Int8LinearImpl>(Cloneable::clone(device));
  copy->outlier_places_ = outlier_places_.clone();
  copy->outlier_values_ = outlier_values_.clone();
  copy->to(copy->codes_.device(), weight.scalar_type());
  return copy;
}

void Int8LinearImpl::save(torch::serialize::OutputArchive& archive) const {
  archive.write("codes", codes_, /*is_buffer=*/true);
  archive.write("ranges", ranges_, /*is_buffer=*/true);
  archive.write("outlier_places", outlier_places_, /*is_buffer=*/true);
  archive.write("outlier_values", outlier_values_, /*is_buffer=*/true);
  if (bias.defined()) archive.write("bias", bias);
}

void Int8LinearImpl::load(torch::serialize::InputArchive& archive) {
  auto read = [&](const char* key, at::IntArrayRef sizes) {
    c10::IValue value;
    TORCH_CHECK_VALUE(
        archive.try_read(key, value) && value.isTensor() && value.toTensor().sizes() == sizes,
        "the archive has no '", key, "' of shape ", sizes, " for an Int8Linear");
    return value.toTensor().detach().to(codes_.device());
  };
  ops::Outliers outliers = ops::Outliers::none(codes_.device());
  if (c10::IValue places; archive.try_read("outlier_places", places) && places.isTensor()) {
    const at::IntArrayRef count = places.toTensor().sizes();
    outliers = {read("outlier_places", count).clone(), read("outlier_values", count).clone()};
  }
  c10::IValue unused;
  const ops::Int8Matrix matrix = archive.try_read("codes", unused)
                                     ? ops::Int8Matrix{read("codes", codes_.sizes()),
                                                       read("ranges", ranges_.sizes()), outliers}
                                     : quantized(read("weight", codes_.sizes()));
  matrix.check_stored();
  adopt(matrix, bias.defined() ? read("bias", bias.sizes()) : at::Tensor(), weight.scalar_type());
}

}  // namespace slimstep

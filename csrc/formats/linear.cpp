#include "csrc/formats/linear.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "csrc/formats/int8.h"
#include "csrc/ops/memory.h"
#include "csrc/ops/products.h"

namespace slimstep::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A weight as bands of rows in one buffer. Without `ranges`, its `codes` are floats.
class Bands {
 public:
  Bands(const Int8Matrix& matrix, at::ScalarType type)
      : matrix_(matrix),
        length_(
            std::min<std::int64_t>(matrix.codes.size(0), matrix.codes.is_cpu() ? 512 : INT64_MAX)),
        buffer_(allocate({length_, matrix.codes.size(1)}, type, matrix.codes.device())) {}

  /// Calls `body(first_row, band)`, where the band is not yet filled.
  template <class Body>
  void for_each(Body body) const {
    const std::int64_t rows = matrix_.codes.size(0);
    for (std::int64_t row = 0; row < rows; row += length_) {
      body(row, buffer_.narrow(0, 0, std::min(length_, rows - row)));
    }
  }

  [[nodiscard]] const at::Tensor& filled(std::int64_t row, const at::Tensor& band) const {
    if (!matrix_.ranges.defined()) return band.copy_(matrix_.codes.narrow(0, row, band.size(0)));
    matrix_.decode_into(band, row);
    return band;
  }

 private:
  Int8Matrix matrix_;
  std::int64_t length_;
  at::Tensor buffer_;
};

at::Tensor as_operand(const at::Tensor& tensor) {
  return tensor.unsqueeze(0).flatten(0, -2).to(operand_type(tensor));
}

at::Tensor with_last_size(const at::Tensor& matrix, const at::Tensor& like) {
  at::DimVector sizes(like.sizes());
  sizes.back() = matrix.size(1);
  // Not a view, since autograd forbids changing a custom function's views in place.
  return at::_unsafe_view(matrix.to(like.scalar_type()), sizes);
}

void multiply_into(at::Tensor out, const at::Tensor& a, const at::Tensor& b) {
  at::mm_out(out, a, b);
}

at::Tensor times_transpose(const at::Tensor& x, const Bands& bands, std::int64_t rows) {
  at::Tensor out = at::empty({x.size(0), rows}, x.options());
  bands.for_each([&](std::int64_t row, const at::Tensor& band) {
    multiply_into(out.narrow(1, row, band.size(0)), x, bands.filled(row, band).t());
  });
  return out;
}

at::Tensor times_bands(const at::Tensor& x, const Bands& bands, std::int64_t cols) {
  at::Tensor out = at::zeros({x.size(0), cols}, x.options());
  bands.for_each([&](std::int64_t row, const at::Tensor& band) {
    out.addmm_(x.narrow(1, row, band.size(0)), bands.filled(row, band));
  });
  return out;
}

struct Linear : torch::autograd::Function<Linear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Int8Matrix stored =
        int8_of(weight) != nullptr ? *int8_of(weight) : Int8Matrix{weight, {}, {}};
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor(), stored.codes,
                                stored.ranges, stored.outliers.places, stored.outliers.values});
    context->saved_data["type"] = weight.scalar_type();
    context->saved_data["has_bias"] = bias.has_value();

    const at::Tensor x = as_operand(input);
    const at::Tensor out = times_transpose(x, Bands(stored, x.scalar_type()), weight.size(0));
    if (bias) out.add_(*bias);
    return with_last_size(out, input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "int8 weights do not support create_graph=True");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& stored = saved[1];
    const at::Tensor dy = as_operand(gradients[0]);
    const Bands bands({stored, saved[2], {saved[3], saved[4]}}, dy.scalar_type());
    variable_list result(3);
    if (context->needs_input_grad(0)) {
      result[0] = with_last_size(times_bands(dy, bands, stored.size(1)), gradients[0]);
    }
    if (context->needs_input_grad(1)) {
      const at::Tensor x = as_operand(saved[0]);
      const at::ScalarType type = context->saved_data["type"].toScalarType();
      result[1] = allocate(stored.sizes(), type, stored.device());
      bands.for_each([&](std::int64_t row, const at::Tensor& band) {
        const at::Tensor part = result[1].narrow(0, row, band.size(0));
        const bool is_direct = type == band.scalar_type();
        multiply_into(is_direct ? part : band, dy.narrow(1, row, band.size(0)).t(), x);
        if (!is_direct) part.copy_(band);
      });
    }
    if (context->saved_data["has_bias"].toBool()) result[2] = dy.sum(0);
    return result;
  }
};

}  // namespace

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  TORCH_CHECK(weight.dim() == 2 && input.dim() > 0 && input.size(-1) == weight.size(1),
              "an input of shape ", input.sizes(), " does not fit a weight of shape ",
              weight.sizes());
  const at::DeviceType device = input.device().type();
  if (at::autocast::is_autocast_enabled(device)) {
    return Linear::apply(input.to(at::autocast::get_autocast_dtype(device)), weight, bias);
  }
  TORCH_CHECK(input.scalar_type() == weight.scalar_type(), "the input has type ",
              input.scalar_type(), ", but the weight has type ", weight.scalar_type());
  return Linear::apply(input, weight, bias);
}

std::vector<at::Tensor> stored_parts(const at::Tensor& weight) {
  const Int8Matrix* stored = int8_of(weight);
  if (stored == nullptr) return {weight};
  return {stored->codes, stored->ranges, stored->outliers.places, stored->outliers.values};
}

at::Tensor times_weight(const at::Tensor& x, at::TensorList parts, bool transposed) {
  const at::Tensor& first = parts[0];
  const bool is_float = parts.size() == 1;
  if (is_float && operand_type(x) == x.scalar_type()) {
    return x.mm((transposed ? first.t() : first).to(x.scalar_type()));
  }
  const at::Tensor operand = as_operand(x);
  const Bands bands(
      is_float ? Int8Matrix{first, {}, {}} : Int8Matrix{first, parts[1], {parts[2], parts[3]}},
      operand.scalar_type());
  const at::Tensor product = transposed ? times_transpose(operand, bands, first.size(0))
                                        : times_bands(operand, bands, first.size(1));
  return product.to(x.scalar_type());
}

}  // namespace slimstep::ops

#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>

namespace slimstep {
namespace ops {
struct Int8Matrix;
}

/// A linear layer whose weight is stored in int8, with no float copy. slimstep's optimizers train
/// it.
class Int8LinearImpl : public torch::nn::Cloneable<Int8LinearImpl> {
 public:
  /// Initialised as `torch::nn::Linear` is.
  Int8LinearImpl(std::int64_t in_features, std::int64_t out_features)
      : Int8LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}
  explicit Int8LinearImpl(const torch::nn::LinearOptions& options);

  /// A quantized copy of `layer`.
  explicit Int8LinearImpl(const torch::nn::Linear& layer);

  torch::Tensor forward(const torch::Tensor& input);

  /// The weight's values, in its float type.
  [[nodiscard]] torch::Tensor dequantized_weight() const;

  void reset() override;
  void pretty_print(std::ostream& stream) const override;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;
  [[nodiscard]] std::shared_ptr<Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override;
  void save(torch::serialize::OutputArchive& archive) const override;

  /// Also takes a `torch::nn::Linear`'s archive, and quantizes it.
  void load(torch::serialize::InputArchive& archive) override;

  /// Has the float type, the shape and the gradient, but no values: it reads as NaN, and another
  /// library's optimizer fails to write it.
  torch::Tensor weight;
  torch::Tensor bias;

 private:
  [[nodiscard]] ops::Int8Matrix stored() const;
  void adopt(const ops::Int8Matrix& matrix, const torch::Tensor& new_bias, torch::Dtype dtype);
  void quantize(const torch::nn::Linear& layer);

  torch::nn::LinearOptions options_;
  torch::Tensor codes_, ranges_;
  torch::Tensor outlier_places_, outlier_values_;  ///< No buffers, since their sizes change.
};

TORCH_MODULE(Int8Linear);

}  // namespace slimstep

#include "csrc/formats/weights.h"

#include <torch/csrc/autograd/variable.h>

namespace slimstep::detail {
namespace {

struct FloatWeights : WeightFormat {
  [[nodiscard]] const at::Tensor& memory(const at::Tensor& weights) const override {
    return weights;
  }

  [[nodiscard]] kernels::Weights operand(const Matrix& matrix,
                                         std::int64_t first_row) const override {
    const kernels::Shard& shard = matrix.param.layout.shard;
    return {.data = ops::element(matrix.all_weights,
                                 matrix.index * shard.size() + first_row * shard.cols),
            .dtype = ops::dtype_of(matrix.all_weights),
            .stochastic = matrix.param.options->common.stochastic_rounding};
  }

  void plan_norms(const Matrix& matrix, const kernels::Shard& shard, float* norms, int stage,
                  Bucket& bucket) const override {
    const kernels::Weights weights = matrix.weights();
    plan_squared_norms(matrix, {weights.data, weights.dtype}, shard, kernels::Side::Right, norms,
                       stage, bucket);
  }
};

const WeightFormat* format_of(const at::Tensor& weights) {
  static const FloatWeights floats;
  for (const auto recognize : {int8_format}) {
    if (const WeightFormat* format = recognize(weights)) return format;
  }
  return &floats;
}

}  // namespace

Param param_of(const at::Tensor& weights, std::int64_t position, const Options& options,
               State& state, const Placement* placement) {
  const WeightFormat* format = format_of(weights);
  return {.weights = weights,
          .gradient = weights.grad(),
          .leaf = weights,
          .name = weights.name(),
          .position = position,
          .is_trainable = weights.requires_grad(),
          .options = &options,
          .format = format,
          .layout = Layout(weights, options, placement, format->has_runs()),
          .state = &state};
}

void set_parameter_name(const at::Tensor& param, const std::string& name) {
  torch::autograd::impl::set_name(param, name);
}

void plan_squared_norms(const Matrix& matrix, kernels::Input input, const kernels::Shard& shard,
                        kernels::Side side, float* norms, int stage, Bucket& bucket) {
  if (shard.size() == 0) return;
  kernels::ReduceJob job{.gradient = input,
                         .shard = shard,
                         .side = side,
                         .squared_norms = norms,
                         .skipped = matrix.skipped};
  job.partials = bucket.workspace.take<float>(kernels::partial_floats(job));
  bucket.add(stage, &kernels::Backend::reduce, job);
}

}  // namespace slimstep::detail

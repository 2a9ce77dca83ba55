// What a step does with int8 weights. The kernels see their codes, but not their outliers.
#include "csrc/formats/int8.h"
#include "csrc/formats/weights.h"

namespace slimstep::detail {
namespace {

/// 1 for the outliers that lie in this matrix of a stack, and 0 for the others.
at::Tensor is_inside(const ops::Outliers& outliers, const Matrix& matrix) {
  return outliers.places.div(matrix.param.layout.shard.size(), "floor")
      .eq(matrix.index)
      .to(at::kFloat);
}

struct Int8Weights : WeightFormat {
  [[nodiscard]] const at::Tensor& memory(const at::Tensor& weights) const override {
    return ops::int8_of(weights)->codes;
  }

  [[nodiscard]] kernels::Weights operand(const Matrix& matrix,
                                         std::int64_t first_row) const override {
    return ops::int8_of(matrix.all_weights)
        ->weights(matrix.index * matrix.param.layout.shard.rows + first_row);
  }

  [[nodiscard]] bool has_runs() const override { return true; }

  /// The outliers count as one more row.
  [[nodiscard]] std::int64_t extra_norms(const Param& param) const override {
    return ops::int8_of(param.weights)->outliers.empty() ? 0 : 1;
  }

  void plan_norms(const Matrix& matrix, const kernels::Shard& shard, float* norms, int stage,
                  Bucket& bucket) const override {
    if (const ops::Outliers& outliers = ops::int8_of(matrix.all_weights)->outliers;
        !outliers.empty()) {
      bucket.workspace.view(norms + shard.global_rows, {})
          .copy_(outliers.values.square().dot(is_inside(outliers, matrix)));
    }
    bucket.add(
        stage, &kernels::Backend::dequantize,
        {.from = matrix.weights(), .rows = shard.rows, .cols = shard.cols, .squared_norms = norms});
  }

  /// Now and then, takes the weights that have grown into outliers out of the codes.
  void prepare(const Param& param) const override {
    // The search reads the matrix a few times, and waits for a GPU.
    constexpr std::int64_t kSearchGap = 500;
    const std::int64_t step = param.state->step;
    if (step > 0 && step % kSearchGap == 0) ops::int8_of(param.weights)->separate_outliers();
  }

  void plan_decay(const Matrix& matrix, kernels::StepScalars* on_device,
                  Bucket& bucket) const override {
    const CommonFields& common = matrix.param.options->common;
    const ops::Outliers& outliers = ops::int8_of(matrix.all_weights)->outliers;
    if (outliers.empty() || common.weight_decay == 0) return;
    bucket.call(Bucket::kLastStage, [matrix, on_device, &common, &outliers, &bucket] {
      const at::Tensor is_taken = bucket.workspace.view(matrix.skipped, {1}).eq(0);
      const at::Tensor shrink =
          on_device == nullptr ? is_taken.to(at::kFloat).mul(common.lr * common.weight_decay)
                               : bucket.workspace.view(&on_device->shrink, {1}).where(is_taken, 0);
      outliers.values.addcmul_(outliers.values, shrink.mul(is_inside(outliers, matrix)), -1);
    });
  }
};

}  // namespace

const WeightFormat* int8_format(const at::Tensor& weights) {
  static const Int8Weights format;
  return ops::int8_of(weights) != nullptr ? &format : nullptr;
}

}  // namespace slimstep::detail

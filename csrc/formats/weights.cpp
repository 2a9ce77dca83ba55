#include "csrc/formats/weights.h"

#include "csrc/formats/int8.h"

namespace slimstep::detail {

void plan_outlier_decay(const Matrix& matrix, const kernels::StepScalars* on_device,
                        Bucket& bucket) {
  const Settings& settings = *matrix.param.settings;
  const ops::Int8Matrix* int8 = ops::int8_of(matrix.all_weights);
  if (int8 == nullptr || int8->outliers.empty() || settings.weight_decay == 0) return;
  bucket.back_products.emplace_back([=, &settings, &bucket] {
    const at::Tensor is_taken = bucket.workspace.view(matrix.skipped, {1}).eq(0);
    const at::Tensor shrink =
        on_device == nullptr
            ? is_taken.to(at::kFloat).mul(settings.lr * settings.weight_decay)
            : bucket.workspace.view(const_cast<float*>(&on_device->shrink), {1}).where(is_taken, 0);
    int8->outliers.values.addcmul_(int8->outliers.values, shrink, -1);
  });
}

void separate_outliers_if_due(const Parameter& param) {
  // The search reads the matrix a few times, and waits for a GPU.
  constexpr std::int64_t kSearchGap = 500;
  const ops::Int8Matrix* int8 = ops::int8_of(param.tensor);
  const std::int64_t step = param.state->step;
  if (int8 != nullptr && step > 0 && step % kSearchGap == 0) int8->separate_outliers();
}

}  // namespace slimstep::detail

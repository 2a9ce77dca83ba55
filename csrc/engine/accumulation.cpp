#include "csrc/engine/accumulation.h"

#include <ATen/ops/zeros.h>

#include "csrc/ops/norm.h"
#include "csrc/projections/projection.h"

namespace slimstep::detail {

Accumulated::Accumulated(const Parameter& parameter) : param(parameter.tensor) {
  const auto floats = at::dtype(at::kFloat).device(param.device());
  values = at::zeros({parameter.layout.matrices, parameter.layout.moments_shard().size()}, floats);
  skipped = at::zeros({parameter.layout.matrices}, floats);
  outside = at::zeros({}, floats.dtype(at::kDouble));
}

void Accumulated::add(const Parameter& parameter, Bucket& bucket) const {
  const Layout& layout = parameter.layout;
  const at::Tensor gradients = param.grad().resolve_neg().contiguous();
  for (std::int64_t index = 0; index < layout.matrices; ++index) {
    const Projected projected = plan_projection(
        {parameter, index, param, gradients, skipped.data_ptr<float>() + index}, bucket);
    bucket.back_products.emplace_back([&] {
      const at::Tensor part = bucket.workspace.view(projected.values, {values.size(1)});
      const at::Tensor norms = bucket.workspace.view(projected.gradient_norms, {layout.channels()});
      values[index].add_(part);
      outside.add_(norms.sum(at::kDouble).sub(ops::squared_norm(part)).clamp_min(0));
    });
    bucket.run();
  }
}

bool is_linear(const Parameter& param) {
  return param.layout.projected() && rule_for(param.settings->method).is_linear;
}

}  // namespace slimstep::detail

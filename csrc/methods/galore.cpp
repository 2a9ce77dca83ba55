// GaLore's update rule. The numbered steps are those of docs/galore.md.
#include <slimstep/galore.h>

#include "csrc/methods/adam_steps.h"
#include "csrc/projections/projection.h"

namespace slimstep {
namespace detail {
namespace {

struct GaLoreRule : ProjectedRule {
  GaLoreRule() : ProjectedRule(2, "GaLore") {}

  void list_options(Options& options, OptionList& list) const override {
    auto& own = static_cast<GaLoreOptions&>(options);
    list_adam_options(own, own.adam, list);
    list.push_back({"correct_bias", &own.correct_bias(), kFlag});
    list_projection_options(own.projected, /*allows_both_sides=*/true, list);
  }

  void list_slots(const Param& param, Slots& slots) const override {
    list_moment_slots(param, slots);
    list_projection_slots(param, slots);
  }

  [[nodiscard]] bool is_linear(const Param& param) const override {
    return param.layout.projected();
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override {
    const Param& param = matrix.param;
    const auto& options = param.options_as<GaLoreOptions>();
    if (!param.layout.projected()) return plan_unprojected(matrix, options.adam, bucket);

    // 1. R.
    float* values = plan_projection(matrix, bucket).values;

    // 2. N, in R's place.
    bucket.add(kAfterProjection, &kernels::Backend::moments,
               {.values = values,
                .clip = param.clip,
                .shard = param.layout.moments_shard(),
                .moments = moments_of(matrix),
                .adam = adam_scalars(options.betas(), options.eps()),
                .skipped = matrix.skipped});

    // 3. W −= η·scale·N·Pᵀ, and decay.
    plan_back_projection(matrix, values, step_then_decay(param, options.adam, options.scale()),
                         nullptr, bucket);
  }
};

}  // namespace
}  // namespace detail

const detail::Rule& GaLoreOptions::rule() const {
  static const detail::GaLoreRule rule;
  return rule;
}

}  // namespace slimstep

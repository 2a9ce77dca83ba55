// APOLLO's update rule. The numbered steps are those of docs/apollo.md.
#include <slimstep/apollo.h>

#include "csrc/methods/adam_steps.h"
#include "csrc/projections/projection.h"

namespace slimstep {
namespace detail {
namespace {

/// Under half of the ‖N‖ that pure noise gives. Without it, one tiny gradient would hold the matrix
/// still for hundreds of steps.
float limiter_floor(const Param& param) {
  const kernels::Shard projected = param.layout.moments_shard();
  const auto elements = static_cast<double>(projected.global_rows * projected.global_cols);
  return static_cast<float>(0.1 * std::sqrt(elements) /
                            bias_correction(param, param.options_as<ApolloOptions>().adam));
}

/// A random P keeps norms. A basis loses what lies outside it, so ‖U‖ exceeds ‖N‖: for noise, by
/// this.
float most_floor_gain(const Param& param) {
  const Layout& layout = param.layout;
  if (param.options->projection()->proj != Projection::Svd) return 1;
  const auto reduced = static_cast<float>(layout.whole().reduced(layout.side));
  return std::sqrt(reduced / static_cast<float>(layout.rank));
}

struct ApolloRule : ProjectedRule {
  enum Stage : std::uint8_t { kMoments = kAfterProjection, kTotals, kScales, kUpdate };

  ApolloRule() : ProjectedRule(1, "APOLLO") {}

  void list_options(Options& options, OptionList& list) const override {
    static constexpr std::string_view kScaleTypes[]{"channel", "tensor"};
    auto& own = static_cast<ApolloOptions&>(options);
    list_adam_options(own, own.adam, list);
    list_projection_options(own.projected, /*allows_both_sides=*/false, list);
    list.append({proj_option(own.projected),
                 {"correct_bias", &own.correct_bias(), kFlag},
                 {"scale_type", Choice(&own.scale_type(), kScaleTypes), {"'channel' or 'tensor'"}},
                 {"scale_front", &own.scale_front(), kFlag},
                 {"disable_nl", &own.disable_nl(), kFlag}});
  }

  void list_slots(const Param& param, Slots& slots) const override {
    const Layout& layout = param.layout;
    list_moment_slots(param, slots);
    list_projection_slots(param, slots);
    if (!layout.projected()) return;
    slots.tensors.push_back(
        {"update_norm", {layout.matrices}, at::kFloat, layout.matrix_dims(), /*initial=*/-1});
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override {
    const Param& param = matrix.param;
    const Layout& layout = param.layout;
    const auto& options = param.options_as<ApolloOptions>();
    if (!layout.projected()) return plan_unprojected(matrix, options.adam, bucket);
    auto per_channel = [&] { return bucket.workspace.take<float>(layout.channels()); };

    // 1. R, and ‖G_c‖² from the same read of G.
    const Projected projected = plan_projection(matrix, bucket);

    // 2. N, with ‖R_c‖² and ‖N_c‖².
    const kernels::MomentsJob moments{.values = projected.values,
                                      .clip = param.clip,
                                      .shard = layout.moments_shard(),
                                      .moments = moments_of(matrix),
                                      .adam = adam_scalars(options.betas(), options.eps()),
                                      .input_norms = per_channel(),
                                      .direction_norms = per_channel(),
                                      .skipped = matrix.skipped};
    bucket.add(kMoments, &kernels::Backend::moments, moments);

    // 3 and 4. The scales and the limiter. U never exists, since ‖U‖² = Σ s_c²·‖G_c‖².
    const auto root_scale = static_cast<float>(std::sqrt(options.scale()));
    kernels::ScalesJob scales{
        .channels = layout.channels(),
        .input_norms = moments.input_norms,
        .direction_norms = moments.direction_norms,
        .gradient_norms = projected.gradient_norms,
        .clip = param.clip,
        .totals = bucket.workspace.take<kernels::NormTotals>(1),
        .scales = per_channel(),
        .update_norm = ops::element<float>(param.state->tensor("update_norm"), matrix.index),
        .per_channel = options.scale_type() == ScaleType::Channel,
        .limit = !options.disable_nl(),
        .before_limiter = options.scale_front() ? root_scale : 1,
        .after_limiter = options.scale_front() ? 1 : root_scale,
        .floor = limiter_floor(param) * (options.scale_front() ? root_scale : 1),
        .most_floor_gain = most_floor_gain(param),
        .skipped = matrix.skipped};
    if (bucket.is_sharded) {
      scales.write_scales = false;
      bucket.add(kTotals, &kernels::Backend::scales, scales);
      bucket.sum(kTotals, layout, layout.other_channels(), scales.totals);
      // One scale needs only the total of G's norms, which halves what APOLLO-Mini sends.
      if (scales.per_channel) {
        bucket.sum(kAfterProjection - 1, layout, layout.other_terms(), projected.gradient_norms,
                   layout.channels());
      } else {
        bucket.sum(kTotals, layout, layout.other_terms(), &scales.totals->gradient);
      }
      std::swap(scales.sum_totals, scales.write_scales);
    }
    bucket.add(kScales, &kernels::Backend::scales, scales);

    // 5. W −= η·s·G, and decay.
    bucket.add(kUpdate, &kernels::Backend::update,
               {.weights = matrix.weights(),
                .direction = matrix.gradient(),
                .shard = layout.shard,
                .side = layout.side,
                .scales = scales.scales,
                .step = step_then_decay(param, options.adam),
                .skipped = matrix.skipped});
  }
};

}  // namespace
}  // namespace detail

const detail::Rule& ApolloOptions::rule() const {
  static const detail::ApolloRule rule;
  return rule;
}

}  // namespace slimstep

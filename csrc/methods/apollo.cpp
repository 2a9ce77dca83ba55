// APOLLO's update rule. The numbered steps are those of docs/apollo.md.
#include <cmath>

#include "csrc/methods/adam.h"
#include "csrc/projections/projection.h"

namespace slimstep::detail {
namespace {

Slots apollo_slots(const Parameter& param) {
  Slots slots = moment_slots(param);
  if (param.layout.projected()) {
    slots.push_back({&ParamState::update_norm, {param.layout.matrices}, at::kFloat, -1});
  }
  return slots;
}

/// Under half of the ‖N‖ that pure noise gives. Without it, one tiny gradient would hold the matrix
/// still for hundreds of steps.
float limiter_floor(const Parameter& param) {
  const kernels::Shard projected = param.layout.moments_shard();
  const auto elements = static_cast<double>(projected.global_rows * projected.global_cols);
  return static_cast<float>(0.1 * std::sqrt(elements) / bias_correction(param));
}

/// A random P keeps norms. A basis loses what lies outside it, so ‖U‖ exceeds ‖N‖: for noise, by
/// this.
float most_floor_gain(const Parameter& param) {
  const Layout& layout = param.layout;
  if (param.settings->proj != Projection::Svd) return 1;
  const auto reduced = static_cast<float>(layout.whole().reduced(layout.side));
  return std::sqrt(reduced / static_cast<float>(layout.rank));
}

void plan_apollo(const Matrix& matrix, Bucket& bucket) {
  const Parameter& param = matrix.param;
  const Layout& layout = param.layout;
  const Settings& settings = *param.settings;
  if (!layout.projected()) return plan_unprojected(matrix, bucket);
  auto per_channel = [&] { return bucket.workspace.take<float>(layout.channels()); };

  // 1. R, and ‖G_c‖² from the same read of G.
  const Projected projected = plan_projection(matrix, bucket);

  // 2. N, with ‖R_c‖² and ‖N_c‖².
  const kernels::MomentsJob moments{.values = projected.values,
                                    .shard = layout.moments_shard(),
                                    .moments = matrix.moments(),
                                    .adam = adam_scalars(param),
                                    .input_norms = per_channel(),
                                    .direction_norms = per_channel(),
                                    .skipped = matrix.skipped};
  bucket.moments.push_back(moments);

  // 3 and 4. The scales and the limiter. U never exists, since ‖U‖² = Σ s_c²·‖G_c‖².
  const auto root_scale = static_cast<float>(std::sqrt(settings.scale));
  const kernels::ScalesJob scales{
      .channels = layout.channels(),
      .input_norms = moments.input_norms,
      .direction_norms = moments.direction_norms,
      .gradient_norms = projected.gradient_norms,
      .totals = bucket.workspace.take<kernels::NormTotals>(1),
      .scales = per_channel(),
      .update_norm = param.state->update_norm.data_ptr<float>() + matrix.index,
      .per_channel = settings.scale_type == ScaleType::Channel,
      .limit = !settings.disable_nl,
      .before_limiter = settings.scale_front ? root_scale : 1,
      .after_limiter = settings.scale_front ? 1 : root_scale,
      .floor = limiter_floor(param) * (settings.scale_front ? root_scale : 1),
      .most_floor_gain = most_floor_gain(param),
      .skipped = matrix.skipped};
  bucket.scales.push_back(scales);
  bucket.share(bucket.moments_partials, layout, scales.totals, layout.other_channels());
  // One scale needs only the total of G's norms, which halves what APOLLO-Mini sends.
  if (scales.per_channel) {
    bucket.share(bucket.reduce_partials, layout, projected.gradient_norms, layout.channels(),
                 layout.other_terms());
  } else {
    bucket.share(bucket.moments_partials, layout, &scales.totals->gradient, layout.other_terms());
  }

  // 5. W −= η·s·G, and decay.
  bucket.update.push_back({.weights = matrix.weights(),
                           .direction = matrix.gradient(),
                           .shard = layout.shard,
                           .side = layout.side,
                           .scales = scales.scales,
                           .step = step_then_decay(param),
                           .skipped = matrix.skipped});
}

}  // namespace

const Rule kApolloRule{"APOLLO", /*can_project=*/true, apollo_slots, plan_apollo};

}  // namespace slimstep::detail

// What all projected rules have in common: options, slots, and the engine's questions.
#include "csrc/formats/basis.h"
#include "csrc/ops/norm.h"
#include "csrc/projections/projection.h"
#include "csrc/projections/renewal.h"

namespace slimstep::detail {

void list_projection_options(ProjectionFields& fields, bool allows_both_sides, OptionList& list) {
  static constexpr std::string_view kTypes[]{"std", "reverse_std", "left", "right", "full"};
  static constexpr std::string_view kSolvers[]{"auto", "exact", "randomized"};
  const Allowed one_side{"'std', 'reverse_std', 'left' or 'right'",
                         [](double x) { return x != static_cast<double>(ProjectionType::Full); }};
  const Allowed any_side{"'std', 'reverse_std', 'left', 'right' or 'full'"};
  list.append(
      {{"rank", &fields.rank, kCountOrNone},
       {"proj_type", Choice(&fields.proj_type, kTypes), allows_both_sides ? any_side : one_side},
       {"update_proj_gap", &fields.update_proj_gap, {"an integer, at least 1", is_count}},
       {"scale", &fields.scale, kSize},
       {"stacked", &fields.stacked, kFlag},
       {"svd_method", Choice(&fields.svd_method, kSolvers), {"'auto', 'exact' or 'randomized'"}},
       basis_bits_option(fields),
       {"lazy_renewal", &fields.lazy_renewal, kFlag}});
}

Option proj_option(ProjectionFields& fields) {
  static constexpr std::string_view kKinds[]{"random", "sketch", "svd"};
  return {"proj", Choice(&fields.proj, kKinds), {"'random', 'sketch' or 'svd'"}};
}

void list_projection_slots(const Param& param, Slots& slots) {
  using enum NumberSlot::Kind;
  const ProjectionFields& fields = *param.options->projection();
  if (!param.layout.projected()) return slots.numbers.push_back({"rank", Option, kAbsent});
  slots.numbers.append({{"rank", Option, fields.rank.value_or(kAbsent)},
                        {"proj", Option, static_cast<std::int64_t>(fields.proj)},
                        {"proj_type", Option, static_cast<std::int64_t>(fields.proj_type)},
                        {"stacked", Option, fields.stacked ? 1 : 0},
                        {"rows", Shape, param.layout.shard.global_rows},
                        {"cols", Shape, param.layout.shard.global_cols}});
  list_renewal_slots(param, slots);
}

bool ProjectedRule::follows_cut(const Param& param, std::int64_t dim) const {
  const Placement& placement = *param.layout.placement;
  return !param.layout.projected() ||
         (dim == 1 && placement.sizes[dim] % placement.parts(dim) == 0);
}

void ProjectedRule::prepare(const Param& param) const {
  if (param.layout.projected()) renew_if_due(param);
}

std::int64_t ProjectedRule::rehearse_prepare(const Param& param) const {
  return param.layout.projected() ? rehearse_renewal(param) : 0;
}

void ProjectedRule::split_step(const Param& param, std::int64_t passes, Options& options) const {
  Rule::split_step(param, passes, options);
  std::int64_t& gap = const_cast<ProjectionFields*>(options.projection())->update_proj_gap;
  gap = std::min(gap, INT64_MAX / passes) * passes;
}

bool ProjectedRule::needs_gradient(const Param& param) const { return next_step_renews(param); }

void ProjectedRule::accumulate(const Matrix& matrix, const Accumulated& sum, Bucket& bucket) const {
  const Projected projected = plan_projection(matrix, bucket);
  bucket.call(kAfterProjection, [matrix, projected, &sum, &bucket] {
    const at::Tensor part = bucket.workspace.view(projected.values, {sum.values.size(1)});
    const at::Tensor norms =
        bucket.workspace.view(projected.gradient_norms, {matrix.param.layout.channels()});
    sum.values[matrix.index].add_(part);
    if (!sum.outside.defined()) return;
    const double copies = matrix.param.layout.copies_of_projection();
    const at::Tensor outside = norms.sum(at::kDouble).sub(ops::squared_norm(part), 1 / copies);
    // A shard's term may be negative, though the sum over shards is not.
    sum.outside.add_(copies > 1 ? outside : outside.clamp_min(0));
  });
}

}  // namespace slimstep::detail

// SCSAdamW's update rule. The numbered steps are those of docs/scs.md.
#include <cmath>

#include "csrc/methods/adam.h"

namespace slimstep::detail {
namespace {

void plan_scs(const Matrix& matrix, Bucket& bucket) {
  const Parameter& param = matrix.param;
  const Settings& settings = *param.settings;
  const std::int64_t step = param.state->step;

  // 1. λ, which is 0 at the first step so that D starts as G.
  kernels::ConjugateJob conjugate{
      .gradient = matrix.gradient(),
      .shard = param.layout.shard,
      .moments = matrix.moments(),
      .runs_by_row = param.layout.runs_by_row,
      .totals = bucket.workspace.take<kernels::ConjugateTotals>(1),
      .lambda = bucket.workspace.take<float>(1),
      .max_lambda = step == 1 ? 0 : static_cast<float>(settings.max_lambda),
      .skipped = matrix.skipped};
  conjugate.moments.second = nullptr;
  conjugate.partials = bucket.workspace.take<float>(2 * kernels::conjugate_parts(conjugate));
  bucket.conjugate.push_back(conjugate);
  bucket.share(bucket.reduce_partials, param.layout, conjugate.totals, kOtherParts);
  bucket.share(bucket.reduce_partials, param.layout, matrix.skipped, 1, kOtherParts);

  // 2 and 3. D, V and W: this is AdamW's pass, with λ for β1 and no correction of D.
  const double root_correction = std::sqrt(1 - std::pow(settings.beta2, static_cast<double>(step)));
  bucket.adamw.push_back(
      {.weights = matrix.weights(),
       .gradient = matrix.gradient(),
       .shard = param.layout.shard,
       .moments = matrix.moments(),
       .adam = adam_scalars({0, settings.beta2}, settings.eps * root_correction),
       .step = {.size = static_cast<float>(settings.lr * root_correction),
                .shrink = static_cast<float>(settings.lr * settings.weight_decay)},
       .skipped = matrix.skipped,
       .beta1_from = conjugate.lambda});
}

}  // namespace

const Rule kSCSAdamWRule{"SCSAdamW", /*can_project=*/false, moment_slots, plan_scs};

}  // namespace slimstep::detail

// GaLore's update rule. The numbered steps are those of docs/galore.md.
#include "csrc/methods/adam.h"
#include "csrc/projections/back_projection.h"
#include "csrc/projections/projection.h"

namespace slimstep::detail {
namespace {

void plan_galore(const Matrix& matrix, Bucket& bucket) {
  const Parameter& param = matrix.param;
  if (!param.layout.projected()) return plan_unprojected(matrix, bucket);

  // 1. R.
  float* values = plan_projection(matrix, bucket).values;

  // 2. N, in R's place.
  bucket.moments.push_back({.values = values,
                            .shard = param.layout.moments_shard(),
                            .moments = matrix.moments(),
                            .adam = adam_scalars(param),
                            .skipped = matrix.skipped});

  // 3. W −= η·scale·N·Pᵀ, and decay.
  plan_back_projection(matrix, values, step_then_decay(param, param.settings->scale), nullptr,
                       bucket);
}

}  // namespace

const Rule kGaLoreRule{"GaLore", /*can_project=*/true, moment_slots, plan_galore,
                       /*is_linear=*/true};

}  // namespace slimstep::detail

// From G to R and back: where P comes from, and which kernel applies it.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

/// `plan_projection` takes the stages before this one.
inline constexpr int kAfterProjection = 2;

/// A rule that works on R. It leaves parameters without a rank to its subclass too.
class ProjectedRule : public Rule {
 public:
  using Rule::Rule;

  [[nodiscard]] bool follows_cut(const Param& param, std::int64_t dim) const override;
  void prepare(const Param& param) const override;
  [[nodiscard]] std::int64_t rehearse_prepare(const Param& param) const override;
  [[nodiscard]] std::int64_t most_scratch(const Param& param) const override;
  [[nodiscard]] bool measures_gradient(const Param& param) const override;
  void plan_measuring(const Matrix& matrix, Bucket& bucket) const override;
  void split_step(const Param& param, std::int64_t passes, Options& options) const override;
  [[nodiscard]] bool needs_gradient(const Param& param) const override;
  void accumulate(const Matrix& matrix, const Accumulated& sum, Bucket& bucket) const override;
};

/// `proj` is left out, for the rules that let users choose it.
void list_projection_options(ProjectionFields& fields, bool allows_both_sides, OptionList& list);
Option proj_option(ProjectionFields& fields);
void list_projection_slots(const Param& param, Slots& slots);

struct Projected {
  float* values;          ///< R, as channels × rank, or rank × rank if two-sided.
  float* gradient_norms;  ///< ‖G_c‖², of this shard alone.
};

/// Plans the read of G, which also raises the matrix's flag if G is not finite.
Projected plan_projection(const Matrix& matrix, Bucket& bucket);

/// Plans W −= shrink·W + size·B in the last stage. B is `direction`, of R's shape, projected back.
/// `on_device`, if given, holds a `shrink` that an earlier kernel works out, in place of `step`'s.
void plan_back_projection(const Matrix& matrix, float* direction, kernels::StepScalars step,
                          const kernels::StepScalars* on_device, Bucket& bucket);

/// The P of the last step, for the whole of each matrix, and with both sides Q after it.
std::vector<at::Tensor> dense_projections(Params all, const at::Tensor& weights);

}  // namespace slimstep::detail

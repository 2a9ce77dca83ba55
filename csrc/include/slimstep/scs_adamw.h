#pragma once

#include <slimstep/optimizer.h>

namespace slimstep {

class SCSAdamWOptions : public detail::CommonOptions<SCSAdamWOptions> {
  using Self = SCSAdamWOptions;

 public:
  SCSAdamWOptions(double lr = 1e-3) {  // NOLINT(google-explicit-constructor): as torch's are
    this->lr(lr).weight_decay(1e-2);
  }

  [[nodiscard]] const detail::Rule& rule() const override;

  struct {
    double beta2 = 0.999;
    double eps = 1e-8;
    double max_lambda = 0.9;
  } own;
  SLIMSTEP_OPTION(own, beta2)
  SLIMSTEP_OPTION(own, eps)
  SLIMSTEP_OPTION(own, max_lambda)
};

/// AdamW with the shortest vector between the last direction and the gradient in momentum's place.
using SCSAdamW = detail::OptimizerWith<SCSAdamWOptions>;

}  // namespace slimstep

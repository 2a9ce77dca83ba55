#pragma once

#include <slimstep/optimizer.h>

namespace slimstep {

class AdamWOptions : public detail::CommonOptions<AdamWOptions> {
  using Self = AdamWOptions;

 public:
  AdamWOptions(double lr = 1e-3) {  // NOLINT(google-explicit-constructor): as torch's are
    this->lr(lr).eps(1e-8).weight_decay(1e-2);
  }

  [[nodiscard]] const detail::Rule& rule() const override;

  detail::AdamFields adam;
  SLIMSTEP_OPTION(adam, betas)
  SLIMSTEP_OPTION(adam, eps)
};

/// `torch::optim::AdamW`'s rule in one fused pass, with smaller state if asked.
using AdamW = detail::OptimizerWith<AdamWOptions>;

}  // namespace slimstep

#pragma once

#include <slimstep/optimizer.h>

namespace slimstep {

class SlimOptions : public detail::CommonOptions<SlimOptions> {
  using Self = SlimOptions;

 public:
  SlimOptions(double lr = 1e-3) {  // NOLINT(google-explicit-constructor): as torch's are
    this->lr(lr);
  }

  [[nodiscard]] const detail::Rule& rule() const override;
  [[nodiscard]] bool takes_stacks() const override { return own.stacked; }

  struct {
    double beta2 = 0.99;
    bool stacked = false;
  } own;
  SLIMSTEP_OPTION(own, beta2)
  SLIMSTEP_OPTION(own, stacked)
};

/// One number of state for each row and each column, and one pass over the gradient.
using Slim = detail::OptimizerWith<SlimOptions>;

}  // namespace slimstep

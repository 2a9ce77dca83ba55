#pragma once

#include <slimstep/optimizer.h>

namespace slimstep {

class GaLoreOptions : public detail::ProjectedOptions<GaLoreOptions> {
  using Self = GaLoreOptions;

 public:
  GaLoreOptions(double lr = 1e-3) {  // NOLINT(google-explicit-constructor): as torch's are
    this->lr(lr).scale(0.25);
  }

  [[nodiscard]] const detail::Rule& rule() const override;

  detail::AdamFields adam;
  SLIMSTEP_OPTION(adam, betas)
  SLIMSTEP_OPTION(adam, eps)
  SLIMSTEP_OPTION(adam, correct_bias)
};

/// GaLore (Zhao et al. 2024): Adam in the subspace of the gradient's leading singular vectors.
using GaLore = detail::OptimizerWith<GaLoreOptions>;

class GaLoreAdafactorOptions : public detail::ProjectedOptions<GaLoreAdafactorOptions> {
  using Self = GaLoreAdafactorOptions;

 public:
  /// Without `lr`, the step's size follows the step count. With it, `relative_step` is off.
  // NOLINTNEXTLINE(google-explicit-constructor): as torch's are
  GaLoreAdafactorOptions(std::optional<double> lr = std::nullopt) {
    this->lr(lr).relative_step(!lr).scale(0.25);
  }

  [[nodiscard]] double get_lr() const override { return lr().value_or(0); }
  void set_lr(double value) override {
    TORCH_CHECK_VALUE(!relative_step(), "a scheduler needs an lr, and relative_step to be off");
    lr(value);
  }

  [[nodiscard]] const detail::Rule& rule() const override;

  struct {
    std::optional<double> lr;
    std::tuple<double, double> eps{1e-30, 1e-3};
    double clip_threshold = 1;
    double decay_rate = -0.8;
    std::optional<double> beta1;
    bool scale_parameter = true;
    bool relative_step = true;
    bool warmup_init = false;
  } own;
  SLIMSTEP_OPTION(own, lr)
  SLIMSTEP_OPTION(own, eps)
  SLIMSTEP_OPTION(own, clip_threshold)
  SLIMSTEP_OPTION(own, decay_rate)
  SLIMSTEP_OPTION(own, beta1)
  SLIMSTEP_OPTION(own, scale_parameter)
  SLIMSTEP_OPTION(own, relative_step)
  SLIMSTEP_OPTION(own, warmup_init)
};

/// GaLore with Adafactor (Shazeer and Stern 2018) in Adam's place.
using GaLoreAdafactor = detail::OptimizerWith<GaLoreAdafactorOptions>;

}  // namespace slimstep

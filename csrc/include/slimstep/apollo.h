#pragma once

#include <slimstep/optimizer.h>

namespace slimstep {

class ApolloOptions : public detail::ProjectedOptions<ApolloOptions> {
  using Self = ApolloOptions;

 public:
  ApolloOptions(double lr = 1e-3) {  // NOLINT(google-explicit-constructor): as torch's are
    this->lr(lr).proj(Projection::Random);
  }

  /// APOLLO-Mini: rank 1, and one scale for each tensor.
  static ApolloOptions mini(double lr = 1e-3) {
    return ApolloOptions(lr).rank(1).scale_type(ScaleType::Tensor).scale(128);
  }

  [[nodiscard]] const detail::Rule& rule() const override;

  detail::AdamFields adam;
  SLIMSTEP_OPTION(adam, betas)
  SLIMSTEP_OPTION(adam, eps)
  SLIMSTEP_OPTION(adam, correct_bias)
  SLIMSTEP_OPTION(projected, proj)

  struct {
    ScaleType scale_type = ScaleType::Channel;
    bool scale_front = false;
    bool disable_nl = false;
  } own;
  SLIMSTEP_OPTION(own, scale_type)
  SLIMSTEP_OPTION(own, scale_front)
  SLIMSTEP_OPTION(own, disable_nl)
};

/// APOLLO (Zhu et al. 2024): the gradient, scaled as Adam would scale a small projection of it.
using Apollo = detail::OptimizerWith<ApolloOptions>;

}  // namespace slimstep

// SCSAdamW's update rule. The numbered steps are those of docs/scs.md.
#include <slimstep/scs_adamw.h>

#include "csrc/methods/adam_steps.h"

namespace slimstep {
namespace detail {
namespace {

struct SCSRule : Rule {
  enum Stage : std::uint8_t { kProducts, kLambda, kUpdate };

  SCSRule() : Rule(4, "SCSAdamW") {}

  void list_options(Options& options, OptionList& list) const override {
    auto& own = static_cast<SCSAdamWOptions&>(options);
    list.append({{"lr", &own.lr(), kSize},
                 {"beta2", &own.beta2(), {"a number in [0, 1)", is_decay}},
                 {"max_lambda",
                  &own.max_lambda(),
                  {"a number in [0, 1]", [](double x) { return x >= 0 && x <= 1; }}},
                 {"eps", &own.eps(), kSize}});
    list_moment_options(own, list);
  }

  void list_slots(const Param& param, Slots& slots) const override {
    list_moment_slots(param, slots);
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override {
    const Param& param = matrix.param;
    const auto& options = param.options_as<SCSAdamWOptions>();

    // 1. λ, which is 0 at the first step so that D starts as G.
    kernels::ConjugateJob conjugate{
        .gradient = matrix.gradient(),
        .clip = param.clip,
        .shard = param.layout.shard,
        .moments = moments_of(matrix),
        .runs_by_row = has_runs_by_row(param),
        .totals = bucket.workspace.take<kernels::ConjugateTotals>(1),
        .lambda = bucket.workspace.take<float>(1),
        .max_lambda = param.state->step == 1 ? 0 : static_cast<float>(options.max_lambda()),
        .skipped = matrix.skipped};
    conjugate.moments.second = nullptr;
    conjugate.partials = bucket.workspace.take<float>(2 * kernels::conjugate_parts(conjugate));
    if (bucket.is_sharded) {
      conjugate.write_lambda = false;
      bucket.add(kProducts, &kernels::Backend::conjugate, conjugate);
      bucket.sum(kProducts, param.layout, kOtherParts, conjugate.totals);
      bucket.sum(kProducts, param.layout, kOtherParts, matrix.skipped, 1);
      std::swap(conjugate.sum_totals, conjugate.write_lambda);
    }
    bucket.add(kLambda, &kernels::Backend::conjugate, conjugate);

    // 2 and 3. D, V and W: this is AdamW's pass, with λ for β1 and no correction of D.
    const double root_correction = root_of_second_correction(param, options.beta2());
    kernels::AdamWJob update =
        elementwise_job(matrix, adam_scalars({0, options.beta2()}, options.eps() * root_correction),
                        decay_then_step(param, options.lr() * root_correction));
    update.beta1_from = conjugate.lambda;
    bucket.add(kUpdate, &kernels::Backend::adamw, update);
  }
};

}  // namespace
}  // namespace detail

const detail::Rule& SCSAdamWOptions::rule() const {
  static const detail::SCSRule rule;
  return rule;
}

}  // namespace slimstep

// AdamW, by torch's convention: decay comes first, and eps is added after the bias correction.
#include <slimstep/adamw.h>

#include "csrc/methods/adam_steps.h"

namespace slimstep {
namespace detail {
namespace {

struct AdamWRule : Rule {
  AdamWRule() : Rule(0, "AdamW") { takes_torch_state = true; }

  void list_options(Options& options, OptionList& list) const override {
    list_adam_options(options, static_cast<AdamWOptions&>(options).adam, list);
  }

  void list_slots(const Param& param, Slots& slots) const override {
    list_moment_slots(param, slots);
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override {
    const Param& param = matrix.param;
    const AdamFields& adam = param.options_as<AdamWOptions>().adam;
    const double eps = adam.eps * root_of_second_correction(param, std::get<1>(adam.betas));
    bucket.add(0, &kernels::Backend::adamw,
               elementwise_job(matrix, adam_scalars(adam.betas, eps),
                               decay_then_step(param, step_size(param, adam))));
  }
};

}  // namespace
}  // namespace detail

const detail::Rule& AdamWOptions::rule() const {
  static const detail::AdamWRule rule;
  return rule;
}

}  // namespace slimstep

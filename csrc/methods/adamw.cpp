// torch's AdamW.
#include <slimstep/adamw.h>

#include "csrc/methods/adam_steps.h"

namespace slimstep {
namespace detail {
namespace {

struct AdamWRule : Rule {
  AdamWRule() : Rule(0, "AdamW") { takes_torch_state = reads_once = true; }

  void list_options(Options& options, OptionList& list) const override {
    list_adam_options(options, static_cast<AdamWOptions&>(options).adam, list);
  }

  void list_slots(const Param& param, Slots& slots) const override {
    list_moment_slots(param, slots);
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override {
    plan_adamw(matrix, matrix.param.options_as<AdamWOptions>().adam, bucket);
  }
};

}  // namespace
}  // namespace detail

const detail::Rule& AdamWOptions::rule() const {
  static const detail::AdamWRule rule;
  return rule;
}

}  // namespace slimstep

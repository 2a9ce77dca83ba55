// Slim's update rule. docs/slim.md defines it, and kernels/math/slim.h has its arithmetic.
#include <slimstep/slim.h>

#include "csrc/methods/adam_steps.h"

namespace slimstep {
namespace detail {
namespace {

using kernels::SlimHistory;
using kernels::SlimJob;
using kernels::SlimStage;

constexpr std::int64_t kHistoryFloats = sizeof(SlimHistory) / sizeof(float);

bool is_vector(const Param& param) {
  return param.weights.dim() < 2 || param.options->role == Role::Vectors;
}

/// The rare rows of a table need large steps, and their own average bounds those.
float per_squared_cap(std::optional<Role> role) {
  if (!role) return 0.25;
  return role == Role::Embeddings ? 0 : 1;
}

bool is_cut(const Layout& layout, Ranks along) { return layout.axes_of(along).any(); }

/// Takes three stages, from `first` on.
void plan_pass(SlimJob job, int first, const Layout& layout, Bucket& bucket) {
  if (!is_cut(layout, kOtherParts)) return bucket.add(first, &kernels::Backend::slim, job);
  auto add = [&](int offset, SlimStage stage) {
    job.stage = stage;
    bucket.add(first + offset, &kernels::Backend::slim, job);
  };
  if (is_cut(layout, kOtherColumns)) {
    add(0, SlimStage::RowSums);
    bucket.sum(first, layout, kOtherColumns, job.row_sums, job.shard.rows);
    job.has_row_sums = true;
    bucket.call(first, [job, &bucket] {
      bucket.workspace.view(job.col_sums, {job.shard.global_cols}).zero_();
    });
  }
  add(1, SlimStage::Sweep);
  bucket.sum(first + 1, layout, kOtherParts, job.col_sums, job.shard.global_cols);
  add(2, SlimStage::Averages);
}

struct SlimRule : Rule {
  enum Stage : std::uint8_t { kSurvey = 0, kStep = 3 };

  SlimRule() : Rule(5, "Slim") { reads_once = true; }

  void list_options(Options& options, OptionList& list) const override {
    auto& own = static_cast<SlimOptions&>(options);
    list.append({{"lr", &own.lr(), kSize},
                 {"beta2", &own.beta2(), {"a number in [0, 1)", is_decay}},
                 {"stacked", &own.stacked(), kFlag}});
    list_moment_options(own, list);
  }

  void list_slots(const Param& param, Slots& slots) const override {
    if (is_vector(param)) return list_moment_slots(param, slots);
    const Layout& layout = param.layout;
    slots.numbers.push_back({"surveyed"});
    // Every rank of a matrix keeps all of its columns' averages.
    slots.tensors.append(
        {{"row_averages", layout.stacked({layout.shard.rows}), at::kFloat,
          leading_dims(layout.is_stack ? 2 : 1)},
         {"column_averages", layout.stacked({layout.shard.global_cols}), at::kFloat,
          layout.matrix_dims()},
         {"history", layout.stacked({kHistoryFloats}), at::kFloat, layout.matrix_dims()}});
  }

  [[nodiscard]] bool follows_cut(const Param& param, std::int64_t dim) const override {
    return is_vector(param) || dim == 1;
  }

  void split_step(const Param& param, std::int64_t passes, Options& options) const override {
    Rule::split_step(param, passes, options);
    double& beta2 = static_cast<SlimOptions&>(options).beta2();
    beta2 = std::pow(beta2, 1 / static_cast<double>(passes));
  }

  /// Only the device knows whether a step was usable, so the survey is planned until the host has
  /// seen that. It waits for a GPU only where the survey would cost a collective in every step.
  void prepare(const Param& param) const override {
    State& state = *param.state;
    if (state.number("surveyed") != 0 || state.step == 0 || param.layout.is_stack) return;
    if (!param.weights.is_cpu() && !is_cut(param.layout, kOtherParts)) return;
    const at::Tensor history = state.tensor("history").cpu();
    state.numbers.at("surveyed") = ops::element<SlimHistory>(history)->level > 0 ? 1 : 0;
  }

  [[nodiscard]] std::int64_t most_scratch(const Param& param) const override {
    const kernels::Shard whole = param.layout.whole();
    return is_vector(param) ? 0 : 4 * (whole.rows + (kernels::slim_bands(whole) + 1) * whole.cols);
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override {
    const Param& param = matrix.param;
    if (is_vector(param)) return plan_adamw(matrix, {.eps = 1e-8}, bucket);
    if (param.layout.whole().size() == 0) return;
    const auto& options = param.options_as<SlimOptions>();
    const kernels::Shard& shard = param.layout.shard;
    auto kept = [&](std::string_view name, std::int64_t length) {
      return ops::element<float>(param.state->tensor(name), matrix.index * length);
    };
    const SlimJob job{
        .weights = matrix.weights(),
        .gradient = matrix.gradient(),
        .clip = param.clip,
        .shard = shard,
        .row_averages = kept("row_averages", shard.rows),
        .col_averages = kept("column_averages", shard.global_cols),
        .history = reinterpret_cast<SlimHistory*>(kept("history", kHistoryFloats)),
        .beta2 = static_cast<float>(options.beta2()),
        .one_minus_beta2 = static_cast<float>(1 - options.beta2()),
        .per_squared_cap = per_squared_cap(options.role),
        .step = decay_then_step(param, options.lr()),
        .row_sums = bucket.workspace.take<float>(shard.rows),
        .col_sums = bucket.workspace.take<float>(shard.global_cols),
        .partials = bucket.workspace.take<float>(kernels::slim_bands(shard) * shard.cols),
        .skipped = matrix.skipped};
    // The planner rehearses an ordinary step, and not the first.
    if (param.layout.is_stack ||
        (param.state->number("surveyed") == 0 && !param.weights.is_meta())) {
      SlimJob survey = job;
      survey.is_survey = true;
      plan_pass(survey, kSurvey, param.layout, bucket);
    }
    plan_pass(job, kStep, param.layout, bucket);
  }
};

}  // namespace
}  // namespace detail

const detail::Rule& SlimOptions::rule() const {
  static const detail::SlimRule rule;
  return rule;
}

}  // namespace slimstep

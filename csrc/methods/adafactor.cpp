// Adafactor, on R for a projected parameter and on G for the others.
#include <slimstep/galore.h>

#include "csrc/formats/moments.h"
#include "csrc/formats/weights.h"
#include "csrc/projections/projection.h"

namespace slimstep {
namespace detail {
namespace {

using kernels::Shard;
using kernels::Side;

/// Adafactor factors the last two dimensions of a tensor. A vector is a single row, for which the
/// factored second moment is the exact one. Every rank of a matrix keeps all of its factors.
struct Factoring {
  Shard part;      ///< This rank's share of X, with any batch's matrices one above the other.
  Shard factored;  ///< What this rank keeps factors for.
  std::int64_t batch_rows;
  bool is_batch;

  explicit Factoring(const Param& param)
      : part(param.layout.moments_shard()),
        is_batch(!param.layout.projected() && param.weights.dim() > 2 &&
                 param.layout.whole().size() > 0) {
    if (is_batch) {
      const std::int64_t cols = param.weights.size(-1);
      part = {part.size() / cols,
              cols,
              param.layout.whole().size() / cols,
              cols,
              part.global_index(0, 0) / cols,
              0};
    } else if (param.weights.dim() == 1) {
      part = {1, part.rows, 1, part.global_rows, 0, part.row_offset};
    }
    factored = Shard::whole(is_batch ? part.rows : part.global_rows, part.global_cols);
    batch_rows = is_batch ? param.weights.size(-2) : factored.rows;
  }

  [[nodiscard]] std::int64_t col_count() const {
    return factored.rows / batch_rows * factored.cols;
  }
  [[nodiscard]] std::int64_t first_row() const { return is_batch ? 0 : part.row_offset; }
};

constexpr int kFactorSums = kAfterProjection, kUpdateNorm = kFactorSums + 1,
              kApplying = kUpdateNorm + 1;

/// The learning rate before it is scaled by the weights' size.
double base_lr(const Param& param, std::int64_t step) {
  const auto& options = param.options_as<GaLoreAdafactorOptions>();
  if (!options.relative_step()) return options.lr().value_or(0);
  // torch.distributed.checkpoint makes state by a first step at lr 0, which must change nothing.
  if (options.lr() == 0 && step == 1) return 0;
  const auto count = static_cast<double>(step);
  return std::min(options.warmup_init() ? 1e-6 * count : 1e-2, 1 / std::sqrt(count));
}

/// Floats that each rank fills a part of, and that are summed after `stage`.
float* take_shared(std::int64_t count, const Matrix& matrix, int stage, Ranks over,
                   Bucket& bucket) {
  auto* values = bucket.workspace.take<float>(count);
  if (bucket.is_sharded) bucket.workspace.view(values, {count}).zero_();
  bucket.sum(stage, matrix.param.layout, over, values, count);
  return values;
}

void plan_weight_norms(kernels::AdafactorJob& job, const Shard& shard, const Matrix& matrix,
                       Bucket& bucket) {
  const WeightFormat& format = *matrix.param.format;
  job.weight_rows = shard.global_rows + format.extra_norms(matrix.param);
  float* norms = take_shared(job.weight_rows, matrix, kFactorSums, kOtherParts, bucket);
  format.plan_norms(matrix, shard, norms, kFactorSums, bucket);
  job.weight_norms = norms;
  job.weight_count = shard.global_rows * shard.global_cols;
}

/// The factors and the step's size are the whole matrix's, and the other stages this rank's own.
void plan_stages(const kernels::AdafactorJob& job, const Factoring& shape, Bucket& bucket) {
  using enum kernels::AdafactorStage;
  auto add = [&](int stage, kernels::AdafactorStage part, const Shard& shard) {
    if (shard.size() == 0) return;
    kernels::AdafactorJob added = job;
    added.stage = part;
    added.shard = shard;
    added.row_factors += part == Factors ? 0 : shape.first_row();
    added.col_factors += part == Factors ? 0 : shape.part.col_offset;
    bucket.add(stage, &kernels::Backend::adafactor, added);
  };
  add(kUpdateNorm, Factors, shape.factored);
  add(kUpdateNorm, Norm, shape.part);
  add(kApplying, StepSize, Shard::whole(shape.part.global_rows, shape.part.global_cols));
  add(kApplying, Apply, shape.part);
}

void plan_adafactor(const Matrix& matrix, Bucket& bucket) {
  const Param& param = matrix.param;
  const Layout& layout = param.layout;
  const auto& options = param.options_as<GaLoreAdafactorOptions>();
  if (layout.whole().size() == 0) return;
  const Factoring shape(param);
  const Shard& part = shape.part;
  float* projected = layout.projected() ? plan_projection(matrix, bucket).values : nullptr;
  const kernels::Input input =
      layout.projected() ? kernels::Input{projected, kernels::Dtype::F32} : matrix.gradient();
  const double new_share = std::pow(static_cast<double>(param.state->step), options.decay_rate());
  const auto [eps, least_weight_rms] = options.eps();
  const Ranks others = layout.projected() ? layout.other_channels() : kOtherParts;
  auto factors = [&](std::int64_t count) {
    return take_shared(count, matrix, kFactorSums, shape.is_batch ? 0 : others, bucket);
  };

  kernels::AdafactorJob job{
      .input = input,
      .clip = param.clip,
      .shard = part,
      .batch_rows = shape.batch_rows,
      .row_moments = ops::element<float>(param.state->tensor("exp_avg_sq_row"),
                                         matrix.index * shape.factored.rows),
      .col_moments = ops::element<float>(param.state->tensor("exp_avg_sq_col"),
                                         matrix.index * shape.factored.cols),
      .row_factors = factors(shape.factored.rows),
      .col_factors = factors(shape.col_count()),
      .beta2 = static_cast<float>(1 - new_share),
      .one_minus_beta2 = static_cast<float>(new_share),
      // At zero, a row of zeros would divide by zero.
      .eps = static_cast<float>(std::max(eps, 1e-32)),
      .lr = static_cast<float>(base_lr(param, param.state->step)),
      .clip_threshold = static_cast<float>(options.clip_threshold()),
      .weight_decay = static_cast<float>(options.weight_decay()),
      .least_weight_rms = static_cast<float>(least_weight_rms),
      .momentum = options.beta1() ? moments_of(matrix) : kernels::Moments{},
      .beta1 = static_cast<float>(options.beta1().value_or(0)),
      .one_minus_beta1 = static_cast<float>(1 - options.beta1().value_or(0)),
      .partials = take_shared(
          kernels::ceil_div(part.global_rows * part.global_cols, kernels::kAdafactorPart), matrix,
          kUpdateNorm, others, bucket),
      .step = bucket.workspace.take<kernels::StepScalars>(1),
      .out = projected,
      // Their runs must not shape those of R's momentum.
      .weights = layout.projected() ? kernels::Weights{} : matrix.weights(),
      .skipped = matrix.skipped};
  plan_squared_norms(matrix, input, part, Side::Right, job.row_factors + shape.first_row(),
                     kFactorSums, bucket);
  if (shape.factored.rows == shape.batch_rows) {
    plan_squared_norms(matrix, input, part, Side::Left, job.col_factors + part.col_offset,
                       kFactorSums, bucket);
  }
  if (options.scale_parameter())
    plan_weight_norms(job, layout.projected() ? layout.shard : part, matrix, bucket);
  bucket.sum(kFactorSums, layout, kOtherParts, matrix.skipped, 1);
  if (bucket.is_sharded) {
    plan_stages(job, shape, bucket);
  } else {
    bucket.add(kApplying, &kernels::Backend::adafactor, job);
  }
  param.format->plan_decay(matrix, job.step, bucket);
  if (layout.projected()) {
    plan_back_projection(matrix, projected, {static_cast<float>(options.scale()), 0}, job.step,
                         bucket);
  }
}

struct AdafactorRule : ProjectedRule {
  using Own = GaLoreAdafactorOptions;

  AdafactorRule() : ProjectedRule(3, "GaLoreAdafactor") { decays_on_device = true; }

  void list_options(Options& options, OptionList& list) const override {
    auto& own = static_cast<Own&>(options);
    const Allowed positive{"a number above 0", [](double x) { return static_cast<float>(x) > 0; }};
    const Allowed negative{"a finite number, at most 0", [](double x) { return is_size(-x); }};
    list.append({{"lr", &own.lr(), {"None or a finite number, at least 0", is_size}},
                 {"eps", &own.eps(), {"two finite numbers, at least 0", is_size}},
                 {"clip_threshold", &own.clip_threshold(), positive},
                 {"decay_rate", &own.decay_rate(), negative},
                 {"beta1", &own.beta1(), {"None or a number in [0, 1)", is_decay}},
                 {"scale_parameter", &own.scale_parameter(), kFlag},
                 {"relative_step", &own.relative_step(), kFlag},
                 {"warmup_init", &own.warmup_init(), kFlag}});
    list_moment_options(own, list);
    list_projection_options(own.projected, /*allows_both_sides=*/true, list);
  }

  void check_together(const Options& options) const override {
    const auto& own = static_cast<const Own&>(options);
    TORCH_CHECK_VALUE(own.relative_step() || own.lr(),
                      "relative_step=False needs an lr, but it is None");
    TORCH_CHECK_VALUE(own.relative_step() || !own.warmup_init(),
                      "warmup_init=True needs relative_step=True");
  }

  void check_for_step(const Options& options, bool is_first) const override {
    const auto& own = static_cast<const Own&>(options);
    TORCH_CHECK_VALUE(!own.relative_step() || !own.lr() || (is_first && own.lr() == 0),
                      "lr must be None with relative_step=True, but it is ", c10::IValue(own.lr()),
                      "; pass relative_step=False to use a rate or a scheduler");
  }

  /// A scheduler may have logged a rate there.
  void repair_loaded(Options& options) const override {
    if (auto& own = static_cast<Own&>(options); own.relative_step()) own.lr().reset();
  }

  void list_slots(const Param& param, Slots& slots) const override {
    if (param.options_as<Own>().beta1()) list_moment_slots(param, slots, /*has_second=*/false);
    list_projection_slots(param, slots);
    const Factoring shape(param);
    at::DimVector rows{param.layout.matrices, shape.factored.rows};
    at::DimVector cols{param.layout.matrices, shape.factored.cols};
    at::DimVector dims = param.layout.matrix_dims();
    if (shape.is_batch) {
      rows = cols = at::DimVector(param.weights.sizes().slice(0, param.weights.dim() - 1));
      cols.back() = shape.factored.cols;
      dims = leading_dims(param.weights.dim() - 2);
    }
    slots.tensors.append(
        {{"exp_avg_sq_row", rows, at::kFloat, dims}, {"exp_avg_sq_col", cols, at::kFloat, dims}});
  }

  [[nodiscard]] bool follows_cut(const Param& param, std::int64_t dim) const override {
    return param.layout.projected() ? ProjectedRule::follows_cut(param, dim)
                                    : dim < param.weights.dim() - 2;
  }

  void split_step(const Param& param, std::int64_t passes, Options& options) const override {
    ProjectedRule::split_step(param, passes, options);
    auto& own = static_cast<Own&>(options);
    own.lr(base_lr(param, param.state->step / passes + 1) / std::sqrt(passes)).relative_step(false);
  }

  [[nodiscard]] bool is_linear(const Param& param) const override {
    return param.layout.projected();
  }

  void plan(const Matrix& matrix, Bucket& bucket) const override { plan_adafactor(matrix, bucket); }
};

}  // namespace
}  // namespace detail

const detail::Rule& GaLoreAdafactorOptions::rule() const {
  static const detail::AdafactorRule rule;
  return rule;
}

}  // namespace slimstep

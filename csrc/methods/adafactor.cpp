// Adafactor, on R for a projected parameter and on G for the others.
#include <cmath>

#include "csrc/formats/int8.h"
#include "csrc/formats/weights.h"
#include "csrc/methods/adam.h"
#include "csrc/projections/back_projection.h"
#include "csrc/projections/projection.h"
#include "kernels/partition.h"

namespace slimstep::detail {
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

  explicit Factoring(const Parameter& param)
      : part(param.layout.moments_shard()),
        is_batch(!param.layout.projected() && param.tensor.dim() > 2 &&
                 param.layout.whole().size() > 0) {
    if (is_batch) {
      const std::int64_t cols = param.tensor.size(-1);
      part = {part.size() / cols,
              cols,
              param.layout.whole().size() / cols,
              cols,
              part.global_index(0, 0) / cols,
              0};
    } else if (param.tensor.dim() == 1) {
      part = {1, part.rows, 1, part.global_rows, 0, part.row_offset};
    }
    factored = Shard::whole(is_batch ? part.rows : part.global_rows, part.global_cols);
    batch_rows = is_batch ? param.tensor.size(-2) : factored.rows;
  }

  [[nodiscard]] std::int64_t col_count() const {
    return factored.rows / batch_rows * factored.cols;
  }
  [[nodiscard]] std::int64_t first_row() const { return is_batch ? 0 : part.row_offset; }
};

Slots adafactor_slots(const Parameter& param) {
  Slots slots = param.settings->beta1 ? moment_slots(param) : Slots{};
  slots.erase(
      std::remove_if(slots.begin(), slots.end(),
                     [](const Slot& slot) { return slot.member == &ParamState::exp_avg_sq; }),
      slots.end());
  const Factoring shape(param);
  at::DimVector rows{param.layout.matrices, shape.factored.rows};
  at::DimVector cols{param.layout.matrices, shape.factored.cols};
  if (shape.is_batch) {
    rows = cols = at::DimVector(param.tensor.sizes().slice(0, param.tensor.dim() - 1));
    cols.back() = shape.factored.cols;
  }
  const Slot::Cut cut = shape.is_batch ? Slot::Cut::Batches : Slot::Cut::Stack;
  slots.push_back({&ParamState::exp_avg_sq_row, rows, at::kFloat, 0, cut});
  slots.push_back({&ParamState::exp_avg_sq_col, cols, at::kFloat, 0, cut});
  return slots;
}

/// The learning rate before it is scaled by the weights' size.
double base_lr(const Parameter& param) {
  const Settings& settings = *param.settings;
  if (!settings.relative_step) return settings.manual_lr.value_or(0);
  // torch.distributed.checkpoint makes state by a first step at lr 0, which must change nothing.
  if (settings.manual_lr == 0 && param.state->step == 1) return 0;
  const auto step = static_cast<double>(param.state->step);
  return std::min(settings.warmup_init ? 1e-6 * step : 1e-2, 1 / std::sqrt(step));
}

/// Floats that each rank fills a part of, and that `list` then sums.
float* take_shared(std::int64_t count, const Matrix& matrix, std::vector<Partial>& list, Ranks over,
                   Bucket& bucket) {
  auto* values = bucket.workspace.take<float>(count);
  if (bucket.is_sharded) bucket.workspace.view(values, {count}).zero_();
  bucket.share(list, matrix.param.layout, values, count, over);
  return values;
}

void plan_squared_norms(kernels::Input input, const Shard& shard, Side side, float* norms,
                        const Matrix& matrix, Bucket& bucket) {
  if (shard.size() == 0) return;
  kernels::ReduceJob job{.gradient = input,
                         .shard = shard,
                         .side = side,
                         .squared_norms = norms,
                         .skipped = matrix.skipped};
  job.partials = bucket.workspace.take<float>(kernels::partial_floats(job));
  bucket.factor_sums.push_back(job);
}

void plan_weight_norms(kernels::AdafactorJob& job, const Shard& shard, const Matrix& matrix,
                       Bucket& bucket) {
  const ops::Int8Matrix* int8 = ops::int8_of(matrix.all_weights);
  const bool has_outliers = int8 != nullptr && !int8->outliers.empty();
  // The outliers of int8 weights count as one more row.
  job.weight_rows = shard.global_rows + (has_outliers ? 1 : 0);
  float* norms = take_shared(job.weight_rows, matrix, bucket.moments_partials, kOtherParts, bucket);
  if (has_outliers) {
    bucket.workspace.view(norms + shard.global_rows, {})
        .copy_(int8->outliers.values.square().sum());
  }
  if (job.weights.is_int8()) {
    bucket.int8_norms.push_back(
        {.from = job.weights, .rows = shard.rows, .cols = shard.cols, .squared_norms = norms});
  } else {
    plan_squared_norms({job.weights.data, job.weights.dtype}, shard, Side::Right, norms, matrix,
                       bucket);
  }
  job.weight_norms = norms;
  job.weight_count = shard.global_rows * shard.global_cols;
}

/// The factors and the step's size are the whole matrix's, and the other stages this rank's own.
void plan_stages(const kernels::AdafactorJob& job, const Factoring& shape, Bucket& bucket) {
  using enum kernels::AdafactorStage;
  auto add = [&](std::vector<kernels::AdafactorJob>& jobs, kernels::AdafactorStage stage,
                 const Shard& shard) {
    if (shard.size() == 0) return;
    kernels::AdafactorJob& added = jobs.emplace_back(job);
    added.stage = stage;
    added.shard = shard;
    if (stage == Factors) return;
    added.row_factors += shape.first_row();
    added.col_factors += shape.part.col_offset;
  };
  add(bucket.adafactor, Factors, shape.factored);
  add(bucket.adafactor, Norm, shape.part);
  add(bucket.adafactor_rest, StepSize,
      Shard::whole(shape.part.global_rows, shape.part.global_cols));
  add(bucket.adafactor_rest, Apply, shape.part);
}

void plan_adafactor(const Matrix& matrix, Bucket& bucket) {
  const Parameter& param = matrix.param;
  const Layout& layout = param.layout;
  const Settings& settings = *param.settings;
  if (layout.whole().size() == 0) return;
  const Factoring shape(param);
  const Shard& part = shape.part;
  float* projected = layout.projected() ? plan_projection(matrix, bucket).values : nullptr;
  const kernels::Input input =
      layout.projected() ? kernels::Input{projected, kernels::Dtype::F32} : matrix.gradient();
  const double new_share = std::pow(static_cast<double>(param.state->step), settings.decay_rate);
  const auto [eps, least_weight_rms] = settings.adafactor_eps;
  const Ranks others = layout.projected() ? layout.other_channels() : kOtherParts;
  auto factors = [&](std::int64_t count) {
    return take_shared(count, matrix, bucket.moments_partials, shape.is_batch ? 0 : others, bucket);
  };

  kernels::AdafactorJob job{
      .input = input,
      .shard = part,
      .batch_rows = shape.batch_rows,
      .row_moments =
          param.state->exp_avg_sq_row.data_ptr<float>() + matrix.index * shape.factored.rows,
      .col_moments =
          param.state->exp_avg_sq_col.data_ptr<float>() + matrix.index * shape.factored.cols,
      .row_factors = factors(shape.factored.rows),
      .col_factors = factors(shape.col_count()),
      .beta2 = static_cast<float>(1 - new_share),
      .one_minus_beta2 = static_cast<float>(new_share),
      // At zero, a row of zeros would divide by zero.
      .eps = static_cast<float>(std::max(eps, 1e-32)),
      .lr = static_cast<float>(base_lr(param)),
      .clip_threshold = static_cast<float>(settings.clip_threshold),
      .weight_decay = static_cast<float>(settings.weight_decay),
      .least_weight_rms = static_cast<float>(least_weight_rms),
      .momentum = settings.beta1 ? matrix.moments() : kernels::Moments{},
      .beta1 = static_cast<float>(settings.beta1.value_or(0)),
      .one_minus_beta1 = static_cast<float>(1 - settings.beta1.value_or(0)),
      .partials = take_shared(
          kernels::ceil_div(part.global_rows * part.global_cols, kernels::kAdafactorPart), matrix,
          bucket.adafactor_partials, others, bucket),
      .step = bucket.workspace.take<kernels::StepScalars>(1),
      .out = projected,
      .weights = matrix.weights(),
      .skipped = matrix.skipped};
  plan_squared_norms(input, part, Side::Right, job.row_factors + shape.first_row(), matrix, bucket);
  if (shape.factored.rows == shape.batch_rows) {
    plan_squared_norms(input, part, Side::Left, job.col_factors + part.col_offset, matrix, bucket);
  }
  if (settings.scale_parameter)
    plan_weight_norms(job, layout.projected() ? layout.shard : part, matrix, bucket);
  bucket.share(bucket.moments_partials, layout, matrix.skipped, 1, kOtherParts);
  if (bucket.is_sharded) {
    plan_stages(job, shape, bucket);
  } else {
    bucket.adafactor.push_back(job);
  }
  plan_outlier_decay(matrix, job.step, bucket);
  if (layout.projected()) {
    plan_back_projection(matrix, projected, {static_cast<float>(settings.scale), 0}, job.step,
                         bucket);
  }
}

}  // namespace

const Rule kGaLoreAdafactorRule{"GaLoreAdafactor", /*can_project=*/true, adafactor_slots,
                                plan_adafactor,    /*is_linear=*/true,   /*decays_on_device=*/true};

}  // namespace slimstep::detail

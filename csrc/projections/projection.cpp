#include "csrc/projections/projection.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/formats/basis.h"
#include "csrc/ops/products.h"

namespace slimstep::detail {
namespace {

using kernels::Distribution;
using kernels::GenerateJob;
using kernels::Side;

constexpr int kGenerating = 0, kProjecting = 1;

Projection kind_of(const Param& param) { return param.options->projection()->proj; }

/// The job that generates this shard's part of one of P's sequences into the workspace.
GenerateJob sequence(const Param& param, std::int64_t matrix, Distribution distribution,
                     ops::Workspace& workspace) {
  const Layout& layout = param.layout;
  std::int64_t first = layout.shard.reduced_offset(layout.side);
  std::int64_t end = first + layout.reduced();
  if (distribution == Distribution::Normal) {
    first *= layout.rank;
    end *= layout.rank;
  } else if (distribution == Distribution::Shift) {
    first /= layout.rank;
    end = kernels::ceil_div(end, layout.rank);
  }
  return {.distribution = distribution,
          .key = static_cast<std::uint64_t>(param.state->key),
          .renewal = static_cast<std::uint32_t>(param.state->number("renewals")),
          .matrix = static_cast<std::uint32_t>(layout.first_matrix + matrix),
          .first = first,
          .count = end - first,
          .rank = layout.rank,
          .out = workspace.take<float>(end - first)};
}

at::Tensor dense_matrix(const Param& param, std::int64_t matrix, Side side, Bucket& bucket) {
  ops::Workspace& workspace = bucket.workspace;
  const Layout& layout = param.layout;
  if (kind_of(param) == Projection::Svd) {
    return Basis{layout, *param.state, matrix, side}.read(at::kFloat, bucket);
  }
  auto generated = [&](Distribution distribution) {
    const GenerateJob job = sequence(param, matrix, distribution, workspace);
    bucket.device.run_one(&kernels::Backend::generate, job);
    return workspace.view(job.out, {job.count});
  };
  if (kind_of(param) == Projection::Random) {
    return generated(Distribution::Normal).view({layout.reduced(), layout.rank});
  }
  const at::Tensor signs = generated(Distribution::Sign);
  const at::Tensor shifts = generated(Distribution::Shift).view(at::kInt);
  const std::int64_t lead = layout.shard.reduced_offset(layout.side) % layout.rank;
  const at::Tensor k = at::arange(lead, lead + layout.reduced(), signs.options().dtype(at::kLong));
  const at::Tensor outputs =
      k.add(shifts.index_select(0, k.div(layout.rank, "floor"))).remainder(layout.rank);
  return at::zeros({layout.reduced(), layout.rank}, signs.options())
      .scatter_(1, outputs.unsqueeze(1), signs.unsqueeze(1));
}

/// `generated` is P if it is random, and null if it is a stored basis.
void dense_product(const Matrix& matrix, float* generated, float* out, Bucket& bucket) {
  const Layout& layout = matrix.param.layout;
  ops::Workspace& workspace = bucket.workspace;
  const ops::Workspace::Scope scope(workspace);
  const at::Tensor gradient = matrix.view(matrix.all_gradients);
  const at::Tensor basis = generated != nullptr
                               ? workspace.view(generated, {layout.reduced(), layout.rank})
                               : Basis{layout, *matrix.param.state, matrix.index, layout.side}.read(
                                     ops::operand_type(gradient), bucket);
  const at::Tensor result = workspace.view(out, {layout.moments_shard().rows, layout.rank});
  const at::Tensor one_sided =
      layout.two_sided ? workspace.take({layout.channels(), layout.rank}, at::kFloat) : result;
  ops::project(one_sided, layout.side == Side::Right ? gradient : gradient.t(), basis,
               bucket.device, workspace);
  if (!layout.two_sided) return;
  const Basis left{layout, *matrix.param.state, matrix.index, Side::Left};
  ops::multiply(result, left.read(at::kFloat, bucket).t(), one_sided);
}

Projected place_in(const Measured& measured, const Matrix& matrix) {
  const std::int64_t first = matrix.index * matrix.param.layout.channels();
  return {measured.kept + first, measured.squared_norms + first};
}

void plan_reading(const Matrix& matrix, Projected projected, Bucket& bucket) {
  const Param& param = matrix.param;
  const Layout& layout = param.layout;
  const Projection kind = kind_of(param);
  ops::Workspace& workspace = bucket.workspace;
  auto generated = [&](Distribution distribution) {
    const GenerateJob job = sequence(param, matrix.index, distribution, workspace);
    bucket.add(kGenerating, &kernels::Backend::generate, job);
    return job.out;
  };

  bucket.sum(kProjecting, layout, layout.other_terms(), projected.values,
             layout.moments_shard().size());
  bucket.sum(kProjecting, layout, kOtherParts, matrix.skipped, 1);
  if (layout.shard.size() == 0) {
    workspace.view(projected.values, {layout.moments_shard().size()}).zero_();
    workspace.view(projected.gradient_norms, {layout.channels()}).zero_();
    return;
  }
  kernels::ReduceJob job{.gradient = matrix.gradient(),
                         .shard = layout.shard,
                         .side = layout.side,
                         .projected = projected.values,
                         .squared_norms = projected.gradient_norms,
                         .skipped = matrix.skipped};
  if (kind == Projection::Sketch) {
    job.rank = layout.rank;
    job.factors = static_cast<float*>(generated(Distribution::Sign));
    if (job.rank > 1) job.shifts = static_cast<std::int32_t*>(generated(Distribution::Shift));
  } else if (layout.rank == 1 && !layout.two_sided) {
    const Basis basis{layout, *param.state, matrix.index, layout.side};
    job.factors = kind == Projection::Random ? static_cast<float*>(generated(Distribution::Normal))
                                             : ops::element<float>(basis.read(at::kFloat, bucket));
  } else {
    auto* normals =
        kind == Projection::Random ? static_cast<float*>(generated(Distribution::Normal)) : nullptr;
    bucket.call(kProjecting, [matrix, normals, projected, &bucket] {
      dense_product(matrix, normals, projected.values, bucket);
    });
  }
  job.partials = workspace.take<float>(kernels::partial_floats(job));
  bucket.add(kProjecting, job.rank > 1 ? &kernels::Backend::sketch : &kernels::Backend::reduce,
             job);
}

}  // namespace

Projected plan_projection(const Matrix& matrix, Bucket& bucket) {
  const Param& param = matrix.param;
  if (param.accumulated) {
    return {param.accumulated->values[matrix.index].data_ptr<float>(), nullptr};
  }
  if (param.measured) return place_in(*param.measured, matrix);
  const Projected projected{bucket.workspace.take<float>(param.layout.moments_shard().size()),
                            bucket.workspace.take<float>(param.layout.channels())};
  plan_reading(matrix, projected, bucket);
  return projected;
}

/// At a higher rank, the R of all matrices at once would take too much memory.
bool ProjectedRule::measures_gradient(const Param& param) const {
  return param.layout.rank == 1 && !param.layout.two_sided;
}

void ProjectedRule::plan_measuring(const Matrix& matrix, Bucket& bucket) const {
  plan_reading(matrix, place_in(matrix.param.measured.value_or(Measured{}), matrix), bucket);
}

std::int64_t ProjectedRule::most_scratch(const Param& param) const {
  const Layout& layout = param.layout;
  if (!layout.projected()) return 0;
  const kernels::ReduceJob whole{.gradient = {},
                                 .shard = layout.whole(),
                                 .side = layout.side,
                                 .rank = kind_of(param) == Projection::Sketch ? layout.rank : 1};
  const std::int64_t p_cols = kind_of(param) == Projection::Random ? layout.rank : 2;
  return 4 * (whole.shard.channels(layout.side) * (layout.rank + 4) +
              whole.shard.reduced(layout.side) * p_cols + kernels::partial_floats(whole));
}

std::vector<at::Tensor> dense_projections(Params all, const at::Tensor& weights) {
  const auto found = std::find_if(
      all.begin(), all.end(), [&](const Param& param) { return param.weights.is_same(weights); });
  TORCH_CHECK_VALUE(found != all.end(), "the tensor is not one of this optimizer's parameters");
  Param param = *found;
  TORCH_CHECK_VALUE(param.layout.projected(), param.describe(), " is not projected");
  TORCH_CHECK_VALUE(param.state->exists(), param.describe(), " has had no step yet");
  if (!check_state(param, *param.state)) *param.state = converted_state(param, *param.state);
  param.layout.shard = param.layout.whole();
  const Layout& layout = param.layout;
  const c10::DeviceGuard guard(param.device());
  ops::Workspace workspace(param.device());
  Bucket bucket(ops::Device::open(param.device()), workspace);
  std::vector<at::Tensor> sides;
  for (const Side side : basis_sides(layout)) {
    const at::DimVector sizes = layout.stacked({layout.shard.reduced(side), layout.rank});
    const at::Tensor& dense =
        sides.emplace_back(at::zeros(sizes, at::dtype(at::kFloat).device(param.device())));
    for (std::int64_t matrix = 0; matrix < layout.matrices; ++matrix) {
      (layout.is_stack ? dense[matrix] : dense).copy_(dense_matrix(param, matrix, side, bucket));
      workspace.reset();
    }
  }
  return sides;
}

}  // namespace slimstep::detail

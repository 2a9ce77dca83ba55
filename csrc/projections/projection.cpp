#include "csrc/projections/projection.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include "csrc/engine/accumulation.h"
#include "csrc/ops/products.h"
#include "csrc/projections/basis.h"
#include "kernels/partition.h"

namespace slimstep::detail {
namespace {

using kernels::Distribution;
using kernels::GenerateJob;
using kernels::Side;

/// The job that generates this shard's part of one of P's sequences into the workspace.
GenerateJob sequence(const Parameter& param, std::int64_t matrix, Distribution distribution,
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
          .renewal = static_cast<std::uint32_t>(param.state->renewals),
          .matrix = static_cast<std::uint32_t>(layout.first_matrix + matrix),
          .first = first,
          .count = end - first,
          .rank = layout.rank,
          .out = workspace.take<float>(end - first)};
}

at::Tensor dense_matrix(const Parameter& param, std::int64_t matrix, Side side,
                        const ops::Device& device, ops::Workspace& workspace) {
  const Layout& layout = param.layout;
  if (param.settings->proj == Projection::Svd) {
    return read_basis({param, matrix, side}, at::kFloat, device, workspace);
  }
  auto generated = [&](Distribution distribution) {
    const GenerateJob job = sequence(param, matrix, distribution, workspace);
    device.run_one(&kernels::Backend::generate, job);
    return workspace.view(static_cast<float*>(job.out), {job.count});
  };
  if (param.settings->proj == Projection::Random) {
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
                               : read_basis({matrix.param, matrix.index, layout.side},
                                            ops::operand_type(gradient), bucket.device, workspace);
  const at::Tensor result = workspace.view(out, {layout.moments_shard().rows, layout.rank});
  const at::Tensor one_sided =
      layout.two_sided ? workspace.take({layout.channels(), layout.rank}, at::kFloat) : result;
  ops::project(one_sided, layout.side == Side::Right ? gradient : gradient.t(), basis, workspace);
  if (!layout.two_sided) return;
  const Basis left{matrix.param, matrix.index, Side::Left};
  ops::multiply(result, read_basis(left, at::kFloat, bucket.device, workspace).t(), one_sided);
}

}  // namespace

Projected plan_projection(const Matrix& matrix, Bucket& bucket) {
  const Parameter& param = matrix.param;
  const Layout& layout = param.layout;
  if (param.accumulated) {
    return {param.accumulated->values[matrix.index].data_ptr<float>(), nullptr};
  }
  const Projection kind = param.settings->proj;
  ops::Workspace& workspace = bucket.workspace;
  auto generated = [&](Distribution distribution) {
    return bucket.generate.emplace_back(sequence(param, matrix.index, distribution, workspace)).out;
  };

  const Projected projected{workspace.take<float>(layout.moments_shard().size()),
                            workspace.take<float>(layout.channels())};
  bucket.share(bucket.reduce_partials, layout, projected.values, layout.moments_shard().size(),
               layout.other_terms());
  bucket.share(bucket.reduce_partials, layout, matrix.skipped, 1, kOtherParts);
  if (layout.shard.size() == 0) {
    workspace.view(projected.values, {layout.moments_shard().size()}).zero_();
    workspace.view(projected.gradient_norms, {layout.channels()}).zero_();
    return projected;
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
    job.factors = kind == Projection::Random ? static_cast<float*>(generated(Distribution::Normal))
                                             : read_basis({param, matrix.index, layout.side},
                                                          at::kFloat, bucket.device, workspace)
                                                   .data_ptr<float>();
  } else {
    auto* normals =
        kind == Projection::Random ? static_cast<float*>(generated(Distribution::Normal)) : nullptr;
    bucket.products.emplace_back([matrix, normals, projected, &bucket] {
      dense_product(matrix, normals, projected.values, bucket);
    });
  }
  job.partials = workspace.take<float>(kernels::partial_floats(job));
  (job.rank > 1 ? bucket.sketch : bucket.reduce).push_back(job);

  return projected;
}

std::int64_t workspace_estimate(const Parameter& param) {
  const Layout& layout = param.layout;
  if (!layout.projected()) return 0;
  const kernels::ReduceJob whole{
      .gradient = {},
      .shard = layout.whole(),
      .side = layout.side,
      .rank = param.settings->proj == Projection::Sketch ? layout.rank : 1};
  const std::int64_t p_cols = param.settings->proj == Projection::Random ? layout.rank : 2;
  return 4 * (whole.shard.channels(layout.side) * (layout.rank + 4) +
              whole.shard.reduced(layout.side) * p_cols + kernels::partial_floats(whole));
}

at::Tensor dense_projection(Parameter param, Side side) {
  param.layout.shard = param.layout.whole();
  const Layout& layout = param.layout;
  const c10::DeviceGuard guard(param.tensor.device());
  const ops::Device device = ops::Device::open(param.tensor.device());
  ops::Workspace workspace(device.id);
  const at::Tensor all = at::zeros({layout.matrices, layout.shard.reduced(side), layout.rank},
                                   at::dtype(at::kFloat).device(device.id));
  for (std::int64_t matrix = 0; matrix < layout.matrices; ++matrix) {
    all[matrix].copy_(dense_matrix(param, matrix, side, device, workspace));
    workspace.reset();
  }
  return all.view(layout.stacked({layout.shard.reduced(side), layout.rank}));
}

}  // namespace slimstep::detail

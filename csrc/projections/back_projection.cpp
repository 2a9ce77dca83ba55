// From a direction of R's shape to the weights.
#include "csrc/formats/basis.h"
#include "csrc/ops/products.h"
#include "csrc/projections/projection.h"

namespace slimstep::detail {
namespace {

/// B = rows·colsᵀ, where each factor has `rank` columns.
struct Factors {
  at::Tensor rows, cols;
};

Factors factors_of(const Matrix& matrix, float* direction, Bucket& bucket) {
  const Layout& layout = matrix.param.layout;
  ops::Workspace& workspace = bucket.workspace;
  auto basis = [&](kernels::Side side, at::ScalarType as) {
    return Basis{layout, *matrix.param.state, matrix.index, side}.read(as, bucket);
  };
  at::Tensor small = workspace.view(direction, {layout.moments_shard().rows, layout.rank});
  if (layout.two_sided) {
    const at::Tensor half_way = workspace.take({layout.shard.rows, layout.rank}, at::kFloat);
    ops::multiply(half_way, basis(kernels::Side::Left, at::kFloat), small);
    small = half_way;
  }
  // fp16 has too little range for a direction that includes the learning rate.
  at::ScalarType type = ops::operand_type(matrix.all_weights);
  if (type == at::kHalf) type = at::kFloat;
  small = ops::converted(small, type, workspace);
  const at::Tensor large = basis(layout.side, type);
  return layout.side == kernels::Side::Right ? Factors{small, large} : Factors{large, small};
}

void project_back(const Matrix& matrix, float* direction, kernels::StepScalars step,
                  const kernels::StepScalars* on_device, Bucket& bucket) {
  const ops::Workspace::Scope scope(bucket.workspace);
  const at::Tensor& weights = matrix.all_weights;
  if (weights.is_cpu() && *matrix.skipped != 0) return;
  const Factors factors = factors_of(matrix, direction, bucket);
  if (!weights.is_cuda() && matrix.param.format->memory(weights).scalar_type() == at::kFloat) {
    if (weights.is_meta()) return;
    const double shrink = on_device != nullptr ? on_device->shrink : step.shrink;
    matrix.view(weights).addmm_(factors.rows, factors.cols.t(), 1 - shrink, -step.size);
    return;
  }
  // Tiles let our kernel round the weights, and obey a flag that only the GPU has seen.
  const kernels::Shard& shard = matrix.param.layout.shard;
  const std::int64_t length =
      std::min(ops::tile_rows(shard.rows, shard.cols, bucket.device), shard.rows);
  const at::Tensor tile = bucket.workspace.take({length, shard.cols}, at::kFloat);
  for (std::int64_t row = 0; row < shard.rows; row += length) {
    kernels::UpdateJob job{.weights = matrix.weights(row),
                           .direction = {tile.data_ptr(), kernels::Dtype::F32},
                           .shard = shard,
                           .step = step,
                           .skipped = matrix.skipped,
                           .shrink_from = on_device};
    job.shard.rows = std::min(length, shard.rows - row);
    job.shard.row_offset += row;
    ops::multiply(tile.slice(0, 0, job.shard.rows), factors.rows.slice(0, row, row + length),
                  factors.cols.t());
    bucket.device.run_one(&kernels::Backend::update, job);
  }
}

}  // namespace

void plan_back_projection(const Matrix& matrix, float* direction, kernels::StepScalars step,
                          const kernels::StepScalars* on_device, Bucket& bucket) {
  if (matrix.param.layout.shard.size() == 0) return;
  bucket.call(Bucket::kLastStage, [matrix, direction, step, on_device, &bucket] {
    project_back(matrix, direction, step, on_device, bucket);
  });
}

}  // namespace slimstep::detail

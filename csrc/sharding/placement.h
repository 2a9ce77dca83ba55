// Where a rank's part of a sharded parameter lies in the whole, and which ranks hold the rest.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimstep::detail {

/// One dimension of a device mesh.
struct Axis {
  std::string group;                ///< The same on all of its ranks.
  std::optional<std::int64_t> dim;  ///< What it cuts; nothing if its ranks hold replicas.
  std::int64_t size = 1, coordinate = 0;
  std::function<void(const at::Tensor&)> sum;  ///< An all-reduce, in place.
};

struct Placement {
  at::DimVector sizes;  ///< Of the whole parameter.
  at::DimVector offsets;
  std::vector<Axis> axes;

  /// Into how many parts the dimension is cut.
  [[nodiscard]] std::int64_t parts(std::int64_t dim) const;
};

/// It travels with the tensor itself, so the optimizers find it however the tensor reaches them.
void attach_placement(const at::Tensor& local, Placement placement);

/// Null unless the tensor is a part of a larger one.
const Placement* placement_of(const at::Tensor& tensor);

}  // namespace slimstep::detail

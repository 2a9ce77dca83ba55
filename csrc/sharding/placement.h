// Where a rank's part of a sharded parameter lies in the whole, and which ranks hold the rest.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace slimstep::detail {

/// A box of elements within a tensor.
struct Block {
  at::DimVector offsets, sizes;

  /// The elements that both have. A size is 0 if there are none.
  [[nodiscard]] Block overlap(const Block& other) const;

  /// The elements of `inner`, from a tensor that holds those of this block.
  [[nodiscard]] at::Tensor part(const at::Tensor& tensor, const Block& inner) const;
};

/// Divides a dimension as `torch.chunk` does, and takes one of the parts.
struct Cut {
  std::int64_t dim, parts, coordinate = 0;
  std::size_t axis = 0;
};
using Cuts = c10::SmallVector<Cut, 3>;

Block block_of(at::IntArrayRef sizes, std::span<const Cut> cuts);

/// One dimension of a device mesh, with the collectives among its ranks.
struct Axis {
  std::string group;                ///< The same on all of its ranks.
  std::optional<std::int64_t> dim;  ///< What it cuts; nothing if its ranks hold replicas.
  std::int64_t size = 1, coordinate = 0;
  bool cuts_last = false;  ///< FSDP2 cuts what tensor parallelism, on later axes, has already cut.
  std::function<void(const at::Tensor&)> sum;        ///< In place.
  std::function<void(const at::Tensor&)> broadcast;  ///< In place, from the first rank.
  /// The first rank gets all ranks' tensors, stacked.
  std::function<std::optional<at::Tensor>(const at::Tensor&)> gather;
};

struct Placement {
  at::DimVector sizes;  ///< Of the whole parameter.
  std::vector<Axis> axes;
  Block own;

  Placement(at::IntArrayRef sizes, std::vector<Axis> axes);

  /// This rank's cuts of another tensor, in the order in which they are made. Where the parameter
  /// is cut along d, that one is cut along `dims[d]`, unless that is missing or negative.
  [[nodiscard]] Cuts cuts(at::IntArrayRef dims) const;

  /// Into how many parts the dimension is cut.
  [[nodiscard]] std::int64_t parts(std::int64_t dim) const;
};

/// The `dims` of a tensor whose first `count` dimensions are the parameter's.
at::DimVector leading_dims(std::int64_t count);

}  // namespace slimstep::detail

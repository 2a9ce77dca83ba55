#include "csrc/sharding/placement.h"

#include <numeric>

namespace slimstep::detail {

Block Block::overlap(const Block& other) const {
  Block both = *this;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    both.offsets[dim] = std::max(offsets[dim], other.offsets[dim]);
    const auto end = std::min(offsets[dim] + sizes[dim], other.offsets[dim] + other.sizes[dim]);
    both.sizes[dim] = std::max<std::int64_t>(end - both.offsets[dim], 0);
  }
  return both;
}

at::Tensor Block::part(const at::Tensor& tensor, const Block& inner) const {
  at::Tensor result = tensor;
  for (std::int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    result = result.narrow(dim, inner.offsets[dim] - offsets[dim], inner.sizes[dim]);
  }
  return result;
}

Block block_of(at::IntArrayRef sizes, std::span<const Cut> cuts) {
  Block block{at::DimVector(sizes.size(), 0), at::DimVector(sizes)};
  for (const Cut& cut : cuts) {
    std::int64_t& size = block.sizes[cut.dim];
    const std::int64_t length = (size + cut.parts - 1) / cut.parts;
    const std::int64_t start = std::min(cut.coordinate * length, size);
    block.offsets[cut.dim] += start;
    size = std::min(length, size - start);
  }
  return block;
}

Placement::Placement(at::IntArrayRef sizes, std::vector<Axis> axes)
    : sizes(sizes),
      axes(std::move(axes)),
      own(block_of(sizes, cuts(leading_dims(std::ssize(sizes))))) {}

Cuts Placement::cuts(at::IntArrayRef dims) const {
  Cuts all;
  for (const bool last : {false, true}) {
    for (std::size_t index = 0; index < axes.size(); ++index) {
      const Axis& axis = axes[index];
      if (axis.cuts_last != last || !axis.dim || *axis.dim >= std::ssize(dims)) continue;
      if (dims[*axis.dim] >= 0) all.push_back({dims[*axis.dim], axis.size, axis.coordinate, index});
    }
  }
  return all;
}

std::int64_t Placement::parts(std::int64_t dim) const {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.dim == dim ? axis.size : 1;
  return count;
}

at::DimVector leading_dims(std::int64_t count) {
  at::DimVector dims(count);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

}  // namespace slimstep::detail

#include "csrc/sharding/placement.h"

namespace slimstep::detail {
namespace {

struct PlacementMeta : c10::BackendMeta {
  explicit PlacementMeta(Placement placement) : placement(std::move(placement)) {}
  Placement placement;
};

}  // namespace

std::int64_t Placement::parts(std::int64_t dim) const {
  std::int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.dim == dim ? axis.size : 1;
  return count;
}

void attach_placement(const at::Tensor& local, Placement placement) {
  local.unsafeGetTensorImpl()->set_backend_meta(
      c10::make_intrusive<PlacementMeta>(std::move(placement)));
}

const Placement* placement_of(const at::Tensor& tensor) {
  const auto* found =
      dynamic_cast<PlacementMeta*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return found == nullptr ? nullptr : &found->placement;
}

}  // namespace slimstep::detail

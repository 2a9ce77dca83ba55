#include "csrc/formats/outliers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/unique_consecutive.h>
#include <ATen/ops/zeros.h>

#include "kernels/jobs.h"

namespace slimstep::ops {
namespace {

// At most an eighth of a group are outliers, each this many times the largest of the rest. Among
// normal weights that is 6.4 deviations, which leaves levels at most 2.3 times as coarse.
constexpr std::int64_t kOutlierRarity = 8;
constexpr double kOutlierRatio = 4.2;
// A cheap test, which spares all but a few groups the sorting: the largest size over the mean.
constexpr double kSuspectRatio = 5.5;

/// The outliers' places, among the columns from `first` on that are `count` groups of `length`.
at::Tensor outlier_places(const at::Tensor& sizes, std::int64_t first, std::int64_t count,
                          std::int64_t length) {
  const at::Tensor groups = sizes.narrow(1, first, count * length).unflatten(1, {count, length});
  const at::Tensor suspects = groups.amax(2).gt(groups.mean(2).mul_(kSuspectRatio)).nonzero();
  const at::Tensor rows = suspects.select(1, 0);
  const at::Tensor within = suspects.select(1, 1);
  const std::int64_t most = std::max<std::int64_t>(length / kOutlierRarity, 1);
  const auto [largest, columns] = groups.index({rows, within}).topk(most + 1, 1);
  const at::Tensor starts = rows.mul(sizes.size(1)).add(within, length).add(first);
  const at::Tensor rest = largest.narrow(1, most, 1);
  // Among the zeros of a pruned matrix, every weight would be one.
  const at::Tensor is_outlier = largest.gt(rest.mul(kOutlierRatio)).logical_and(rest.gt(0));
  return columns.add(starts.unsqueeze(1)).masked_select(is_outlier);
}

void become(const at::Tensor& target, const at::Tensor& source) {
  target.resize_(source.sizes()).copy_(source);
}

}  // namespace

Outliers Outliers::none(at::Device device) {
  return {at::empty({0}, at::dtype(at::kLong).device(device)),
          at::empty({0}, at::dtype(at::kFloat).device(device))};
}

Outliers Outliers::taken_from(const at::Tensor& matrix) {
  const at::Tensor sizes = matrix.abs();
  const auto [whole_groups, rest] = std::div(matrix.size(1), std::int64_t{kernels::kRunLength});
  std::vector<at::Tensor> found{none(matrix.device()).places};
  if (whole_groups > 0)
    found.push_back(outlier_places(sizes, 0, whole_groups, kernels::kRunLength));
  if (rest > 1) found.push_back(outlier_places(sizes, matrix.size(1) - rest, 1, rest));
  const at::Tensor places = at::cat(found);
  Outliers taken{places, matrix.view(-1).index_select(0, places).to(at::kFloat)};
  matrix.view(-1).index_fill_(0, places, 0);
  return taken;
}

void Outliers::clear() const {
  places.resize_({0});
  values.resize_({0});
}

void Outliers::merge(const Outliers& more, std::int64_t first) const {
  if (more.empty()) return;
  const auto [all_places, order] = at::cat({places, more.places.add(first)}).sort();
  const auto [distinct, slots, counts] =
      at::unique_consecutive(all_places, /*return_inverse=*/true);
  // A place occurs at most twice, so its sum does not depend on the order.
  const at::Tensor sums = at::zeros(distinct.sizes(), values.options())
                              .index_add_(0, slots, at::cat({values, more.values}).index({order}));
  become(places, distinct);
  become(values, sums);
}

void Outliers::add_to(const at::Tensor& band, std::int64_t first, bool is_whole) const {
  if (empty()) return;
  Outliers own = *this;
  if (!is_whole) {
    auto index_of = [&](std::int64_t place) {
      return at::searchsorted(places, place).item<std::int64_t>();
    };
    const std::int64_t begin = index_of(first);
    const std::int64_t end = index_of(first + band.numel());
    own = {places.slice(0, begin, end).sub(first), values.slice(0, begin, end)};
  }
  const at::Tensor flat = band.view(-1);
  flat.index_copy_(0, own.places,
                   own.values.add(flat.index_select(0, own.places)).to(band.dtype()));
}

}  // namespace slimstep::ops

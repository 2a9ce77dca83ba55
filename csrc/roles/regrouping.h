// Finds which parameters a checkpoint's groups held. It stores no names, but the key in each state
// was made from one. This lets a run go on as it was sorted, by an earlier release's rules too.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace slimstep::detail {

struct SavedGroup {
  std::int64_t seed;
  std::vector<std::int64_t> keys;  ///< `kAbsent` for a parameter without state.
};

struct Regrouped {
  std::vector<at::Tensor> params;
  std::size_t origin = 0;  ///< The present group that holds most of them.
};

/// One for each saved group. Nothing if `groups` are those already, or are of other parameters.
std::optional<std::vector<Regrouped>> sorted_as_saved(
    const std::vector<std::vector<at::Tensor>>& groups, const std::vector<SavedGroup>& saved);

}  // namespace slimstep::detail

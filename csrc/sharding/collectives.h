// Sums over ranks: the only collective that the optimizers use.
#pragma once

#include <span>

#include "csrc/engine/layout.h"

namespace slimstep::detail {

/// A result that is complete only once it is summed over some of a parameter's other ranks.
struct Partial {
  const Layout* layout;
  at::Tensor values;
  Ranks over;
};

/// Sums in place, in one collective for each mesh axis and type, however many partials there are.
void sum_over_ranks(std::span<const Partial> partials);

}  // namespace slimstep::detail

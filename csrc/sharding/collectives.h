// What the ranks of a sharded parameter do together.
#pragma once

#include <bitset>

#include "csrc/sharding/placement.h"

namespace slimstep::detail {

/// Some of a placement's axes, by their index.
using Axes = std::bitset<64>;

/// A result that is complete only once it is summed over some of a parameter's other ranks.
struct Partial {
  const Placement* placement;
  Axes over;
  at::Tensor values;
};

/// Sums in place, in one collective for each mesh axis and type, however many partials there are.
void sum_over_ranks(std::span<const Partial> partials);

/// Undoes the cuts of a tensor of these sizes. Only the rank that is first in all of them gets it.
std::optional<at::Tensor> gathered(const Placement& placement, const Cuts& cuts,
                                   at::IntArrayRef sizes, const at::Tensor& part);

/// From the rank that is first on all of these axes.
void broadcast(const Placement& placement, Axes over, const at::Tensor& values);

bool is_first_on(const Placement& placement, Axes axes);

}  // namespace slimstep::detail

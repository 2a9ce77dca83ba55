// What an optimizer's steps take: as they are now, or predicted for a planner.
#pragma once

#include <slimstep/memory_report.h>

#include "csrc/engine/engine.h"

namespace slimstep::detail {

struct GroupOutline {
  std::string name;  ///< Empty if it has none.
  std::size_t size;
};

MemoryReport memory_report(const Engine& engine, Params all, std::span<const GroupOutline> groups);

/// What the state takes, or will take after a step.
std::int64_t state_bytes(const Param& param);

/// One parameter's, on one rank, in bytes.
struct Costs {
  std::int64_t state = 0;
  std::int64_t workspace = 0;  ///< For one of its matrices alone, on a CPU.
  std::int64_t in_bucket = 0;  ///< What all of them hold of it while a bucket fills.
  std::int64_t renewal = 0;    ///< Allocated on top of that, in the costliest step.
  /// For each mesh axis: given to all-reduce in each step, and to other collectives in that one.
  std::vector<std::int64_t> summed, sent_in_renewal;
};

/// Found by running the rule's own step on a parameter of the meta device.
Costs costs_of(Param param);

}  // namespace slimstep::detail

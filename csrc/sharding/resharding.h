// State in the form that can be cut anew: with its moments decoded, and its place in the whole.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

/// The state itself, unless it has 8-bit moments, whose runs belong to one shard.
ParamState decoded_state(const Parameter& param, const ParamState& state);

/// A tensor of the decoded state that ranks may hold different parts of.
struct StateCut {
  std::string name;
  std::vector<std::int64_t> sizes;    ///< Of the whole.
  std::vector<std::int64_t> follows;  ///< The parameter's dimensions that its first are cut with.
};

std::vector<StateCut> cuts_of(const Parameter& param);

}  // namespace slimstep::detail

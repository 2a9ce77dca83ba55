// The methods that ship, by the names under which Python's classes ask for them.
#pragma once

#include "csrc/engine/rule.h"

namespace slimstep::detail {

const Options& preset(std::string_view name);

/// Throws a ValueError unless a checkpoint's stored method is the rule's.
void check_method(std::int64_t saved, const Rule& rule);

}  // namespace slimstep::detail

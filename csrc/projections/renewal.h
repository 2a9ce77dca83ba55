// When P changes, and how a stored one is found.
#pragma once

#include "csrc/engine/param.h"
#include "csrc/ops/device.h"

namespace slimstep::detail {

bool next_step_renews(const Parameter& param);

/// Renews a projected parameter's P if its next step is due to, or if the last renewal failed.
void renew_if_due(const Parameter& param);

}  // namespace slimstep::detail

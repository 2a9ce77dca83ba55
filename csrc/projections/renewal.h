// When P changes, and how a stored one is found.
#pragma once

#include "csrc/engine/storage.h"

namespace slimstep::detail {

void list_renewal_slots(const Param& param, Slots& slots);

bool next_step_renews(const Param& param);

/// Renews a projected parameter's P if its next step is due to, or if the last renewal failed.
void renew_if_due(const Param& param);

/// See `Rule::rehearse_prepare`.
std::int64_t rehearse_renewal(const Param& param);

}  // namespace slimstep::detail

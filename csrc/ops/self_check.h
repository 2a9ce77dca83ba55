// A short comparison of a GPU's kernels with the CPU's, before they first touch anyone's weights.
#pragma once

#include "csrc/ops/device.h"

namespace slimstep::ops {

/// Throws if a step's kernels give other results on the device than on the CPU. It does nothing for
/// the CPU's own kernels, or once the device has passed.
void self_check(const Device& device);

}  // namespace slimstep::ops

// Makes a parameter's state, checks state that came from elsewhere, and converts it.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

/// The tensors that the parameter's state consists of.
Slots slots_of(const Parameter& param);

ParamState make_state(const Parameter& param);

/// Throws a ValueError unless a checkpoint's stored method is the optimizer's.
void check_method(std::int64_t saved, Method method);

/// Throws a ValueError if `state` cannot be this parameter's. Otherwise returns whether the kernels
/// can use it as it lies.
bool check_state(const Parameter& param, const ParamState& state);

/// A checked copy of `state` on the parameter's device, in the formats that its options ask for.
ParamState converted_state(const Parameter& param, const ParamState& state);

/// The moments of one matrix, as the kernels take them.
kernels::Moments moments_of(const ParamState& state, const Layout& layout, std::int64_t matrix);

}  // namespace slimstep::detail

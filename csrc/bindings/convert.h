// Python's group and state dictionaries, to and from their C++ forms.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "csrc/engine/state.h"

namespace slimstep::bindings {

/// Sets the options that `group` has. Other keys are left to their owners.
void read_settings(const py::dict& group, detail::Settings& settings);
py::dict write_settings(const detail::Settings& settings);

detail::ParamState read_state(const py::dict& entries);

/// Writes only what differs from `before`, which is most of the cost with many small tensors.
void write_state(const detail::ParamState& state, const detail::ParamState& before,
                 const py::dict& entries);

}  // namespace slimstep::bindings

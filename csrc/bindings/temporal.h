#pragma once

#include <torch/csrc/utils/pybind.h>

namespace slimstep::bindings {

void bind_temporal(py::module_& module);

}  // namespace slimstep::bindings

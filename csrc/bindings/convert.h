// Python's group and state dictionaries, to and from their C++ forms.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "csrc/engine/options.h"
#include "csrc/engine/state.h"

namespace slimstep::bindings {

py::object to_python(const c10::IValue& value);

/// A copy of `defaults` with the options that `group` has. Other keys are left to their owners.
/// Unless it is strict, a value of the wrong type is left out too.
std::unique_ptr<detail::Options> read_options(const py::dict& group,
                                              const detail::Options& defaults,
                                              bool is_strict = true);
py::dict write_options(const detail::Options& options);

std::optional<detail::Role> role_named(const std::string& name);

void read_state(const py::dict& entries, detail::State& state);
inline detail::State read_state(const py::dict& entries) {
  detail::State state;
  read_state(entries, state);
  return state;
}
/// The one string that dicts get for a name, which spares making and hashing one each time.
py::handle key_for(std::string_view name);

void write_state(const detail::State& state, const py::dict& entries);

}  // namespace slimstep::bindings

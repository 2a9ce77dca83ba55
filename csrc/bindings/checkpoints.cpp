// State on its way to a state dict, and back.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "csrc/bindings/core.h"
#include "csrc/methods/list.h"
#include "csrc/roles/regrouping.h"

namespace slimstep::bindings {
namespace {

/// Takes a sharded parameter, its entries and their cuts, and gives the entries in another form.
using Reshape = std::function<py::dict(py::object, py::dict, std::vector<detail::StateCut>)>;

py::dict stored(Core& /*core*/, Loan& loan, const Reshape& to_dtensors) {
  py::dict result;
  for (detail::Param param : loan.params) {
    const Loan::Item& item = loan.items[param.position];
    // A distributed checkpoint must have every key that a new optimizer asks for.
    detail::State unstepped;
    if (!item.state.exists() && !param.is_trainable) continue;
    if (!item.state.exists()) param.state = &(unstepped = detail::make_state(param));
    const detail::State state = detail::stored_state(param);
    py::dict entries = item.state.exists() ? py::dict(item.entries) : py::dict();
    const bool is_as_held =
        item.state.exists() &&
        std::all_of(state.tensors.begin(), state.tensors.end(), [&](const auto& entry) {
          return entry.second.is_same(item.state.tensor(entry.first));
        });
    if (!is_as_held) write_state(state, entries = entries.attr("copy")());
    const bool is_sharded = param.layout.placement != nullptr;
    result[item.param] =
        is_sharded ? to_dtensors(item.param, entries, detail::cuts_of(param, &state)) : entries;
  }
  return result;
}

py::dict converted(Core& core, Loan& loan, const py::dict& saved, const Reshape& to_local,
                   double last_grad_norm) {
  py::dict result;
  for (const detail::Param& param : loan.params) {
    const py::object& key = loan.items[param.position].param;
    if (!saved.contains(key) || py::len(saved[key]) == 0) continue;
    const py::dict entries = saved[key];
    const bool is_sharded = param.layout.placement != nullptr;
    const detail::State state =
        read_state(is_sharded ? to_local(key, entries, detail::cuts_of(param, nullptr)) : entries);
    if (state.step == 0) continue;
    const py::dict written;
    write_state(detail::converted_state(param, state), written);
    result[key] = written;
  }
  core.engine.note_load(last_grad_norm);
  return result;
}

}  // namespace

void bind_checkpoints(py::module_& module, py::class_<Core>& core) {
  using detail::StateCut;
  py::class_<StateCut>(module, "StateCut")
      .def_readonly("name", &StateCut::name)
      .def_property_readonly("sizes",
                             [](const StateCut& self) { return at::IntArrayRef(self.sizes).vec(); })
      .def_property_readonly("dims",
                             [](const StateCut& self) {
                               std::map<std::size_t, std::int64_t> by_axis;
                               for (const detail::Cut& cut : self.cuts) by_axis[cut.axis] = cut.dim;
                               return by_axis;
                             })
      .def("own_part",
           [](const StateCut& self, const at::Tensor& whole) {
             return detail::block_of(self.sizes, {})
                 .part(whole, detail::block_of(self.sizes, self.cuts));
           })
      .def_property_readonly("own_sizes", [](const StateCut& self) {
        return at::IntArrayRef(detail::block_of(self.sizes, self.cuts).sizes).vec();
      });
  // A run whose options have gone wrong must still be able to save.
  core.def("stored", borrowing<const Reshape&>(stored, /*checks_options=*/false))
      .def("converted", borrowing<const py::dict&, const Reshape&, double>(converted))
      .def("check_method",
           translated<Core&, const py::dict&>([](Core& self, const py::dict& entries) {
             const std::int64_t method = read_state(entries).method;
             if (method != detail::kAbsent) detail::check_method(method, self.defaults.rule());
           }))
      .def("repaired", translated<Core&, const py::dict&>([](Core& self, const py::dict& group) {
             const auto options = read_options(group, self.defaults);
             const py::dict before = write_options(*options);
             options->rule().repair_loaded(*options);
             return py::dict(write_options(*options).attr("items")() - before.attr("items")());
           }))
      .def("options_that_survive_loading", [](Core& self) {
        std::vector<std::string> names;
        for (const detail::Option& option : detail::list_of(self.defaults)) {
          if (option.survives_loading) names.emplace_back(option.name);
        }
        return names;
      });
  py::class_<detail::SavedGroup>(module, "SavedGroup")
      .def(py::init<std::int64_t, std::vector<std::int64_t>>());
  py::class_<detail::Regrouped>(module, "Regrouped")
      .def_readonly("params", &detail::Regrouped::params)
      .def_readonly("origin", &detail::Regrouped::origin);
  module.def("sorted_as_saved", &detail::sorted_as_saved);
  module.def("parameter_key", &detail::parameter_key);
}

}  // namespace slimstep::bindings

// Shards, the planner's costs, and Radius's masks.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "csrc/bindings/core.h"
#include "csrc/radius/sparse_mask.h"

namespace slimstep::bindings {
namespace {

void bind_shards(py::module_& module) {
  using detail::Axis;
  py::class_<Axis>(module, "Axis")
      .def(py::init<std::string, std::optional<std::int64_t>, std::int64_t, std::int64_t, bool>())
      .def_readwrite("sum", &Axis::sum)
      .def_readwrite("broadcast", &Axis::broadcast)
      .def_readwrite("gather", &Axis::gather);
  py::class_<LocalPart>(module, "LocalPart")
      .def(py::init([](const std::vector<std::int64_t>& sizes, std::vector<Axis> axes) {
        return LocalPart{{sizes, std::move(axes)}};
      }))
      .def_property_readonly(
          "sizes",
          [](const LocalPart& self) { return at::IntArrayRef(self.placement.own.sizes).vec(); })
      .def_readwrite("weights", &LocalPart::weights)
      .def_readwrite("gradient", &LocalPart::gradient);
}

void bind_costs(py::module_& module, py::class_<Core>& core) {
  using detail::Costs;
  py::class_<Costs>(module, "Costs")
      .def_readonly("state", &Costs::state)
      .def_readonly("workspace", &Costs::workspace)
      .def_readonly("in_bucket", &Costs::in_bucket)
      .def_readonly("renewal", &Costs::renewal)
      .def_readonly("summed", &Costs::summed)
      .def_readonly("sent_in_renewal", &Costs::sent_in_renewal);
  core.def("costs",
           borrowing([](Core&, Loan& loan) { return detail::costs_of(loan.params.at(0)); }));
  module.attr("BUCKET_BYTES") = detail::Bucket::kMostWorkspace;
}

void bind_masks(py::module_& module) {
  using ops::AdamWUpdate;
  using ops::MaskedGradients;
  using ops::SparseMask;
  using Tensor = const at::Tensor&;
  py::class_<AdamWUpdate>(module, "AdamWUpdate")
      .def(py::init([](Tensor weights, const py::dict& entries, double beta1, double beta2,
                       double eps, double weight_decay) {
        const detail::State state = read_state(entries);
        return AdamWUpdate{weights,
                           detail::Moments::in(state),
                           static_cast<double>(state.step),
                           beta1,
                           beta2,
                           eps,
                           weight_decay};
      }));
  py::class_<SparseMask>(module, "SparseMask")
      .def(py::init<std::int64_t, std::int64_t, at::Device>())
      .def_readonly("bits", &SparseMask::bits)
      .def_readonly("residual", &SparseMask::residual)
      .def("select",
           translated<const SparseMask&, const AdamWUpdate&>(std::mem_fn(&SparseMask::select)))
      .def("check", translated<const SparseMask&, Tensor, Tensor>(std::mem_fn(&SparseMask::check)))
      .def("load", translated<const SparseMask&, Tensor, Tensor>(std::mem_fn(&SparseMask::load)));
  auto without_gil = [](auto method) {
    return [method](const MaskedGradients& self, const auto&... args) {
      const py::gil_scoped_release others_may_run;
      return (self.*method)(args...);
    };
  };
  py::class_<MaskedGradients>(module, "MaskedGradients")
      .def(py::init<std::vector<at::Tensor>, std::vector<const SparseMask*>>(),
           py::keep_alive<1, 3>())
      .def("packed_buffer", &MaskedGradients::packed_buffer)
      .def("pack",
           translated<const MaskedGradients&, Tensor, double>(without_gil(&MaskedGradients::pack)))
      .def("unpack",
           translated<const MaskedGradients&, Tensor>(without_gil(&MaskedGradients::unpack)))
      .def("release_residuals",
           translated<const MaskedGradients&>(without_gil(&MaskedGradients::release_residuals)));
}

}  // namespace

void bind_distributed(py::module_& module, py::class_<Core>& core) {
  bind_shards(module);
  bind_costs(module, core);
  bind_masks(module);
}

}  // namespace slimstep::bindings

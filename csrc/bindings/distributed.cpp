#include "csrc/bindings/distributed.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "csrc/bindings/translated.h"
#include "csrc/engine/engine.h"
#include "csrc/engine/storage.h"
#include "csrc/radius/sparse_mask.h"
#include "csrc/sharding/resharding.h"

namespace slimstep::bindings {
namespace {

using Sizes = std::vector<std::int64_t>;

void bind_shards(py::module_& module) {
  using detail::Axis;
  py::class_<Axis>(module, "Axis")
      .def(py::init<std::string, std::optional<std::int64_t>, std::int64_t, std::int64_t,
                    std::function<void(const at::Tensor&)>>());
  module.def("attach_placement", [](const at::Tensor& local, const at::Tensor& whole,
                                    const Sizes& offsets, std::vector<Axis> axes) {
    detail::attach_placement(
        local, {at::DimVector(whole.sizes()), {offsets.begin(), offsets.end()}, std::move(axes)});
  });
  // Python's setter would refuse a gradient of another type than the weights'.
  module.def("lend_gradient", [](const at::Tensor& local, const std::optional<at::Tensor>& grad) {
    local.mutable_grad() = grad.value_or(at::Tensor());
  });
}

/// Each gives a list with an entry for each parameter, in order.
void bind_resharding(py::class_<Core>& core) {
  py::class_<detail::StateCut>(core, "StateCut")
      .def_readonly("name", &detail::StateCut::name)
      .def_readonly("sizes", &detail::StateCut::sizes)
      .def_readonly("follows", &detail::StateCut::follows);
  core.def("state_cuts", borrowing([](Optimizer& optimizer) {
             std::vector<std::vector<detail::StateCut>> all;
             for (const auto& param : detail::Engine::of(optimizer).parameters(optimizer)) {
               all.push_back(detail::cuts_of(param));
             }
             return all;
           }))
      .def("make_missing_states", borrowing([](Optimizer& optimizer) {
             for (const auto& param : detail::Engine::of(optimizer).parameters(optimizer)) {
               if (param.state != nullptr || !param.tensor.requires_grad()) continue;
               optimizer.state()[param.tensor.unsafeGetTensorImpl()] =
                   std::make_unique<detail::ParamState>(detail::make_state(param));
             }
           }))
      .def("decoded_states", borrowing([](Optimizer& optimizer) {
             std::vector<py::dict> all;
             for (const auto& param : detail::Engine::of(optimizer).parameters(optimizer)) {
               const py::dict& entries = all.emplace_back();
               if (param.state == nullptr) continue;
               write_state(detail::decoded_state(param, *param.state), {}, entries);
             }
             return all;
           }));
}

void bind_masks(py::module_& module) {
  using ops::AdamWUpdate;
  using ops::MaskedGradients;
  using ops::SparseMask;
  using Tensor = const at::Tensor&;
  py::class_<AdamWUpdate>(module, "AdamWUpdate")
      .def(py::init<at::Tensor, at::Tensor, at::Tensor, std::optional<at::Tensor>, double, double,
                    double, double, double>());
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
  bind_resharding(core);
  bind_masks(module);
}

}  // namespace slimstep::bindings

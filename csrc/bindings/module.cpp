#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "csrc/bindings/core.h"
#include "csrc/bindings/distributed.h"
#include "csrc/bindings/temporal.h"
#include "csrc/bindings/translated.h"
#include "csrc/engine/engine.h"
#include "csrc/engine/options.h"
#include "csrc/engine/regrouping.h"
#include "csrc/formats/int8.h"
#include "csrc/formats/linear.h"
#include "csrc/ops/trial.h"
#include "csrc/sampler/batch_estimator.h"

namespace slimstep::bindings {
namespace {

void bind_memory_report(py::module_& module) {
  using Group = MemoryReport::Group;
  py::class_<MemoryReport> report(module, "MemoryReport");
  py::class_<Group>(report, "Group")
      .def_readonly("name", &Group::name)
      .def_readonly("tensors", &Group::tensors)
      .def_readonly("projected", &Group::projected)
      .def_readonly("parameters", &Group::parameters)
      .def_readonly("rank", &Group::rank)
      .def_readonly("state_bytes", &Group::state_bytes)
      .def_readonly("adamw_bytes", &Group::adamw_bytes);
  report.def_readonly("groups", &MemoryReport::groups)
      .def_readonly("state_bytes", &MemoryReport::state_bytes)
      .def_readonly("adamw_bytes", &MemoryReport::adamw_bytes)
      .def_readonly("workspace_bytes", &MemoryReport::workspace_bytes)
      .def_readonly("gradient_bytes", &MemoryReport::gradient_bytes)
      .def_readonly("renewal_gradient_bytes", &MemoryReport::renewal_gradient_bytes)
      .def("__repr__", [](const MemoryReport& self) { return c10::str(self); });
}

detail::BackwardMode& mode_of(const Optimizer& optimizer) {
  return detail::Engine::of(optimizer).backward;
}

void bind_backward_mode(py::class_<Core>& core) {
  core.def("start_backward_mode",
           borrowing<std::int64_t, std::optional<double>>(
               [](Optimizer& optimizer, std::int64_t steps, std::optional<double> max_norm) {
                 mode_of(optimizer).start(optimizer, steps, max_norm);
               }))
      .def("stop_backward_mode",
           borrowing([](Optimizer& optimizer) { mode_of(optimizer).stop(optimizer); }))
      .def("set_accumulation_steps",
           translated<Core&, std::int64_t>([](Core& self, std::int64_t steps) {
             mode_of(self.optimizer()).set_accumulation_steps(steps);
           }))
      .def("is_in_backward", [](Core& self) { return mode_of(self.optimizer()).is_in_backward(); })
      .def("begin_backward",
           borrowing<const std::function<void()>&, bool>(
               [](Optimizer& optimizer, const std::function<void()>& at_end, bool ends_window) {
                 mode_of(optimizer).begin_backward(optimizer, at_end, ends_window);
               }))
      // Borrows one group with one parameter, whose position in the whole optimizer is given.
      .def("take_gradient",
           borrowing<std::int64_t>([](Optimizer& optimizer, std::int64_t position) {
             const py::gil_scoped_release others_may_run;
             detail::Parameter param = detail::Engine::of(optimizer).parameters(optimizer).at(0);
             param.position = position;
             mode_of(optimizer).take(optimizer, param);
           }))
      .def("end_backward", borrowing([](Optimizer& optimizer) {
             const py::gil_scoped_release others_may_run;
             return mode_of(optimizer).end_backward(optimizer);
           }))
      .def("has_marker", [](Core& self) { return mode_of(self.optimizer()).has_marker(); })
      .def("check_marker",
           borrowing([](Optimizer& optimizer) { mode_of(optimizer).check_marker(optimizer); }))
      .def("discard_window", translated<Core&>([](Core& self) {
             mode_of(self.optimizer()).drop_window(self.optimizer());
           }))
      .def("grad_norm", [](Core& self) { return self.optimizer().grad_norm(); })
      .def("last_finite_grad_norm", [](Core& self) {
        const at::Tensor& norm = mode_of(self.optimizer()).finite_norm;
        return norm.defined() ? norm.item<double>() : 0;
      });
}

void bind_int8(py::module_& module) {
  using ops::Int8Matrix;
  py::class_<Int8Matrix>(module, "Int8Matrix")
      .def(py::init([](const std::array<at::Tensor, 4>& parts) {
        return Int8Matrix{parts[0], parts[1], {parts[2], parts[3]}};
      }))
      .def("parts",
           [](const Int8Matrix& self) {
             return std::array{self.codes, self.ranges, self.outliers.places, self.outliers.values};
           })
      .def("check_stored", translated<const Int8Matrix&>(std::mem_fn(&Int8Matrix::check_stored)))
      .def_static("zeros", translated<std::int64_t, std::int64_t, at::Device>(&Int8Matrix::zeros))
      .def("encode", translated<const Int8Matrix&, const at::Tensor&, std::optional<std::uint32_t>>(
                         std::mem_fn(&Int8Matrix::encode)))
      .def("decoded",
           translated<const Int8Matrix&, at::ScalarType>(std::mem_fn(&Int8Matrix::decoded)));
  module.def("attach_int8", translated<const at::Tensor&, const Int8Matrix&>(&ops::attach_int8));
  module.def("int8_of", &ops::int8_of, py::return_value_policy::copy);
  module.def("linear",
             translated<const at::Tensor&, const at::Tensor&, const std::optional<at::Tensor>&>(
                 &ops::linear));
}

void bind_batch_estimator(py::module_& module) {
  using detail::BatchEstimator;
  using Count = std::int64_t;
  using Tensors = std::vector<at::Tensor>;
  py::class_<BatchEstimator>(module, "BatchEstimator")
      .def(py::init(translated<const Tensors&, double, Count, Count>(
          [](const auto&... args) { return std::make_unique<BatchEstimator>(args...); })))
      .def("add", translated<BatchEstimator&, const std::optional<at::Tensor>&>(
                      [](BatchEstimator& self, const auto& gradient) {
                        self.add(gradient.value_or(at::Tensor()));
                      }))
      .def("observe", translated<BatchEstimator&, const std::function<void(const at::Tensor&)>&>(
                          std::mem_fn(&BatchEstimator::observe)))
      .def("next_count", &BatchEstimator::next_count)
      .def("critical_count", &BatchEstimator::critical_count)
      .def("state",
           [](const BatchEstimator& self) {
             const auto [version, count, signal, noise] = self.state();
             return std::tuple(version, count, signal, noise);
           })
      .def("load", translated<BatchEstimator&, Count, Count, double, double>(
                       [](BatchEstimator& self, auto... fields) { self.load({fields...}); }));
}

void bind_regrouping(py::module_& module) {
  py::class_<detail::SavedGroup>(module, "SavedGroup")
      .def(py::init<std::int64_t, std::vector<std::int64_t>>());
  py::class_<detail::Regrouped>(module, "Regrouped")
      .def_readonly("params", &detail::Regrouped::params)
      .def_readonly("origin", &detail::Regrouped::origin);
  module.def("sorted_as_saved", &detail::sorted_as_saved);
  module.def("parameter_key", &detail::parameter_key);
}

void bind_core(py::module_& module) {
  py::class_<Core> core(module, "Core");
  bind_backward_mode(core);
  bind_distributed(module, core);
  core.def(py::init<const std::string&>())
      .def("defaults", &Core::defaults)
      .def("check_options", translated<Core&, const py::dict&>(std::mem_fn(&Core::check_options)))
      .def("converted", translated<Core&, const py::list&, const py::dict&, double>(
                            std::mem_fn(&Core::converted)))
      .def("step", borrowing([](Optimizer& optimizer) {
             const py::gil_scoped_release others_may_run;
             detail::Engine::of(optimizer).step(optimizer);
           }))
      .def("review", borrowing<bool>([](Optimizer& optimizer, bool has_bare_tensors) {
             detail::Engine::of(optimizer).review(optimizer, has_bare_tensors);
           }))
      .def("projections", borrowing<const at::Tensor&>(std::mem_fn(&Optimizer::projections)))
      .def("memory_report", borrowing(std::mem_fn(&Optimizer::memory_report)))
      .def("are_skips_counted",
           [](Core& self) { return detail::Engine::of(self.optimizer()).skips.is_settled(); })
      .def("skipped_updates", borrowing(std::mem_fn(&Optimizer::skipped_updates)));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_memory_report(module);
  bind_core(module);
  bind_regrouping(module);
  bind_int8(module);
  bind_batch_estimator(module);
  bind_temporal(module);
  module.attr("DEFAULT_RANK") = detail::kDefaultRank;
  module.def("cpu_kernels", [] { return kernels::cpu_backend().name; });
  module.def("has_cuda", &ops::has_cuda);
  module.def("build_details", &ops::build_details);
  module.def("cpu_kernel_sets", &ops::cpu_kernel_sets);
  module.def("begin_trial", translated<const std::string&>(&ops::begin_trial));
  module.def("end_trial", &ops::end_trial);
  module.def("delay_cpu_flags", &detail::delay_cpu_flags);
  module.def("is_storage_option", &detail::is_storage_option);
  module.def("set_parameter_name", &detail::set_parameter_name);
}

}  // namespace slimstep::bindings

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "csrc/bindings/core.h"
#include "csrc/formats/int8.h"
#include "csrc/formats/linear.h"
#include "csrc/formats/weights.h"
#include "csrc/methods/list.h"
#include "csrc/ops/trial.h"
#include "csrc/projections/activations.h"
#include "csrc/projections/projection.h"
#include "csrc/roles/roles.h"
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

void bind_backward_mode(py::class_<Core>& core) {
  core.def("start_backward_mode", borrowing<std::int64_t, std::optional<double>, bool>(
                                      [](Core& self, Loan& loan, auto... options) {
                                        self.engine.backward.start(loan.params, options...);
                                      }))
      .def("stop_backward_mode",
           borrowing([](Core& self, Loan& loan) { self.engine.backward.stop(loan.params); }))
      .def("set_accumulation_steps",
           translated<Core&, std::int64_t>([](Core& self, std::int64_t steps) {
             self.engine.backward.set_accumulation_steps(steps);
           }))
      .def("is_in_backward", [](Core& self) { return self.engine.backward.is_in_backward(); })
      .def("begin_backward", borrowing<const std::function<void()>&, std::optional<bool>>(
                                 [](Core& self, Loan& loan, const auto& at_end, auto ends_window) {
                                   self.engine.backward.begin_backward(loan.params, at_end,
                                                                       ends_window);
                                 }))
      // Borrows one group with one parameter, whose position in the whole optimizer is given.
      .def("take_gradient",
           borrowing<std::int64_t>([](Core& self, Loan& loan, std::int64_t position) {
             const py::gil_scoped_release others_may_run;
             loan.params.at(0).position = position;
             self.engine.backward.take(loan.params.at(0));
           }))
      .def("summed_parameters", borrowing([](Core&, Loan& loan) {
             std::vector<at::Tensor> summed;
             for (const detail::Param& param : loan.params) {
               if (param.rule().is_linear(param)) summed.push_back(param.leaf);
             }
             return summed;
           }))
      // These two borrow one parameter too.
      .def("with_projected_gradient",
           borrowing<const at::Tensor&, const at::Tensor&, const std::optional<at::Tensor>&, bool,
                     const detail::Deliver&>([](Core& self, Loan& loan, const auto& input,
                                                const auto& output, const auto& bias,
                                                bool is_transposed, const auto& deliver) {
             const detail::Param& param = loan.params.at(0);
             if (!self.engine.backward.wants_projection(param)) return output;
             return detail::with_projected_gradient(param, {input, output, bias, is_transposed},
                                                    deliver);
           }))
      .def("take_projection", borrowing<const at::Tensor&, std::int64_t>([](Core& self, Loan& loan,
                                                                            const auto&... args) {
             self.engine.backward.take_projection(loan.params.at(0), args...);
           }))
      .def("end_backward", borrowing([](Core& self, Loan& loan) {
             const py::gil_scoped_release others_may_run;
             return self.engine.backward.end_backward(loan.params);
           }))
      .def("watch_marker",
           [](Core& self, const at::Tensor& shard) { self.engine.backward.watch_marker(shard); })
      .def("has_marker", [](Core& self) { return self.engine.backward.has_marker(); })
      .def("check_marker", borrowing([](Core& self, Loan& loan) {
             self.engine.backward.check_marker(loan.params);
           }))
      .def("discard_window",
           translated<Core&>([](Core& self) { self.engine.backward.drop_window({}); }))
      .def("last_finite_grad_norm", [](Core& self) {
        const at::Tensor& norm = self.engine.backward.finite_norm;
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
      .def("decode_into", translated<const Int8Matrix&, const at::Tensor&, std::int64_t>(
                              std::mem_fn(&Int8Matrix::decode_into)))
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

void bind_roles(py::module_& module) {
  using detail::LayerKind;
  using detail::Use;
  using Text = std::string;
  using Targets = std::optional<std::vector<Text>>;
  py::enum_<LayerKind>(module, "LayerKind")
      .value("WEIGHTS", LayerKind::Weights)
      .value("TABLE", LayerKind::Table)
      .value("NORM", LayerKind::Norm)
      .value("OTHER", LayerKind::Other);
  py::class_<Use>(module, "Use")
      .def(py::init<std::size_t, std::vector<std::int64_t>, Text, Text, Text, Text, Text,
                    LayerKind>());
  py::class_<detail::ModelFacts>(module, "ModelFacts")
      .def(py::init<std::vector<Use>, std::set<Text>, std::set<Text>>());
  module.def("roles_of",
             translated<const detail::ModelFacts&, const Targets&, const detail::Matcher&>(
                 [](const auto&... args) {
                   std::vector<Text> names;
                   for (const detail::Role role : detail::roles_of(args...))
                     names.emplace_back(detail::kRoleNames.at(static_cast<std::size_t>(role)));
                   return names;
                 }));
  module.def("options_of", [](const Text& role, std::optional<std::int64_t> state_bits) {
    py::dict options;
    for (const auto& [name, value] :
         detail::options_of(role_named(role).value_or(detail::Role::Matrices), state_bits))
      options[py::str(name)] = to_python(value);
    return options;
  });
  module.def("set_parameter_name", &detail::set_parameter_name);
  module.attr("DEFAULT_RANK") = detail::kDefaultRank;
}

void bind_core(py::module_& module) {
  py::class_<Core> core(module, "Core");
  bind_backward_mode(core);
  bind_checkpoints(module, core);
  bind_distributed(module, core);
  core.def(py::init([](const std::string& preset) { return new Core{detail::preset(preset)}; }))
      .def("defaults", [](Core& self) { return write_options(self.defaults); })
      .def("check_options",
           translated<Core&, const py::dict&>([](Core& self, const py::dict& group) {
             const auto options = read_options(group, self.defaults);
             detail::check_options(*options);
             options->rule().check_for_step(*options, /*is_first=*/false);
           }))
      .def("step", borrowing([](Core& self, Loan& loan) {
             const py::gil_scoped_release others_may_run;
             self.engine.step(loan.params);
           }))
      .def("review", borrowing<bool>([](Core&, Loan& loan, bool has_bare_tensors) {
             detail::review(loan.params, has_bare_tensors);
           }))
      .def("projections", borrowing<const at::Tensor&>([](Core&, Loan& loan, const auto& weights) {
             return detail::dense_projections(loan.params, weights);
           }))
      .def("memory_report", borrowing([](Core& self, Loan& loan) {
             return detail::memory_report(self.engine, loan.params, loan.groups);
           }))
      .def_readwrite("max_grad_norm", &Core::max_grad_norm)
      .def_readwrite("found_roles", &Core::found_roles)
      .def("grad_norm", [](Core& self) { return self.engine.last_grad_norm(); })
      .def("sum_norm_with",
           [](Core& self, const std::function<void(const at::Tensor&)>& sum) {
             self.engine.sum_with_others = sum;
           })
      .def("are_skips_counted", [](Core& self) { return self.engine.skips.is_settled(); })
      .def("skipped_updates", borrowing([](Core& self, Loan& loan) {
             return self.engine.skipped_updates(loan.params);
           }));
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_memory_report(module);
  bind_core(module);
  bind_roles(module);
  bind_int8(module);
  bind_batch_estimator(module);
  module.def("cpu_kernels", [] { return kernels::cpu_backend().name; });
  module.def("has_cuda", &ops::has_cuda);
  module.def("build_details", &ops::build_details);
  module.def("cpu_kernel_sets", &ops::cpu_kernel_sets);
  module.def("begin_trial", translated<const std::string&>(&ops::begin_trial));
  module.def("end_trial", &ops::end_trial);
  module.def("delay_cpu_flags", &detail::delay_cpu_flags);
  // Python's setter would refuse a gradient of another type than the weights'.
  module.def("set_gradient", [](const at::Tensor& param, const at::Tensor& gradient) {
    param.mutable_grad() = gradient;
  });
}

}  // namespace slimstep::bindings

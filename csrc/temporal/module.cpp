// The extension `slimstep._temporal`.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "csrc/bindings/translated.h"
#include "csrc/temporal/attention.h"
#include "csrc/temporal/node_memory.h"

namespace slimstep::bindings {
namespace {

using namespace temporal;  // NOLINT(google-build-using-namespace)
using Index = std::int64_t;
using In = const at::Tensor&;

/// Lets the thread that prepares the next batch run beside the one that trains.
template <class... Args, class Function>
auto without_gil(Function function) {
  return translated<Args...>([function](Args... args) {
    const py::gil_scoped_release others_may_run;
    return std::invoke(function, args...);
  });
}

void bind_graph(py::module_& module) {
  py::class_<Sample>(module, "Sample")
      .def_readonly("nodes", &Sample::nodes)
      .def_readonly("root_nodes", &Sample::root_nodes)
      .def_readonly("roots", &Sample::roots)
      .def_readonly("neighbours", &Sample::neighbours)
      .def_readonly("events", &Sample::events)
      .def_readonly("ages", &Sample::ages);
  py::class_<Graph>(module, "Graph")
      .def(py::init(without_gil<In, In, In, Index>(
          [](const auto&... args) { return std::make_unique<Graph>(args...); })))
      .def("sample", without_gil<const Graph&, In, In, Index>(&Graph::sample))
      .def("pair_history", without_gil<const Graph&, In, In, In>(&Graph::pair_history))
      .def("partners", without_gil<const Graph&, In, In, Index>(&Graph::partners))
      .def("activity", without_gil<const Graph&, In, In, In>(&Graph::activity))
      .def_readonly_static("activities", &Graph::kActivities);
}

void bind_node_memory(py::module_& module) {
  py::class_<NodeMemory>(module, "NodeMemory")
      .def(py::init(translated<Index, Index, int, int, int, const std::string&>(
          [](const auto&... args) { return std::make_unique<NodeMemory>(args...); })))
      .def_static("bytes_per_node", &NodeMemory::bytes_per_node)
      .def("read", without_gil<const NodeMemory&, Index, In>([](auto& self, Index batch, In nodes) {
             const auto [memories, mails, memory_times, mail_times, events] =
                 self.read(batch, nodes);
             return std::tuple(memories, mails, memory_times, mail_times, events);
           }))
      .def("write",
           without_gil<const NodeMemory&, Index, In, In, In, In, In, Index>(&NodeMemory::write))
      .def("clear", without_gil<const NodeMemory&, Index>(&NodeMemory::clear))
      .def("path", [](const NodeMemory& self) { return self.block().path(); })
      .def("abandon", [](const NodeMemory& self) { self.block().abandon(); });
}

void bind_attention(py::module_& module) {
  module.def("time_code", without_gil<In, In>(&time_code));
  py::class_<Attention>(module, "Attention")
      .def(py::init(translated<const Sample&, In, In, In, In, const std::optional<at::Tensor>&>(
          [](const auto&... args) { return std::make_unique<Attention>(args...); })))
      .def("forward", without_gil<const Attention&>(&Attention::forward))
      .def("backward", without_gil<Attention&, In>(&Attention::backward));
}

}  // namespace

PYBIND11_MODULE(_temporal, module) {
  bind_graph(module);
  bind_node_memory(module);
  bind_attention(module);
}

}  // namespace slimstep::bindings

#include "csrc/bindings/core.h"

#include <torch/csrc/autograd/python_variable.h>

#include "csrc/formats/weights.h"
#include "csrc/roles/roles.h"

namespace slimstep::bindings {

void Loan::borrow(const Core& core, const Lent& lent, bool checks_options) {
  const auto& [all_groups, state, parts] = lent;
  std::size_t count = 0;
  for (const py::handle group : all_groups) count += py::len(group["params"]);
  params.reserve(count);
  items.reserve(count);  // The params point into it.
  Py_ssize_t cursor = 0;
  for (const py::handle entry : all_groups) {
    const auto group = entry.cast<py::dict>();
    // Shards cannot be placed by wrong options.
    const bool is_strict = checks_options || !parts.empty();
    detail::Options& of_group =
        *options_.emplace_back(read_options(group, core.defaults, is_strict));
    if (!of_group.common.max_grad_norm) of_group.common.max_grad_norm = core.max_grad_norm;
    if (is_strict) detail::check_options(of_group);
    std::array<const detail::Options*, detail::kRoleNames.size()> by_role{};
    groups.push_back({group.contains("name") ? std::string(py::str(group["name"])) : "", 0});
    for (const py::handle param : group["params"]) {
      TORCH_CHECK_TYPE(THPVariable_Check(param.ptr()), "parameter ", params.size(),
                       " is not a tensor");
      TORCH_CHECK(items.size() < count, "the groups changed during a call of the optimizer");
      ++groups.back().size;
      Item& item = items.emplace_back();
      item.param = py::reinterpret_borrow<py::object>(param);
      // The state is mostly in the parameters' order, which spares a call of the tensor's hash.
      PyObject *key = nullptr, *entries = nullptr;
      PyDict_Next(state.ptr(), &cursor, &key, &entries);
      if (key != param.ptr() && !state.empty()) {
        entries = PyDict_GetItemWithError(state.ptr(), param.ptr());
        // That hash is Python code, so Ctrl-C can arrive here.
        if (PyErr_Occurred() != nullptr) throw py::error_already_set();
      }
      item.entries = py::reinterpret_borrow<py::object>(entries);
      if (item.entries) read_state(item.entries, item.state);
      item.state.for_each_number([&](auto, std::int64_t value) { item.numbers.push_back(value); });

      const at::Tensor& whole = THPVariable_Unpack(param.ptr());
      const auto id = [&] {
        return py::reinterpret_steal<py::int_>(PyLong_FromVoidPtr(param.ptr()));
      };
      const detail::Options* options = &of_group;
      if (!core.found_roles.empty() && core.found_roles.contains(id())) {
        const auto role = core.found_roles[id()].cast<std::size_t>();
        if (by_role.at(role) == nullptr) {
          by_role[role] = &with_role(of_group, static_cast<detail::Role>(role));
        }
        options = by_role[role];
      }
      if (parts.empty() || !parts.contains(id())) {
        params.push_back(detail::param_of(whole, std::ssize(params), *options, item.state));
        continue;
      }
      const auto& part = parts[id()].cast<const LocalPart&>();
      detail::Param& added = params.emplace_back(detail::param_of(
          part.weights, std::ssize(params), *options, item.state, &part.placement));
      added.gradient = part.gradient.value_or(at::Tensor());
      added.leaf = whole;
      added.name = whole.name();
      added.is_trainable = whole.requires_grad();
    }
  }
}

const detail::Options& Loan::with_role(const detail::Options& of_group, detail::Role role) {
  detail::Options& options = *options_.emplace_back(detail::copy_of(of_group));
  detail::give_role(options, role);
  options.common = of_group.common;  // The decay and the state's width stay the user's.
  return options;
}

void Loan::give_back(const py::dict& state) {
  std::exception_ptr interruption;
  for (const Item& item : items) {
    if (!item.state.exists()) continue;
    py::dict entries = item.entries ? py::dict(item.entries) : py::dict();
    if (item.state.has_new_tensors) {
      for (const auto name : item.state.outdated) entries.attr("pop")(name, py::none());
      write_state(item.state, entries);
    } else {
      // Writing all would be most of the cost with many small tensors.
      std::size_t index = 0;
      item.state.for_each_number([&](std::string_view name, std::int64_t value) {
        if (index >= item.numbers.size() || item.numbers[index++] != value)
          entries[key_for(name)] = value;
      });
    }
    if (item.entries) continue;
    try {
      state[item.param] = entries;
    } catch (const py::error_already_set&) {
      // A Ctrl-C during the step surfaces in the tensor's hash, and must not cost the state.
      interruption = std::current_exception();
      state[item.param] = entries;
    }
  }
  if (interruption) std::rethrow_exception(interruption);
}

}  // namespace slimstep::bindings

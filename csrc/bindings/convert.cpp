#include "csrc/bindings/convert.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include "csrc/roles/roles.h"

namespace slimstep::bindings {
namespace {

/// What no option can be becomes its `repr`, which an error message can then show.
c10::IValue to_ivalue(py::handle value) {
  PyObject* object = value.ptr();
  if (value.is_none()) return {};
  if (PyBool_Check(object)) return object == Py_True;
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (PyLong_Check(object)) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return number;
  } else if (PyUnicode_Check(object)) {
    return value.cast<std::string>();
  } else if (THPVariable_Check(object)) {
    if (THPVariable_Unpack(object).numel() == 1) return to_ivalue(value.attr("item")());
  } else if (PySequence_Check(object) != 0) {
    std::vector<c10::IValue> items;
    for (const py::handle item : value) items.push_back(to_ivalue(item));
    return c10::ivalue::Tuple::create(std::move(items));
  } else if (py::hasattr(value, "item")) {
    const py::object item = value.attr("item")();
    if (!py::hasattr(item, "item")) return to_ivalue(item);
  }
  return py::repr(value).cast<std::string>();
}

/// An equal key that is never freed, since the interpreter may end first.
PyObject* pooled_key(PyObject* key) {
  static PyObject* const pool = PyDict_New();
  // A subclass, such as NumPy's, would reach other optimizers' checkpoints, and keep them from
  // loading.
  const auto plain = py::reinterpret_steal<py::object>(PyUnicode_FromObject(key));
  PyObject* kept = plain ? PyDict_SetDefault(pool, plain.ptr(), plain.ptr()) : nullptr;
  if (kept == nullptr) throw py::error_already_set();
  return kept;
}

std::string_view lasting_name(PyObject* key) {
  // The pool keeps its own keys alive, so their addresses name them.
  static ska::flat_hash_map<PyObject*, std::string_view> pooled;
  if (const auto found = pooled.find(key); found != pooled.end()) return found->second;
  PyObject* kept = pooled_key(key);
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(kept, &length);
  if (text == nullptr) throw py::error_already_set();
  return pooled[kept] = {text, static_cast<std::size_t>(length)};
}

std::int64_t to_count(py::handle value) {
  int overflow = 0;
  if (PyLong_CheckExact(value.ptr())) return PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  const c10::IValue number = to_ivalue(value);
  // torch's own optimizers keep `step` as a float.
  return number.isInt() || number.isDouble() ? number.toScalar().toLong() : detail::kAbsent;
}

}  // namespace

py::object to_python(const c10::IValue& value) {
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (!value.isTuple()) return py::none();
  const auto& items = value.toTupleRef().elements();
  return py::make_tuple(to_python(items[0]), to_python(items[1]));
}

std::unique_ptr<detail::Options> read_options(const py::dict& group,
                                              const detail::Options& defaults, bool is_strict) {
  std::unique_ptr<detail::Options> options = detail::copy_of(defaults);
  for (const detail::Option& option : detail::list_of(*options)) {
    PyObject* value = PyDict_GetItem(group.ptr(), key_for(option.name).ptr());
    try {
      if (value != nullptr) option.set(to_ivalue(value));
    } catch (const c10::Error&) {
      if (is_strict) throw;
    }
  }
  PyObject* role = PyDict_GetItem(group.ptr(), key_for("slimstep_role").ptr());
  if (role != nullptr) options->role = role_named(py::str(role));
  return options;
}

py::dict write_options(const detail::Options& options) {
  py::dict group;
  for (const detail::Option& option : detail::list_of(options))
    group[option.name] = to_python(option.get());
  return group;
}

std::optional<detail::Role> role_named(const std::string& name) {
  const auto* found = std::find(detail::kRoleNames.begin(), detail::kRoleNames.end(), name);
  if (found == detail::kRoleNames.end()) return std::nullopt;
  return static_cast<detail::Role>(found - detail::kRoleNames.begin());
}

void read_state(const py::dict& entries, detail::State& state) {
  for (const auto& [key, value] : entries) {
    if (!PyUnicode_Check(key.ptr())) continue;
    const std::string_view name = lasting_name(key.ptr());
    if (std::int64_t* common = state.common_number(name)) {
      *common = to_count(value);
    } else if (PyLong_CheckExact(value.ptr())) {
      if (const auto count = to_count(value); count != detail::kAbsent)
        state.numbers.emplace_back(name, count);
    } else if (THPVariable_Check(value.ptr())) {
      state.tensors.emplace_back(name, THPVariable_Unpack(value.ptr()));
    }
  }
}

py::handle key_for(std::string_view name) {
  static ska::flat_hash_map<std::string_view, PyObject*> keys;
  if (const auto found = keys.find(name); found != keys.end()) return found->second;
  const py::str text(name);
  PyObject* kept = pooled_key(text.ptr());
  return keys[lasting_name(kept)] = kept;
}

void write_state(const detail::State& state, const py::dict& entries) {
  state.for_each_number(
      [&](std::string_view name, std::int64_t value) { entries[key_for(name)] = value; });
  for (const auto& [name, tensor] : state.tensors) entries[key_for(name)] = tensor;
}

}  // namespace slimstep::bindings

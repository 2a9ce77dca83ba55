#include "csrc/bindings/convert.h"

#include <torch/csrc/autograd/python_variable.h>

#include "csrc/engine/options.h"

namespace slimstep::bindings {
namespace {

using detail::kNumberFields;
using detail::kTensorFields;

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

py::object to_python(const c10::IValue& value) {
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (!value.isTuple()) return py::none();
  const auto& items = value.toTupleRef().elements();
  return py::make_tuple(to_python(items[0]), to_python(items[1]));
}

/// The fields' names as Python strings. They are never freed, since the interpreter may end first.
template <const auto& kFields>
const auto& keys() {
  static const auto interned = [] {
    std::array<PyObject*, kFields.size()> names{};
    for (std::size_t i = 0; i < names.size(); ++i) {
      names[i] = PyUnicode_InternFromString(kFields[i].name);
    }
    return names;
  }();
  return interned;
}

std::int64_t to_count(py::handle value) {
  const c10::IValue number = to_ivalue(value);
  // torch's own optimizers keep `step` as a float.
  return number.isInt() || number.isDouble() ? number.toScalar().toLong() : detail::kAbsent;
}

}  // namespace

void read_settings(const py::dict& group, detail::Settings& settings) {
  for (const detail::Option* option : detail::options_of(settings.method)) {
    PyObject* value = PyDict_GetItemString(group.ptr(), option->name);
    if (value != nullptr) option->set(settings, to_ivalue(value));
  }
  PyObject* name = PyDict_GetItemString(group.ptr(), "name");
  if (name != nullptr) settings.group_name = py::str(name);
}

py::dict write_settings(const detail::Settings& settings) {
  py::dict group;
  for (const detail::Option* option : detail::options_of(settings.method)) {
    group[option->name] = to_python(option->get(settings));
  }
  return group;
}

detail::ParamState read_state(const py::dict& entries) {
  detail::ParamState state;
  for (std::size_t i = 0; i < kNumberFields.size(); ++i) {
    PyObject* value = PyDict_GetItem(entries.ptr(), keys<kNumberFields>()[i]);
    if (value != nullptr) state.*kNumberFields[i].member = to_count(value);
  }
  for (std::size_t i = 0; i < kTensorFields.size(); ++i) {
    PyObject* value = PyDict_GetItem(entries.ptr(), keys<kTensorFields>()[i]);
    if (value != nullptr && THPVariable_Check(value)) {
      state.*kTensorFields[i].member = THPVariable_Unpack(value);
    }
  }
  return state;
}

void write_state(const detail::ParamState& state, const detail::ParamState& before,
                 const py::dict& entries) {
  for (std::size_t i = 0; i < kNumberFields.size(); ++i) {
    const auto member = kNumberFields[i].member;
    if (state.*member != before.*member) {
      entries[py::handle(keys<kNumberFields>()[i])] = state.*member;
    }
  }
  for (std::size_t i = 0; i < kTensorFields.size(); ++i) {
    const auto member = kTensorFields[i].member;
    if ((state.*member).is_same(before.*member)) continue;
    const py::handle key(keys<kTensorFields>()[i]);
    if ((state.*member).defined()) {
      entries[key] = state.*member;
    } else {
      entries.attr("pop")(key, py::none());
    }
  }
}

}  // namespace slimstep::bindings

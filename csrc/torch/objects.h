// Reads Python's dicts, lists and tensors at the least cost for each.
#pragma once

#include <ATen/ScalarOps.h>
#include <torch/csrc/autograd/python_variable.h>

namespace fused_optim {

// Python's interned strings are compared by address.
inline py::object interned(const std::string &text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text.c_str()));
}

inline py::handle lookup(py::handle dict, py::handle key) {
    PyObject *value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
    if (!value && PyErr_Occurred()) throw py::error_already_set();
    return value;
}

// Tensor.__hash__ is Python code that returns id(self), and calling it would double the walk.
inline py::handle state_of(py::handle state, py::handle param) {
    PyObject *found = _PyDict_GetItem_KnownHash(state.ptr(), param.ptr(),
                                                reinterpret_cast<Py_hash_t>(param.ptr()));
    if (!found && PyErr_Occurred()) throw py::error_already_set();
    return found || THPVariable_CheckExact(param.ptr()) ? found : lookup(state, param);
}

inline py::object as_list(py::handle sequence) {
    auto list = py::reinterpret_steal<py::object>(
        PySequence_Fast(sequence.ptr(), "param_groups and each group's 'params' must be lists"));
    if (!list) throw py::error_already_set();
    return list;
}

inline c10::ArrayRef<PyObject *> items(py::handle list) {
    return {PySequence_Fast_ITEMS(list.ptr()),
            static_cast<size_t>(PySequence_Fast_GET_SIZE(list.ptr()))};
}

// Null if it is absent or None.
inline py::object optional_attribute(py::handle object, py::handle name) {
    PyObject *found = nullptr;
    if (PyObject_GetOptionalAttr(object.ptr(), name.ptr(), &found) < 0)
        throw py::error_already_set();
    const auto value = py::reinterpret_steal<py::object>(found);
    return value && !value.is_none() ? value : py::object();
}

inline std::optional<at::Tensor> tensor_attribute(py::handle object, py::handle name) {
    const py::object value = optional_attribute(object, name);
    if (!value) return {};
    if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
    return at::scalar_to_tensor(value.cast<double>()); // GradScaler's found_inf can be the int 0
}

} // namespace fused_optim

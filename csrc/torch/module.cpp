// The Python module fused_optim._C.
#include <dlfcn.h>

#include "torch/binding.h"
#include "torch/devices.h"

namespace fused_optim {

Source::Source(py::handle description) {
    std::tie(key, item, fallback) =
        description.cast<std::tuple<py::object, Py_ssize_t, std::optional<double>>>();
    is_function = PyCallable_Check(key.ptr());
    if (py::isinstance<py::str>(key)) key = interned(key.cast<std::string>());
}

py::object Source::read(py::handle group, double &value) const {
    py::object found;
    if (is_function) found = key(group);
    else if (!key.is_none())
        found = py::reinterpret_borrow<py::object>(PyDict_GetItem(group.ptr(), key.ptr()));
    if (found && item >= 0 && !found.is_none())
        found = py::reinterpret_borrow<py::sequence>(found)[item];
    if (!found || found.is_none()) {
        TORCH_CHECK_VALUE(fallback, "fused_optim: a parameter group has no value for '",
                          py::str(key).cast<std::string>(), "'");
        value = *fallback;
        return {};
    }
    if (!PyFloat_Check(found.ptr()) && !PyLong_Check(found.ptr()) &&
        THPVariable_Check(found.ptr())) {
        const at::Tensor &tensor = THPVariable_Unpack(found.ptr());
        if (!tensor.is_cpu() || tensor.numel() != 1 || tensor.is_complex() ||
            tensor.key_set().has(c10::DispatchKey::Python))
            return found;
        value = tensor.item<double>();
        return {};
    }
    value = PyFloat_AsDouble(found.ptr());
    if (value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        TORCH_CHECK_TYPE(false, "fused_optim: '", py::str(key).cast<std::string>(),
                         "' must be a number, but is ", py::repr(found).cast<std::string>());
    }
    return {};
}

Binding::Binding(std::string_view rule_name, const py::dict &option_sources,
                 const py::dict &stage_sources)
    : rule(Rule::named(rule_name)) {
    for (const std::string &name : rule.options) options.emplace_back(option_sources[name.c_str()]);
    for (const char *name : stage_names) stages.emplace_back(stage_sources[name]);
    for (int operand = 0; operand < FO_OPERANDS; operand++)
        keys[operand] = interned(rule.keys[operand]);
}

namespace {

py::dict describe_rule(std::string_view name) {
    const Rule &rule = Rule::named(name);
    const auto keys = [&](unsigned operands) {
        std::vector<std::string> found;
        for (int operand = FO_STATE; operand < FO_COUNTERS_END; operand++)
            if ((operands & bit(operand)) && !rule.keys[operand].empty())
                found.push_back(rule.keys[operand]);
        return found;
    };
    const unsigned arrays = bit(FO_ARRAYS) - 1;
    return py::dict(py::arg("options") = rule.options, py::arg("arrays") = keys(arrays),
                    py::arg("counters") = keys(~arrays),
                    py::arg("required") = keys(rule.operands(fo_group{})));
}

std::vector<std::string> supported_isas() {
    std::vector<std::string> isas;
    for (const char *const *isa = fo_cpu_isas; *isa; isa++)
        if (fo_cpu_backend(*isa)) isas.emplace_back(*isa);
    return isas;
}

void select_isa(const std::string &isa) {
    const fo_backend *backend = fo_cpu_backend(isa.c_str());
    TORCH_CHECK_VALUE(backend, "fused_optim: the instruction set '", isa,
                      "' is not available on this CPU. FUSED_OPTIM_ISA may be one of: ",
                      c10::Join(", ", supported_isas()));
    set_cpu_backend(backend);
}

// For tests: sends CPU tensors to a build of the CUDA back end that runs on the host.
void load_cuda_on_host(const std::string &path) {
    void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    const void *backend = library ? dlsym(library, "fo_cuda_backend") : nullptr;
    TORCH_CHECK(backend, "cannot load a back end from ", path, ": ", dlerror());
    set_cpu_backend(static_cast<const fo_backend *>(backend));
}

} // namespace

PYBIND11_MODULE(_C, module) {
    py::register_local_exception_translator(
        // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
        [](std::exception_ptr error) { torch::translate_exception_to_python(error); });
    py::class_<Binding>(module, "Binding")
        .def(py::init<std::string_view, const py::dict &, const py::dict &>())
        .def("step", &Binding::step);
    module.def("describe_rule", describe_rule);
    module.def("supported_isas", supported_isas);
    module.def("select_isa", select_isa);
    module.def("load_cuda_on_host", load_cuda_on_host);
    module.attr("stage_names") = std::vector<std::string>(stage_names.begin(), stage_names.end());
    module.attr("torch_version") = FO_TORCH_VERSION;
    module.attr("cuda_architectures") = FO_CUDA_ARCHITECTURES;
}

} // namespace fused_optim

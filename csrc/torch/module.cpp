// The Python module fused_optim._C.
#include <dlfcn.h>

#include "torch/binding.h"
#include "torch/services.h"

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
    else if (!key.is_none()) found = py::reinterpret_borrow<py::object>(lookup(group, key));
    if (found && item >= 0 && !found.is_none())
        found = py::reinterpret_borrow<py::sequence>(found)[item];
    if (!found || found.is_none()) {
        TORCH_CHECK_VALUE(fallback, "fused_optim: a parameter group has no value for '",
                          py::str(key).cast<std::string>(), "'");
        value = *fallback;
        return {};
    }
    if (!PyFloat_Check(found.ptr()) && !PyLong_Check(found.ptr()) && THPVariable_Check(found.ptr()))
        return found;
    // PyFloat_AsDouble would make a float object of an int or a bool.
    value =
        PyLong_Check(found.ptr()) ? PyLong_AsDouble(found.ptr()) : PyFloat_AsDouble(found.ptr());
    if (value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        TORCH_CHECK_TYPE(false, "fused_optim: '", py::str(key).cast<std::string>(),
                         "' must be a number, but is ", py::repr(found).cast<std::string>());
    }
    return {};
}

Binding::Binding(const std::string &name, const py::dict &sources, py::object lists)
    : rule(rule_named(name)), lists(std::move(lists)) {
    for (int i = 0; const char *option = fo_option_name(fo_rules[rule], i); i++)
        options.emplace_back(sources[option]);
    for (const fo_setting &setting : fo_settings) settings.emplace_back(sources[setting.name]);
    for (int operand = 0; operand < FO_VIEWS; operand++)
        if (const char *key = fo_operand_key(fo_rules[rule], operand))
            keys[operand] = interned(key);
}

namespace {

// The fields of fused_optim._rule.Descriptor.
py::tuple describe_rule(const std::string &name) {
    const fo_rule *rule = fo_rules[rule_named(name)];
    const auto option = [&](int number) { return number ? fo_option_name(rule, number) : nullptr; };
    py::list options, states;
    for (int i = 0; const char *each = fo_option_name(rule, i); i++) options.append(each);
    for (int operand = 0; operand < FO_OPERANDS; operand++) {
        const char *key = fo_operand_key(rule, operand);
        const fo_state_traits traits = fo_operand_traits(rule, operand);
        const bool of_stage = operand >= (operand < FO_ARRAYS ? FO_ACCUMULATOR : FO_WINDOW_CALLS);
        const int mean_over =
            traits.per_row || (operand == FO_STATE && (rule->traits & FO_ROW_STATE)) ? -1
            : operand == FO_STATE + 1 && (rule->traits & FO_COLUMN_STATE)            ? -2
                                                                                     : 0;
        if (key)
            states.append(py::make_tuple(key, operand < FO_ARRAYS, of_stage, mean_over,
                                         option(traits.only_with), int{traits.only_for},
                                         int{traits.least_precision}, option(traits.wide_with),
                                         traits.start, traits.start_key, traits.starts_as_param,
                                         (rule->traits >> FO_DIVISORS_SHIFT & bit(operand)) != 0));
    }
    const bool over_all = rule->traits & FO_SUMS_OVER_ALL;
    return py::make_tuple(
        options, states,
        (rule->kind != FO_ELEMENTWISE && !over_all) || (rule->traits & FO_ROW_STATE),
        rule->kind == FO_EXTERNAL_DIRECTION, over_all, fo_first_carried(rule->traits));
}

// A copy of a saved state that has `form`, or else None. fused_optim._checkpoint describes a form.
// Counters beside a CPU parameter are copied too, and others are left to the caller.
py::object with_form(py::handle object, const py::dict &saved, const py::list &form) {
    const at::Tensor &param = THPVariable_Unpack(object.ptr());
    auto state = py::reinterpret_steal<py::dict>(PyDict_Copy(saved.ptr()));
    for (const py::handle entry : form) {
        const py::handle key = items(entry)[0];
        const auto dtype = py::handle(items(entry)[1]).cast<at::ScalarType>();
        const bool is_counter = items(entry)[2] == Py_True;
        const py::handle value = lookup(saved, key);
        if (!value || !THPVariable_CheckExact(value.ptr())) return py::none();
        const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
        if (tensor.scalar_type() != dtype || tensor.layout() != at::kStrided ||
            (is_counter ? tensor.dim() || tensor.requires_grad() || tensor.is_meta() ||
                              (param.is_cpu() && !tensor.is_cpu())
                        : tensor.sizes() != param.sizes() || tensor.strides() != param.strides() ||
                              tensor.device() != param.device() || tensor.is_inference()))
            return py::none();
        if (is_counter && param.is_cpu()) state[key] = tensor.clone();
    }
    return state;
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
    py::register_exception<OverlapError>(module, "OverlapError", PyExc_RuntimeError);
    py::class_<Binding>(module, "Binding")
        .def(py::init<const std::string &, const py::dict &, py::object>())
        .def("_set_variant", [](Binding &binding, const std::string &key, const Binding &variant) {
            binding.variant_key = interned(key);
            binding.variant = py::cast(&variant);
        });
    module.def("step_groups", step_groups);
    module.def("describe_rule", describe_rule);
    module.def("with_form", with_form);
    module.def("supported_isas", supported_isas);
    module.def("why_no_kernels", why_no_kernels);
    module.def("select_isa", select_isa);
    module.def("load_cuda_on_host", load_cuda_on_host);
    py::dict settings;
    for (const fo_setting &setting : fo_settings) settings[setting.name] = setting.off;
    module.attr("settings") = settings;
    module.attr("cuda_toolkit") = fo_cuda.toolkit;
    module.attr("cuda_architectures") = fo_cuda.architectures;
}

} // namespace fused_optim

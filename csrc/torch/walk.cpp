// The steady-state step: from an optimizer's Python dicts to one call of the op, caching nothing.
#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/dtensor.h"

namespace fused_optim {
namespace {

// With fewer elements a step is over before another Python thread could use the interpreter.
constexpr int64_t LONG_WORK = 1 << 19;

struct Names {
    py::object param_groups = interned("param_groups"), params = interned("params"),
               differentiable = interned("differentiable"), grad_scale = interned("grad_scale"),
               found_inf = interned("found_inf"), grad_norm = interned("_grad_norm");
};

const Names &names() {
    static const Names *const all = new Names; // outlives the interpreter
    return *all;
}

bool has_kernels(const at::Tensor &param) {
    return (param.is_cpu() || param.is_cuda()) && !param.key_set().has(c10::DispatchKey::Python);
}

// Counters may arrive as numbers, or on another device. Python mends those.
bool is_usable(py::handle value, int operand, const at::Tensor &param) {
    if (!value || !THPVariable_Check(value.ptr())) return false;
    const at::Tensor &tensor = THPVariable_Unpack(value.ptr());
    return operand < FO_ARRAYS || (tensor.device() == param.device() &&
                                   (tensor.dtype() == at::kFloat || tensor.dtype() == at::kDouble));
}

class Walk {
  public:
    Walk(const Binding &binding, py::handle optimizer, py::handle state)
        : binding_(binding), state_(state),
          grad_scale_(tensor_attribute(optimizer, names().grad_scale)),
          found_inf_(tensor_attribute(optimizer, names().found_inf)) {
        TORCH_CHECK_TYPE(PyDict_Check(state.ptr()), "fused_optim: optimizer.state must be a dict");
        // Reading options can run Python code, so all of it comes before anything is borrowed.
        const py::object groups = as_list(optimizer.attr(names().param_groups));
        size_t count = 0;
        for (size_t i = 0; i < items(groups).size(); i++)
            count += items(read_group(items(groups)[i]).params).size();
        if (needs_norm(stages_)) grad_norm_ = tensor_attribute(optimizer, names().grad_norm);
        params_.list.reserve(count);
        grads_.list.reserve(count);
        states_.list.reserve(4 * count);
        objects_.reserve(count);
        owners_.reserve(4 * count);
        for (const Group &group : groups_) {
            const size_t before = params_.list.size();
            for (PyObject *param : items(group.params)) visit(group, param);
            group_sizes_[group.slot] += static_cast<int64_t>(params_.list.size() - before);
        }
    }

    // Whether opt.grad_norm has a place on some parameter's device.
    bool can_report_norm() const {
        const auto beside = [&](const at::Tensor &param) {
            return param.device() == grad_norm_->device();
        };
        return !needs_norm(stages_) || params_.list.empty() ||
               (grad_norm_ && std::ranges::any_of(params_.list, beside));
    }

    py::object needs(bool ready) const {
        if (missing_.empty() && (ready || foreign_.empty()) && can_report_norm()) return py::none();
        return py::make_tuple(missing_, foreign_,
                              can_report_norm() ? py::none() : py::cast(params_.list[0].device()));
    }

    void call() const {
        static const auto op = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow("fused_optim::step", "")
                                   .typed<decltype(fused_optim::step)>();
        if (params_.list.empty()) return;
        std::optional<DTensorShards> shards;
        if (!wrappers_.empty() &&
            (needs_norm(stages_) || fo_rules[binding_.rule.index]->kind != FO_ELEMENTWISE))
            shards.emplace(py::list(py::cast(objects_)));
        try {
            // Another thread may drop a gradient once the interpreter is free.
            const std::vector<at::Tensor> kept =
                elements_ >= LONG_WORK ? grads_.list : std::vector<at::Tensor>();
            std::optional<py::gil_scoped_release> released;
            if (elements_ >= LONG_WORK) released.emplace();
            op.call(binding_.rule.name, params_.list, grads_.list, states_.list, options_,
                    option_tensors_, option_positions_, group_sizes_, roles_, stages_, grad_scale_,
                    found_inf_, grad_norm_);
        } catch (const ParameterError &error) {
            TORCH_CHECK(false, ParameterError::describe(name_of(error.index), error.problem,
                                                        error.other ? name_of(*error.other) : ""));
        }
        for (const py::object &wrapper : wrappers_)
            THPVariable_Unpack(wrapper.ptr()).unsafeGetTensorImpl()->bump_version();
    }

  private:
    struct Group {
        py::object dict, params;
        unsigned operands; // of the rule, under this group's options
        size_t slot;       // among the op's groups
        bool differentiable;
    };

    void read_stages(py::handle dict) {
        for (size_t i = 0; i < STAGE_COUNT; i++) {
            double value = 0;
            TORCH_CHECK_TYPE(!binding_.stages[i].read(dict, value), "fused_optim: ", stage_names[i],
                             " must be a number, not a tensor");
            TORCH_CHECK_VALUE(
                groups_.empty() || value == stages_[i], "fused_optim: ", stage_names[i],
                " applies to the whole optimizer, but differs between parameter groups");
            stages_[i] = value;
        }
    }

    const Group &read_group(py::handle borrowed) {
        const auto dict = py::reinterpret_borrow<py::object>(borrowed);
        TORCH_CHECK_TYPE(PyDict_Check(dict.ptr()),
                         "fused_optim: each parameter group must be a dict");
        read_stages(dict);
        fo_group values{};
        const size_t count = binding_.options.size(), tensors_before = option_tensors_.size();
        for (size_t i = 0; i < count; i++) {
            const py::object holder = binding_.options[i].read(dict, values.value[i]);
            if (!holder) continue;
            values.source[i] = holder.ptr();
            option_tensors_.push_back(THPVariable_Unpack(holder.ptr()));
            option_positions_.push_back(static_cast<int64_t>(options_.size() + i));
        }
        // Neighbours with equal options are one group to the op.
        const bool plain = option_tensors_.size() == tensors_before;
        if (!plain || !last_was_plain_ ||
            !std::equal(values.value, values.value + count,
                        options_.end() - static_cast<ptrdiff_t>(count))) {
            options_.insert(options_.end(), values.value, values.value + count);
            group_sizes_.push_back(0);
        }
        last_was_plain_ = plain;
        const py::handle differentiable = lookup(dict, names().differentiable);
        return groups_.emplace_back(Group{
            dict, as_list(dict[names().params]), binding_.rule.operands(values),
            group_sizes_.size() - 1, differentiable && PyObject_IsTrue(differentiable.ptr()) == 1});
    }

    std::optional<Role> role_without_grad(const at::Tensor &param, py::handle object) const {
        if (stages_[ACCUMULATION_STEPS] > 1) {
            const py::handle state = state_of(state_, object);
            if (param.requires_grad() || (state && PyDict_Check(state.ptr()) &&
                                          lookup(state, binding_.keys[FO_ACCUMULATOR])))
                return ACCUMULATING;
        }
        if (stages_[EMA_DECAY] >= 0 && (param.is_floating_point() || param.is_complex()))
            return AVERAGED;
        return {};
    }

    void visit(const Group &group, py::handle object) {
        TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "fused_optim: a parameter group holds a ",
                         Py_TYPE(object.ptr())->tp_name, ", not a tensor");
        const at::Tensor &param = THPVariable_Unpack(object.ptr());
        const c10::AutogradMetaInterface *autograd = param.unsafeGetTensorImpl()->autograd_meta();
        const at::Tensor *grad =
            autograd ? &static_cast<const torch::autograd::AutogradMeta *>(autograd)->grad_
                     : nullptr;
        const std::optional<Role> role =
            grad && grad->defined() ? HAS_GRAD : role_without_grad(param, object);
        if (!role) return;
        const bool distributed = !has_kernels(param) && !group.differentiable && is_dtensor(object);
        const py::object local = distributed ? local_tensor(object, object, false) : py::object();
        const at::Tensor &plain = distributed ? THPVariable_Unpack(local.ptr()) : param;
        if (group.differentiable || !has_kernels(plain)) {
            foreign_.emplace_back(group.dict, py::reinterpret_borrow<py::object>(object));
            return;
        }
        if (*role != HAS_GRAD || !roles_.empty()) {
            roles_.resize(params_.list.size(), HAS_GRAD);
            roles_.push_back(*role);
        }
        objects_.push_back(py::reinterpret_borrow<py::object>(object));
        if (distributed) {
            add_local(params_, object, object, false);
            if (*role == HAS_GRAD) add_local(grads_, py::cast(*grad), object, true);
        } else {
            params_.add(param);
            if (*role == HAS_GRAD) grads_.add(*grad);
        }
        elements_ += plain.numel();
        if (const unsigned operands =
                state_operands(binding_.rule, group.operands, stages_, *role, param))
            add_state(group, object, operands, distributed);
    }

    void add_local(BorrowedTensors &list, py::handle tensor, py::handle param, bool is_gradient) {
        // This may run Python code, during which another thread could drop a gradient.
        kept_grads_.insert(kept_grads_.end(),
                           grads_.list.begin() + static_cast<ptrdiff_t>(kept_grads_.size()),
                           grads_.list.end());
        list.add(THPVariable_Unpack(
            owners_.emplace_back(local_tensor(tensor, param, is_gradient)).ptr()));
        if (!is_gradient) wrappers_.push_back(py::reinterpret_borrow<py::object>(tensor));
    }

    void add_state(const Group &group, py::handle object, unsigned operands, bool distributed) {
        const py::handle state = state_of(state_, object);
        TORCH_CHECK_TYPE(!state || PyDict_Check(state.ptr()),
                         "fused_optim: ", name_of(params_.list.size() - 1),
                         ": its state must be a dict");
        std::vector<py::object> lacking;
        for (; operands; operands &= operands - 1) {
            const int operand = __builtin_ctz(operands);
            const py::handle value = state ? lookup(state, binding_.keys[operand]) : py::handle();
            if (!is_usable(value, operand, params_.list.back())) {
                lacking.push_back(binding_.keys[operand]);
            } else if (distributed && is_dtensor(value)) {
                add_local(states_, value, object, false);
            } else {
                states_.add(THPVariable_Unpack(value.ptr()));
                owners_.push_back(py::reinterpret_borrow<py::object>(value));
            }
        }
        if (!lacking.empty())
            missing_.emplace_back(group.dict, py::reinterpret_borrow<py::object>(object),
                                  std::move(lacking));
    }

    // As the user would find it. A parameter that is listed twice is told apart by its turn.
    std::string name_of(size_t index) const {
        const py::handle wanted = objects_[index];
        auto earlier =
            std::count_if(objects_.begin(), objects_.begin() + static_cast<ptrdiff_t>(index),
                          [&](py::handle param) { return param.is(wanted); });
        for (size_t g = 0; g < groups_.size(); g++) {
            for (size_t i = 0; i < items(groups_[g].params).size(); i++) {
                if (!wanted.is(py::handle(items(groups_[g].params)[i])) || earlier-- > 0) continue;
                return py::module_::import("fused_optim._state")
                    .attr("parameter_name")(groups_[g].dict, g, i)
                    .cast<std::string>();
            }
        }
        return "a parameter";
    }

    const Binding &binding_;
    py::handle state_;
    std::optional<at::Tensor> grad_scale_, found_inf_, grad_norm_;
    c10::SmallVector<Group, 2> groups_;
    Stages stages_{};
    c10::SmallVector<double, 2 * size_t{FO_MAX_OPTIONS}> options_;
    c10::SmallVector<int64_t, 2> group_sizes_;
    std::vector<at::Tensor> option_tensors_;
    std::vector<int64_t> option_positions_, roles_;
    bool last_was_plain_ = false;
    std::vector<py::object> objects_, owners_, wrappers_; // parameters; state; DTensors written
    std::vector<at::Tensor> kept_grads_;
    BorrowedTensors params_, grads_, states_;
    int64_t elements_ = 0;
    std::vector<std::tuple<py::object, py::object, std::vector<py::object>>> missing_;
    std::vector<std::pair<py::object, py::object>> foreign_;
};

} // namespace

py::object Binding::step(py::handle optimizer, py::handle state, bool ready) const {
    const Walk walk(*this, optimizer, state);
    py::object needs = walk.needs(ready);
    if (needs.is_none()) walk.call();
    return needs;
}

} // namespace fused_optim

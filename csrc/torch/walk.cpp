// The steady-state step: from an optimizer's Python dicts to one Call, caching nothing.
#include <bit>

#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "torch/carried.h"
#include "torch/services.h"

namespace fused_optim {
namespace {

// With fewer elements a step is over before another Python thread could use the interpreter.
constexpr int64_t LONG_WORK = 1 << 19;

struct Names {
    py::object param_groups = interned("param_groups"), params = interned("params"),
               differentiable = interned("differentiable"), offload = interned("offload"),
               grad_scale = interned("grad_scale"), found_inf = interned("found_inf"),
               grad_norm = interned("_grad_norm"), norm_group = interned("_norm_group"),
               only_accumulates = interned("_only_accumulates"), local = interned("_local_tensor"),
               spec = interned("_spec"), placements = interned("placements");
};

const Names &names() {
    static const Names *const all = new Names; // outlives the interpreter
    return *all;
}

const at::Tensor &unpack(py::handle tensor) { return THPVariable_Unpack(tensor.ptr()); }
py::object own(py::handle object) { return py::reinterpret_borrow<py::object>(object); }
bool dispatches_itself(const at::Tensor &tensor) {
    return tensor.key_set().has(c10::DispatchKey::Python);
}
bool has_kernels(const at::Tensor &param) {
    return !dispatches_itself(param) && (param.is_cpu() || !why_no_kernels(param.device()));
}

const at::Tensor *gradient_of(const at::Tensor &param) {
    const c10::AutogradMetaInterface *autograd = param.unsafeGetTensorImpl()->autograd_meta();
    return autograd ? &static_cast<const torch::autograd::AutogradMeta *>(autograd)->grad_
                    : nullptr;
}

// A walk over thousands of tensors mostly waits for their scattered objects. Each of these leads to
// the next, so each is fetched a few parameters before that is.
void fetch_ahead(c10::ArrayRef<PyObject *> params, size_t index) {
    constexpr size_t GAP = 3;
    if (index + 3 * GAP >= params.size()) return;
    __builtin_prefetch(params[index + 3 * GAP]);
    PyObject *far = params[index + 2 * GAP], *near = params[index + GAP];
    if (THPVariable_CheckExact(far)) prefetch(unpack(far));
    if (THPVariable_CheckExact(near)) __builtin_prefetch(gradient_of(unpack(near)));
}

// Counters may arrive as numbers, or on another device. Python mends those.
bool is_usable(py::handle value, int operand, const at::Tensor &param) {
    if (!value || !THPVariable_Check(value.ptr())) return false;
    const at::Tensor &tensor = unpack(value);
    return !is_counter(operand) ||
           (tensor.device() == param.device() &&
            (tensor.dtype() == at::kFloat || tensor.dtype() == at::kDouble));
}

// Made and destroyed with the interpreter held.
class PythonRanks final : public Ranks {
  public:
    explicit PythonRanks(py::object shards) : shards_(std::move(shards)) {
        splits = shards_.attr("splits").cast<decltype(splits)>();
        cuts = shards_.attr("cuts").cast<decltype(cuts)>();
        counted = shards_.attr("counted").cast<decltype(counted)>();
    }
    void share_sums(int split, const at::Tensor &sums) const override {
        const py::gil_scoped_acquire held;
        if (split == FO_ALL_RANKS) shards_.attr("share_total")(sums);
        else shards_.attr("share_sums")(split, sums);
    }
    at::Tensor gather(const fo_shards &how, const at::Tensor &shards) const override {
        const py::gil_scoped_acquire held;
        return exchange(how).attr("gather")(shards).cast<at::Tensor>();
    }
    void scatter(const fo_shards &how, const at::Tensor &shards,
                 const at::Tensor &whole) const override {
        const py::gil_scoped_acquire held;
        exchange(how).attr("scatter")(whole, shards);
    }

  private:
    py::object exchange(const fo_shards &how) const {
        return shards_.attr("exchange")(how.param, how.first_dim, how.one_per_row, how.count,
                                        how.turn);
    }

    py::object shards_;
};

class Walk {
  public:
    Walk(py::handle helpers, py::handle bindings, py::handle holder, py::handle state)
        : helpers_(helpers), holder_(holder), state_(state) {
        TORCH_CHECK_TYPE(PyDict_Check(state.ptr()), "fused_optim: optimizer.state must be a dict");
        call_.grad_scale = tensor_attribute(holder, names().grad_scale);
        call_.found_inf = tensor_attribute(holder, names().found_inf);
        call_.name_of = [this](size_t position) { return name_of(position); };
        // Reading options can run Python code, so all of it comes before anything is borrowed.
        const py::object groups = as_list(holder.attr(names().param_groups));
        size_t count = 0;
        for (size_t i = 0; i < items(groups).size(); i++) {
            const py::object binding =
                PyList_Check(bindings.ptr()) ? py::object(bindings[py::int_(i)]) : own(bindings);
            const Group &group = read_group(own(items(groups)[i]), binding);
            count += items(group.params).size();
            if (!fo_first_carried(fo_rules[group.binding->rule]->traits)) continue;
            if (!call_.home) call_.home = first_device(groups);
            carried_.read(call_, helpers_, *group.binding, group.dict);
        }
        if (fo_takes_norm(call_.stages.data()))
            call_.grad_norm = tensor_attribute(holder, names().grad_norm);
        if (call_.stages[FO_STAGE_accumulation_steps] > 1)
            call_.only_accumulates =
                optional_attribute(holder, names().only_accumulates).ptr() == Py_True;
        call_.params.reserve(count);
        call_.tensors.reserve(5 * count);
        objects_.reserve(count);
        owners_.reserve(3 * count);
        loose_grads_.reserve(count);
        for (size_t g = 0; g < groups_.size(); g++) {
            const fo_operand_sets sets = fo_group_operands(call_.stages.data(), &call_.groups[g]);
            for (size_t i = 0; i < items(groups_[g].params).size(); i++) {
                fetch_ahead(items(groups_[g].params), i);
                visit(g, sets, items(groups_[g].params)[i]);
            }
        }
    }

    py::object step(bool ready) {
        const bool takes_norm = fo_takes_norm(call_.stages.data());
        const bool takes_sums =
            takes_norm || std::ranges::any_of(call_.groups, [](const fo_step_group &group) {
                return fo_rules[group.rule]->kind != FO_ELEMENTWISE;
            });
        const py::object norm_group =
            takes_sums ? optional_attribute(holder_, names().norm_group) : py::object();
        // opt.grad_norm needs a place beside some parameter.
        const auto beside = [&](const at::Tensor &tensor) {
            return tensor.device() == call_.grad_norm->device();
        };
        const bool lacks_norm =
            takes_norm &&
            (objects_.empty() ? norm_group && !call_.grad_norm
                              : !call_.grad_norm || !std::ranges::any_of(call_.tensors, beside));
        if (!missing_.empty() || (!ready && !foreign_.empty()) || lacks_norm)
            return py::make_tuple(
                missing_, foreign_,
                lacks_norm ? py::cast(objects_.empty() ? c10::kCPU : call_.tensors[0].device())
                           : py::none());

        std::optional<PythonRanks> ranks;
        if (elements_ >= LONG_WORK || c10::impl::TorchDispatchModeTLS::any_modes_set())
            keep_gradients();
        TORCH_CHECK(
            !c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY),
            "fused_optim: make_fx cannot see into step(). Trace fused_optim.functional instead.");
        if (takes_sums && (norm_group || !wrappers_.empty())) {
            keep_gradients();
            call_.ranks = &ranks.emplace(
                helpers_.attr("shards")(objects_, norm_group ? norm_group : py::none()));
            ranks->shares_totals = bool(norm_group);
        }
        {
            RECORD_FUNCTION("fused_optim::step", c10::ArrayRef<const c10::IValue>());
            std::optional<py::gil_scoped_release> released;
            if (elements_ >= LONG_WORK) released.emplace();
            call_.run();
        }
        carried_.write_back(call_);
        for (const py::object &wrapper : wrappers_)
            unpack(wrapper).unsafeGetTensorImpl()->bump_version();
        return py::none();
    }

  private:
    struct Group {
        py::object dict, params, owner;
        const Binding *binding;
        bool differentiable, offload;
    };

    static c10::Device first_device(py::handle groups) {
        for (const py::handle group : groups) {
            if (!PyDict_Check(group.ptr())) continue;
            const py::object params = as_list(Carried::holder_of(group)[names().params]);
            if (items(params).empty() || !THPVariable_Check(items(params)[0])) continue;
            const at::Tensor &first = unpack(items(params)[0]);
            return first.is_cuda() ? first.device() : c10::kCPU;
        }
        return c10::kCPU;
    }

    const Group &read_group(const py::object &dict, py::object owner) {
        TORCH_CHECK_TYPE(PyDict_Check(dict.ptr()),
                         "fused_optim: each parameter group must be a dict");
        const bool as_before = !groups_.empty() && groups_.back().owner.is(owner);
        const Binding *binding = as_before ? groups_.back().binding : owner.cast<const Binding *>();
        if (const py::handle flag =
                binding->variant ? lookup(dict, binding->variant_key) : py::handle();
            flag && PyObject_IsTrue(flag.ptr()) == 1)
            binding = (owner = binding->variant).cast<const Binding *>();
        fo_step_group &group = call_.groups.emplace_back(fo_step_group{.rule = binding->rule});
        for (size_t i = 0; i < binding->settings.size(); i++) {
            double value = 0;
            TORCH_CHECK_TYPE(!binding->settings[i].read(dict, value),
                             "fused_optim: ", fo_settings[i].name,
                             " must be a number, not a tensor");
            if (i >= FO_STAGE_COUNT) group.storage[i - FO_STAGE_COUNT] = value;
            else if (groups_.empty()) call_.stages[i] = value;
            // Classes may differ in a constant, such as norm_eps.
            else if (binding->settings[i].key.is_none())
                call_.stages[i] = std::max(call_.stages[i], value);
            else
                TORCH_CHECK_VALUE(
                    value == call_.stages[i], "fused_optim: ", fo_settings[i].name,
                    " applies to the whole optimizer, but differs between parameter groups");
        }
        const size_t carried = fo_first_carried(fo_rules[binding->rule]->traits);
        for (size_t i = 0; i < (carried ? carried : binding->options.size()); i++)
            if (const py::object tensor = binding->options[i].read(dict, group.options.value[i]))
                call_.set_option(group, static_cast<int>(i), unpack(tensor));
        if (!binding->lists.is_none()) {
            auto lists = binding->lists(dict).cast<std::array<std::vector<double>, FO_MAX_LISTS>>();
            for (size_t i = 0; i < lists.size(); i++) {
                const std::vector<double> &kept = call_.lists.emplace_back(std::move(lists[i]));
                group.lists[i] = {kept.data(), static_cast<int32_t>(kept.size())};
            }
        }
        const auto has = [&](py::handle key) {
            const py::handle value = lookup(dict, key);
            return value && PyObject_IsTrue(value.ptr()) == 1;
        };
        return groups_.emplace_back(Group{dict, as_list(dict[names().params]), owner, binding,
                                          has(names().differentiable), has(names().offload)});
    }

    // -1 if it takes no part in the step.
    int role_without_grad(const Group &group, const at::Tensor &param, py::handle object) const {
        if (call_.stages[FO_STAGE_accumulation_steps] > 1) {
            const py::handle state = state_of(state_, object);
            if (param.requires_grad() || (state && PyDict_Check(state.ptr()) &&
                                          lookup(state, group.binding->keys[FO_ACCUMULATOR])))
                return FO_ACCUMULATING;
        }
        return call_.stages[FO_STAGE_ema_decay] >= 0 &&
                       (param.is_floating_point() || param.is_complex())
                   ? FO_AVERAGED
                   : -1;
    }

    void visit(size_t index, const fo_operand_sets &sets, py::handle borrowed) {
        const Group &group = groups_[index];
        py::object object = own(borrowed);
        TORCH_CHECK_TYPE(THPVariable_Check(object.ptr()), "fused_optim: a parameter group holds a ",
                         Py_TYPE(object.ptr())->tp_name, ", not a tensor");
        const at::Tensor &param = unpack(object);
        const bool distributed = !group.differentiable && is_dtensor(object);
        const py::object local = distributed ? object.attr(names().local) : object;
        const at::Tensor *grad = gradient_of(param);
        const int role =
            grad && grad->defined() ? FO_HAS_GRAD : role_without_grad(group, param, object);
        if (role < 0) return;
        if (group.differentiable || !has_kernels(unpack(local))) {
            foreign_.emplace_back(group.dict, object);
            return;
        }
        const unsigned operands = Call::operands_of(sets, role, param);
        call_.params.push_back(
            {static_cast<int32_t>(index), operands, distributed ? param.sizes().data() : nullptr});
        call_.borrow(unpack(local));
        elements_ += unpack(local).numel();
        if (distributed) {
            owners_.push_back(local);
            wrappers_.push_back(object);
        }
        if (role == FO_HAS_GRAD && distributed) {
            add_local(py::cast(*grad), object, true);
        } else if (role == FO_HAS_GRAD) {
            call_.borrow(*grad);
            loose_grads_.push_back(grad->unsafeGetTensorImpl());
        }
        objects_.push_back(std::move(object));
        if (operands >> FO_STATE)
            add_state(group, operands >> FO_STATE << FO_STATE, unpack(local), distributed);
    }

    void add_state(const Group &group, unsigned operands, const at::Tensor &param,
                   bool distributed) {
        const py::handle object = objects_.back();
        const py::object state = own(state_of(state_, object));
        TORCH_CHECK_TYPE(!state || PyDict_Check(state.ptr()),
                         "fused_optim: ", name_of(objects_.size() - 1),
                         ": its state must be a dict");
        std::vector<py::object> lacking;
        while (operands) {
            const int operand = std::countr_zero(operands);
            operands &= operands - 1;
            for (int next = operand; next;) {
                const py::object &key = group.binding->keys[next];
                const py::handle value = state ? lookup(state, key) : py::handle();
                if (!is_usable(value, next, param)) {
                    lacking.push_back(key);
                    break;
                }
                if (distributed) add_local(own(value), object, false);
                else call_.borrow(unpack(owners_.emplace_back(own(value))));
                const at::Tensor &tensor = call_.tensors.back();
                if (param.is_cuda() && !is_counter(next) && tensor.numel() != 0 &&
                    is_offloaded(tensor) != group.offload)
                    lacking.push_back(key);
                next = scales_of(next, tensor);
            }
        }
        if (!lacking.empty()) missing_.emplace_back(group.dict, own(object), std::move(lacking));
    }

    // Another thread may drop a gradient whenever Python code runs, or the interpreter is free.
    void keep_gradients() {
        for (c10::TensorImpl *grad : loose_grads_)
            kept_grads_.push_back(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(grad));
        loose_grads_.clear();
    }

    bool is_dtensor(py::handle tensor) {
        if (!dispatches_itself(unpack(tensor))) return false;
        keep_gradients();
        if (!dtensor_type_) dtensor_type_ = helpers_.attr("dtensor_type")();
        return py::isinstance(tensor, dtensor_type_);
    }

    // This rank's part of a DTensor parameter's gradient or state, laid out like the parameter's.
    void add_local(py::object tensor, py::handle param, bool is_gradient) {
        if (is_dtensor(tensor)) {
            if (!is_gradient) wrappers_.push_back(tensor);
            const auto placements = [](py::handle of) {
                return py::object(of.attr(names().spec).attr(names().placements));
            };
            const py::object local = tensor.attr(names().local);
            const bool alike =
                !dispatches_itself(unpack(local)) && placements(tensor).equal(placements(param));
            tensor = alike ? local : helpers_.attr("local_like")(tensor, param, is_gradient);
        }
        call_.borrow(unpack(owners_.emplace_back(std::move(tensor))));
    }

    // As the user would find it. A parameter that is listed twice is told apart by its turn.
    std::string name_of(size_t position) const {
        const py::gil_scoped_acquire held;
        const int32_t index = call_.params[position].group;
        size_t earlier = 0;
        for (size_t i = 0; i < position; i++)
            earlier += call_.params[i].group == index && objects_[i].is(objects_[position]);
        return helpers_.attr("name_of")(groups_[index].dict, index, objects_[position], earlier)
            .cast<std::string>();
    }

    py::handle helpers_, holder_, state_;
    py::object dtensor_type_;
    c10::SmallVector<Group, 2> groups_;
    std::vector<py::object> objects_, owners_, wrappers_; // parameters; the rest; DTensors written
    std::vector<c10::TensorImpl *> loose_grads_;
    std::vector<c10::intrusive_ptr<c10::TensorImpl>> kept_grads_;
    Call call_;
    Carried carried_;
    int64_t elements_ = 0;
    std::vector<std::tuple<py::object, py::object, std::vector<py::object>>> missing_;
    std::vector<std::pair<py::object, py::object>> foreign_;
};

} // namespace

py::object step_groups(py::handle helpers, py::handle bindings, py::handle holder, py::handle state,
                       bool ready, py::handle commits) {
    const py::object due = as_list(commits);
    py::object needs = Walk(helpers, bindings, holder, state).step(ready);
    if (needs.is_none())
        for (const py::handle commit : items(due)) commit();
    return needs;
}

} // namespace fused_optim

// The options that a step advances, in their groups' dicts. Beside CPU parameters they are Python
// numbers, which are replaced after the step. On a GPU they are tensors, which it writes in place.
#pragma once

#include "torch/binding.h"

namespace fused_optim {

class Carried {
  public:
    // The dict that holds the carried options of a group, which may be a copy for a part of a step.
    static py::object holder_of(py::handle group) {
        static const py::handle copy_of = interned("copy_of").release();
        const py::handle original = lookup(group, copy_of);
        return py::reinterpret_borrow<py::object>(original ? original : group);
    }

    // Reads them for the call's last group, whose home is set.
    void read(Call &call, py::handle helpers, const Binding &binding, py::handle dict) {
        const unsigned traits = fo_rules[binding.rule]->traits;
        Group group{&binding, holder_of(dict), call.groups.size() - 1, groups_.size()};
        // With sums over all groups, the first one's numbers are everyone's.
        for (size_t i = 0; (traits & FO_SUMS_OVER_ALL) && i < group.leader; i++)
            if (groups_[i].binding->rule == binding.rule) group.leader = i;
        groups_.push_back(std::move(group));
        const py::object from = groups_[groups_.back().leader].dict;
        fo_step_group &described = call.groups.back();
        const c10::Device home = call.home.value_or(c10::kCPU);
        for (int i = fo_first_carried(traits); i < std::ssize(binding.options); i++) {
            const Source &source = binding.options[i];
            py::object tensor = source.read(from, described.options.value[i]);
            if (tensor ? !is_at(THPVariable_Unpack(tensor.ptr()), home) : !home.is_cpu())
                from[source.key] = tensor = helpers.attr("number_on")(from[source.key], home);
            if (tensor) call.set_source(described, i, THPVariable_Unpack(tensor.ptr()));
        }
    }

    void write_back(const Call &call) const {
        for (const Group &group : groups_) {
            const Group &leader = groups_[group.leader];
            const fo_group &options = call.groups[group.index].options;
            const std::vector<Source> &sources = group.binding->options;
            for (int i = fo_first_carried(fo_rules[group.binding->rule]->traits);
                 i < std::ssize(sources); i++) {
                const py::object &key = sources[i].key, old = leader.dict[key];
                const double value = options.value[i];
                if (&group != &leader || options.source[i]) group.dict[key] = old;
                else if (PyLong_Check(old.ptr()) && std::isfinite(value) &&
                         value == std::floor(value))
                    group.dict[key] = py::int_(py::float_(value));
                else group.dict[key] = py::float_(value);
            }
        }
    }

  private:
    static bool is_at(const at::Tensor &number, c10::Device home) {
        return number.device() == home && number.scalar_type() == at::kDouble;
    }

    struct Group {
        const Binding *binding;
        py::object dict;
        size_t index, leader; // in the call, and among these
    };
    std::vector<Group> groups_;
};

} // namespace fused_optim

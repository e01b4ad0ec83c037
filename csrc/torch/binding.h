// Ties an optimizer class to a rule: which group key feeds each option, which state key each
// operand.
#pragma once

#include "torch/call.h"
#include "torch/objects.h"

namespace fused_optim {

// Where a number comes from: group[key], or group[key][item], or a function of the group.
struct Source {
    explicit Source(py::handle description);

    // Sets `value`, or returns the tensor that holds it.
    py::object read(py::handle group, double &value) const;

    py::object key; // None for a constant
    Py_ssize_t item;
    std::optional<double> fallback; // for a key that is absent or None
    bool is_function;
};

struct Binding {
    // The dict maps the names of options, stages and storage to (key, item or -1, fallback or
    // None).
    Binding(const std::string &rule, const py::dict &sources, py::object lists);

    int rule;
    std::vector<Source> options, settings;
    py::object lists; // None, or a function from a group to its lists
    std::array<py::object, FO_VIEWS> keys;
    // Another Binding, which serves the groups in which this key is true. Both are null for none.
    py::object variant_key, variant;
};

// Steps holder.param_groups, each by its binding, or all by one. fused_optim._rule.step_groups says
// what it returns, and fused_optim._rule.Helpers what it asks of `helpers`.
py::object step_groups(py::handle helpers, py::handle bindings, py::handle holder, py::handle state,
                       bool ready, py::handle commits);

} // namespace fused_optim

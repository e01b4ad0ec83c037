// Ties an optimizer class to a rule: which group key feeds each option, which state key each
// operand.
#pragma once

#include "torch/objects.h"
#include "torch/step.h"

namespace fused_optim {

// Where a number comes from: group[key], or group[key][item], or a function of the group.
struct Source {
    explicit Source(py::handle description);

    // Sets `value`, or returns the tensor that holds it.
    py::object read(py::handle group, double &value) const;

    py::object key;
    Py_ssize_t item;
    std::optional<double> fallback; // for a key that is absent or None
    bool is_function;
};

struct Binding {
    // Both dicts map names to (key, item or -1, fallback or None).
    Binding(std::string_view rule, const py::dict &options, const py::dict &stages);

    // Walks the optimizer's live param_groups and `state`, and calls the op. If the walk finds
    // state that is missing, or parameters that only torch's code can step, it changes nothing and
    // returns (missing, foreign): lists of (group, parameter, keys) and of (group, parameter).
    // With `ready`, foreign parameters are passed over instead.
    py::object step(py::handle optimizer, py::handle state, bool ready) const;

    const Rule &rule;
    std::vector<Source> options, stages;
    std::array<py::object, FO_OPERANDS> keys;
};

} // namespace fused_optim

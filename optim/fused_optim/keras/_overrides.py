"""Finds whether a user's subclass has replaced a method that the fused update would pass by."""

import functools
import inspect

# Keras's methods that the fused update calls, or that have no part in `apply`. Any other counts as
# passed by, so one that a later Keras adds is safe by default.
_RESPECTED = frozenset(
    {
        "add_optimizer_variables",
        "add_variable",
        "add_variable_from_reference",
        "apply",
        "apply_gradients",
        "build",
        "check_finite",
        "exclude_from_weight_decay",
        "finalize_variable_values",
        "get_config",
        "learning_rate",
        "load_own_variables",
        "save_own_variables",
        "scale_loss",
        "set_weights",
        "stateless_apply",
        "variables",
        "_get_current_learning_rate",
        "_is_excluded_from_weight_decay",
        "_stateful_handle_non_finite_grads",
    }
)


@functools.cache
def _names(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    """Keras's methods that are passed by, and all that the class defines beyond Keras and us."""
    passed_by = {
        name
        for base in cls.__mro__
        if base.__module__.startswith("keras.")
        for name, value in vars(base).items()
        if (inspect.isfunction(value) or isinstance(value, property)) and not name.startswith("__")
    }
    added = {
        name
        for base in cls.__mro__
        if not base.__module__.startswith(("keras.", "fused_optim."))
        for name in vars(base)
    }
    return frozenset(passed_by - _RESPECTED), frozenset(added)


def overrides(optimizer: object, *also: str) -> bool:
    """Whether its class, or the object itself, replaces such a method or one named in `also`."""
    names, added = _names(type(optimizer))  # type: ignore[arg-type]
    names = names.union(also) if also else names
    return not (names.isdisjoint(added) and vars(optimizer).keys().isdisjoint(names))

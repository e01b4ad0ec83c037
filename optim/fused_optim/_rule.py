"""Says which entries of a parameter group feed a native rule."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fused_optim._native import _C

Group = dict[str, Any]


class Source(NamedTuple):
    """`group[key]`, `group[key][item]` or `key(group)`; `fallback` if that is absent or None."""

    key: str | Callable[[Group], Any] | None
    item: int = -1
    fallback: float | None = None


def optional(key: str, fallback: float = 0) -> Source:
    return Source(key, fallback=fallback)


def constant(value: float) -> Source:
    return Source(None, fallback=value)


BETAS = {"beta1": Source("betas", 0), "beta2": Source("betas", 1)}

# A key that a class does not take may be left in a group by another optimizer, and is not read.
_COMMON = {"maximize": optional("maximize"), "decoupled_weight_decay": constant(False)}
# Forms of a rule that only other front ends ask for.
_COMMON |= dict.fromkeys(
    (
        "given_step",
        "lr_in_buffer",
        "eps_inside_sqrt",
        "eps_before_correction",
        "no_bias_correction",
        "eps_outside_max",
        "eps_in_square",
    ),
    constant(0),
)
_STAGES = {
    "max_grad_norm": optional("max_grad_norm"),
    "max_grad_value": optional("max_grad_value"),
    "skip_nonfinite": optional("skip_nonfinite"),
    "accumulation_steps": optional("accumulation_steps", 1),
    "ema_decay": optional("ema_decay", -1),
    "ema_overwrite_every": optional("ema_overwrite_every"),
    "ema_every_call": constant(False),
    "clip_each_tensor": constant(False),
    "keep_grads": constant(False),
    "master_weights": optional("master_weights"),
    "stochastic_rounding": optional("stochastic_rounding", 1),
    "norm_eps": constant(1e-6),  # as in torch.nn.utils.clip_grad_norm_
}


class Rule:
    """An option with no source given is read from the group key of the same name.

    `added` are state keys that torch's namesake lacks, and that a checkpoint therefore may lack.
    """

    def __init__(
        self,
        name: str,
        sources: Mapping[str, Source] = {},
        stages: Mapping[str, Source] = {},
        added: frozenset[str] = frozenset(),
    ) -> None:
        described = _C.describe_rule(name)
        self.arrays = frozenset(described["arrays"])
        self.counters = frozenset(described["counters"])
        self.required_counters = [
            key for key in described["required"] if key in self.counters - added
        ]
        required = frozenset(described["required"]) - added
        self.needs_whole_tensors = name in ("lamb", "novograd", "adafactor", "muon")
        self.is_factored = "row_var" in required
        self._for_vectors = required - {"row_var", "col_var"}
        self._for_matrices = required - {"variance"}
        options = {option: Source(option) for option in described["options"]}
        self.binding = _C.Binding(name, {**options, **_COMMON, **sources}, {**_STAGES, **stages})

    def required(self, dims: int) -> frozenset[str]:
        """The state that a stepped parameter of this rank has under any options."""
        return self._for_matrices if dims > 1 else self._for_vectors


def op_options(rule: str, **values: float) -> list[float]:
    """The op's `options` list, for a caller that has no parameter group."""
    options = [float(values.pop(name, 0)) for name in _C.describe_rule(rule)["options"]]
    assert not values, f"{rule} has no options named {list(values)}"
    return options


def op_stages(**values: float) -> list[float]:
    """The op's `stages` list, likewise. It rounds to nearest unless it is told otherwise."""
    values.setdefault("stochastic_rounding", 0)
    return [float(values.get(name, _STAGES[name].fallback or 0)) for name in _C.stage_names]

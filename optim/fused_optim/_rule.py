"""Says which entries of a parameter group feed a native rule."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim._descriptors import describe
from fused_optim._formats import scales_key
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
THREE_BETAS = {**BETAS, "beta3": Source("betas", 2)}
DECOUPLED = {"decoupled_weight_decay": constant(True)}

# In the copy of a group that a rule reads: whether the group's count already includes this step,
# and the group itself, which has the carried options.
COUNTED, COPY_OF = "step_is_counted", "copy_of"

# A key that a class does not take may be left in a group by another optimizer, and is not read.
_COMMON = {"maximize": optional("maximize"), "decoupled_weight_decay": constant(False)}
_COMMON[COUNTED] = optional(COUNTED)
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
        "uncounted",
    ),
    constant(0),
)
# The stages and storage options that a group may set. The others are for other front ends.
_IN_GROUPS = (
    "max_grad_norm",
    "max_grad_value",
    "skip_nonfinite",
    "ema_decay",
    "ema_overwrite_every",
    "master_weights",
)
_STAGES = {
    name: optional(name, off) if name in _IN_GROUPS else constant(off)
    for name, off in _C.settings.items()
} | {
    "accumulation_steps": optional("accumulation_steps", 1),
    "stochastic_rounding": optional("stochastic_rounding", 1),
    "norm_eps": constant(1e-6),  # as in torch.nn.utils.clip_grad_norm_
}


class Rule(_C.Binding):
    """An option with no source given is read from the group key of the same name.

    `added` are state keys that torch's namesake lacks, and that a checkpoint therefore may lack.
    `lists` gives a group's options of many numbers, in the order of the rule's header.
    `variant` is a group key, and the rule that serves the groups in which it is true.
    """

    def __init__(
        self,
        name: str,
        sources: Mapping[str, Source] = {},
        stages: Mapping[str, Source] = {},
        added: frozenset[str] = frozenset(),
        lists: Callable[[Group], Sequence[Sequence[float]]] | None = None,
        variant: tuple[str, str] | None = None,
    ) -> None:
        about = describe(name)
        options, self.states, self.carried = about.options, about.states, about.carried
        self.needs_whole_tensors = about.needs_whole_tensors
        self.has_products, self.sums_over_all = about.has_products, about.sums_over_all
        by_name = {option: Source(option) for option in options}
        chosen = {**by_name, **_COMMON, **sources}
        super().__init__(name, {**chosen, **_STAGES, **stages}, lists)
        # Those that a group must have.
        self.group_keys = {chosen[each].key for each in options if chosen[each].fallback is None}
        self._variant = variant and (variant[0], Rule(variant[1], sources, stages, added))
        if self._variant:
            self._set_variant(*self._variant)
        self.arrays = frozenset(key for key, traits in self.states.items() if traits.is_array)
        self.counters = frozenset(self.states) - self.arrays
        # For the key of each array's int8 scales, its own.
        self.scales = {scales_key(key): key for key in self.arrays}
        self.is_factored = any(traits.mean_over for traits in self.states.values())
        required = [
            traits
            for key, traits in self.states.items()
            if not (traits.of_stage or traits.only_with or key in added)
        ]
        self.required_counters = [traits.key for traits in required if not traits.is_array]
        self._required = [
            frozenset(traits.key for traits in required if traits.is_for(dims)) for dims in (1, 2)
        ]

    def for_group(self, group: Group) -> "Rule":
        return self._variant[1] if self._variant and group.get(self._variant[0]) else self

    def required(self, dims: int) -> frozenset[str]:
        """The state that a stepped parameter of this rank has under any options."""
        return self._required[dims > 1]


def parameter_name(group: Group, group_index: int, index: int) -> str:
    place = f"param_groups[{group_index}]['params'][{index}]"
    names = group.get("param_names", ())
    return f"parameter '{names[index]}' ({place})" if index < len(names) else f"parameter {place}"


class Helpers:
    """What the native walk may ask of Python. torch.distributed.tensor takes a second to import,
    so that waits until a step needs it."""

    @staticmethod
    def name_of(group: Group, group_index: int, param: Tensor, earlier_listings: int) -> str:
        places = [index for index, other in enumerate(group["params"]) if other is param]
        return parameter_name(group, group_index, places[earlier_listings])

    @staticmethod
    def number_on(value: float | Tensor, device: torch.device) -> Tensor:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "fused_optim: run one step before capturing a CUDA graph, "
                "or every replay would reset the groups' counts"
            )
        with torch.inference_mode(False):
            return torch.zeros((), dtype=torch.float64, device=device).fill_(value)

    @staticmethod
    def dtensor_type() -> type | tuple[()]:
        return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())

    @staticmethod
    def local_like(tensor: Any, param: Any, is_gradient: bool) -> Tensor:
        from fused_optim._distributed import local_like

        return local_like(tensor, param, is_gradient)

    @staticmethod
    def shards(params: list[Tensor], norm_group: Any) -> object:
        from fused_optim._distributed import Shards

        return Shards(params, norm_group)


# step_groups(rules, holder, state, ready, commits) steps `holder.param_groups` in one native call,
# by one Rule or by a list with one for each group, and then calls each of `commits`. If state is
# missing, some parameters need torch's code, or `holder._grad_norm` is not beside a parameter, it
# changes nothing and returns
#
#     ([(group, parameter, missing keys)], [(group, parameter)], device for the norm or None)
#
# With `ready`, parameters for torch's code are passed over. No Python frame surrounds the call.
step_groups = functools.partial(_C.step_groups, Helpers)

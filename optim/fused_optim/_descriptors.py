"""What the native rules declare in their headers: names, order, and each state's traits."""

import enum
import functools
from typing import NamedTuple

from fused_optim._native import _C


class Rank(enum.IntEnum):
    ANY = 0
    VECTORS = 1
    MATRICES_OR_MORE = 2


class Precision(enum.IntEnum):
    ANY = 0
    BITS_16 = 1
    AS_THE_WEIGHTS = 2
    BITS_32 = 3


class StateTraits(NamedTuple):
    """One entry of a parameter's state. include/fused_optim/rules.h has the native side."""

    key: str
    is_array: bool  # or else a single number
    of_stage: bool  # it belongs to a stage or to master weights, and not to the rule
    mean_over: int  # for a matrix, the dimension in which it has size 1; or 0 for none
    only_with: str | None  # it exists only while this option is nonzero
    only_for: int  # a Rank
    least_precision: int  # a Precision
    wide_with: str | None  # while this option is nonzero it needs 32 bits
    start: float
    start_key: str | None  # the group's entry that replaces `start`
    starts_as_param: bool
    divides: bool  # the update divides by it

    def is_for(self, dims: int) -> bool:
        return self.only_for != (Rank.VECTORS if dims > 1 else Rank.MATRICES_OR_MORE)


class Descriptor(NamedTuple):
    """Both are in the order in which the op takes them."""

    options: list[str]
    states: dict[str, StateTraits]
    needs_whole_tensors: bool  # it takes sums, means or products over them
    has_products: bool
    sums_over_all: bool  # it takes sums over the whole model
    carried: list[str]  # the options that each step advances, for a whole group


@functools.cache
def describe(rule: str) -> Descriptor:
    options, states, whole, products, over_all, first_carried = _C.describe_rule(rule)
    traits = {each[0]: StateTraits(*each) for each in states}
    carried = options[first_carried:] if first_carried else []
    return Descriptor(options, traits, whole, products, over_all, carried)


def op_options(rule: str, **values: float) -> list[float]:
    """The op's `options` list, for a caller that has no parameter group."""
    options = [float(values.pop(name, 0)) for name in describe(rule).options]
    assert not values, f"{rule} has no options named {list(values)}"
    return options


def op_stages(**values: float) -> list[float]:
    """The op's `stages` list, likewise. What is not named is off."""
    settings = [float(values.pop(name, off)) for name, off in _C.settings.items()]
    assert not values, f"there are no stages named {list(values)}"
    return settings

"""Loads the native extension, which registers the ops, and picks the instruction set."""

import os

import torch  # noqa: F401  (the extension links against its libraries)

from fused_optim import _C

ISA = os.environ.get("FUSED_OPTIM_ISA") or _C.supported_isas()[0]
_C.select_isa(ISA)

__all__ = ["ISA", "_C"]

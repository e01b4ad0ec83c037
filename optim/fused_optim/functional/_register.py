"""Tells `torch.distributed` which functional class stands for each of our optimizers."""

import fused_optim


def register() -> None:
    """Makes `DistributedOptimizer` and DDP's optimizer overlap use `FunctionalAdam` for
    `fused_optim.Adam`, and so on. Torch's own classes are left as they are.
    """
    # Not at import: it is slow, and some versions of torch compile TorchScript in it.
    from torch.distributed.optim.utils import register_functional_optim

    from fused_optim import functional

    for name in functional.__all__:
        if name.startswith("Functional"):
            optimizer = getattr(fused_optim, name.removeprefix("Functional"))
            register_functional_optim(optimizer, getattr(functional, name))

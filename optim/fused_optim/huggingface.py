"""Gives Hugging Face's `Trainer` one of our optimizers, set from its `TrainingArguments`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from fused_optim import AdamW
from fused_optim._rule import Group
from fused_optim.apex._base import ApexOptimizer

__all__ = ["Attachment", "attach"]

# Options that the Trainer's own arguments decide.
_ARGUMENT_FOR = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
    "accumulation_steps": "gradient_accumulation_steps",
}
# Options that may be given in place of arguments which are left at their defaults.
_ADAM_ARGUMENTS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_epsilon",)}


def attach(
    trainer: Trainer, cls: type[torch.optim.Optimizer] = AdamW, **options: Any
) -> "Attachment":
    """Makes `trainer` train with `cls(..., **options)`. Call it before `trainer.train()`.

    The rate, the decay groups and the clipping come from `trainer.args`, and so do `betas` and
    `eps` for a class that has betas. The gradients' norm is taken once, inside the step, and is
    logged as usual. A class with a classmethod `split_groups(model, groups)` is given the groups
    that this returns.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"fused_optim: attach takes a transformers.Trainer, not {type(trainer)}")
    if not (isinstance(cls, type) and hasattr(cls, "grad_norm")) or issubclass(cls, ApexOptimizer):
        raise TypeError(
            f"fused_optim: attach takes one of the main classes, such as fused_optim.AdamW, "
            f"not {cls!r}"
        )
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise _refusal(
            "this Trainer already has an optimizer. Make it without `optimizers` and "
            "`optimizer_cls_and_kwargs`, and attach once, before it trains"
        )
    attachment = Attachment(trainer, cls, options)
    attachment._check(trainer.args)
    attachment._install()
    return attachment


def _refusal(reason: str) -> ValueError:
    return ValueError(f"fused_optim: cannot attach: {reason}.")


class _Deferred(torch.optim.Optimizer):
    """The Trainer hands its decay groups only to an optimizer class. This passes them on."""

    def __new__(cls, groups: list[Group], make: Callable[[list[Group]], Any]) -> Any:
        return make(groups)


class Attachment(TrainerCallback):
    """What `attach` returns. `optimizer` is the optimizer itself, outside Accelerate's wrapper."""

    def __init__(
        self, trainer: Trainer, cls: type[torch.optim.Optimizer], options: dict[str, Any]
    ) -> None:
        self._trainer, self._cls, self._options = trainer, cls, options
        self._parameters = inspect.signature(cls).parameters
        self._optimizer: Any = None
        self._clips = not _clips_for_itself(trainer)
        self._logged_norm = torch.zeros(())

    @property
    def optimizer(self) -> Any:
        """For `ema_weights()` and the like. The Trainer makes it as training starts."""
        if self._optimizer is None:
            raise RuntimeError(
                "fused_optim: the Trainer has not made its optimizer yet. "
                "Call trainer.train() or trainer.create_optimizer() first."
            )
        return self._optimizer

    def _check(self, args: TrainingArguments) -> None:
        for option, argument in _ARGUMENT_FOR.items():
            if option in self._options:
                raise _refusal(f"set TrainingArguments({argument}=...), and not {option}")
        for option, arguments in _ADAM_ARGUMENTS.items():
            for argument in arguments if option in self._options else ():
                if getattr(args, argument) != getattr(TrainingArguments, argument):
                    raise _refusal(f"both {option} and TrainingArguments({argument}=...) are set")
        if args.optim not in ("adamw_torch", "adamw_torch_fused") or args.optim_args:
            raise _refusal(
                "TrainingArguments choose another optimizer. Leave out `optim` and `optim_args`, "
                "and pass a class and its options to attach"
            )
        decays = "weight_decay" in self._parameters or hasattr(self._cls, "split_groups")
        if args.weight_decay and not decays:
            raise _refusal(f"{self._cls.__name__} has no weight decay. Set weight_decay=0")
        if args.fp16 and self._options.get("fused"):
            raise _refusal(
                "with fp16, fused=True would hide skipped steps from the Trainer. Leave it out: "
                "the kernels are the same"
            )

    def _install(self) -> None:
        trainer: Any = self._trainer
        trainer.optimizer_cls_and_kwargs = (_Deferred, {"make": self._make_optimizer})
        trainer.add_callback(self)
        if self._clips:
            trainer._clip_grad_norm = trainer._get_grad_norm = self._norm_to_come

    def _make_optimizer(self, groups: list[Group]) -> Any:
        """Reads the arguments only now, since a hyperparameter search changes them."""
        args = self._trainer.args
        self._check(args)
        settings: dict[str, Any] = {"lr": args.learning_rate, "max_grad_norm": None}
        if self._clips:  # the Trainer logs the norm even where it does not clip
            settings["max_grad_norm"] = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        if betas := self._parameters.get("betas"):
            settings["betas"] = (args.adam_beta1, args.adam_beta2, *betas.default[2:])
            if "eps" in self._parameters:
                settings["eps"] = args.adam_epsilon
        if hasattr(self._cls, "split_groups"):
            groups = self._cls.split_groups(self._trainer.model, groups)
        self._optimizer = self._cls(groups, **settings | self._options)
        return self._optimizer

    def _norm_to_come(self, model: torch.nn.Module, grad_norm: Any = None) -> torch.Tensor:
        """The Trainer asks for the norm before the step, but reads it only afterwards."""
        if grad_norm is None:
            self._trainer.accelerator.unscale_gradients()  # as callbacks expect to find them
            self._logged_norm = torch.zeros((), device=self._trainer.args.device)
        return self._logged_norm

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        in_use: Any = self._trainer.optimizer
        if self._optimizer is None or (
            self._clips and in_use.param_groups is not self._optimizer.param_groups
        ):
            raise RuntimeError(
                "fused_optim: the Trainer is not using the attached optimizer. Either its "
                "create_optimizer() ignores optimizer_cls_and_kwargs, trainer.optimizer was "
                "replaced, or DeepSpeed's config names an optimizer. Undo that, or do not attach."
            )

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not self._clips:
            return
        if self._trainer.accelerator.optimizer_step_was_skipped:  # fp16 overflowed
            self._logged_norm.fill_(math.inf)
        elif (norm := self._optimizer.grad_norm) is not None:
            self._logged_norm.copy_(norm)


def _clips_for_itself(trainer: Trainer) -> bool:
    """DeepSpeed and FSDP1 alone know how they split the gradients. A subclass's way is kept too."""
    return bool(
        trainer.is_deepspeed_enabled
        or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)
        or type(trainer)._clip_grad_norm is not Trainer._clip_grad_norm
        or type(trainer)._get_grad_norm is not Trainer._get_grad_norm
    )

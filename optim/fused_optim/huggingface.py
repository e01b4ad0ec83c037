"""Gives Hugging Face's `Trainer` one of our optimizers, set from its `TrainingArguments`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from fused_optim import AdamW, Adan, Prodigy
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

    The rate, the decay groups and the clipping come from `trainer.args`. So do `betas` and `eps`
    for a class that has betas, and Prodigy's rate, but these yield to the class's own defaults if
    they are left at the Trainer's. The gradients' norm is taken once, inside the step, and is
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


def _chosen(args: TrainingArguments, argument: str, otherwise: Any = None) -> Any:
    """The argument's value, unless it is left at its default."""
    value = getattr(args, argument)
    return otherwise if value == getattr(TrainingArguments, argument) else value


def _defaults_of(cls: type) -> dict[str, Any]:
    """With those of its bases, which a subclass may reach through `**kwargs`."""
    return {
        name: parameter.default
        for base in reversed(cls.__mro__)
        if "__init__" in vars(base)
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items()
        if parameter.default is not parameter.empty
    }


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
        self._defaults = _defaults_of(cls)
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
                if _chosen(args, argument) is not None:
                    raise _refusal(f"both {option} and TrainingArguments({argument}=...) are set")
        for argument in _ADAM_ARGUMENTS["betas"] if issubclass(self._cls, Adan) else ():
            if _chosen(args, argument) is not None:
                raise _refusal(
                    f"Adan's betas are not Adam's. Leave out {argument}, and pass betas to attach"
                )
        if args.optim not in ("adamw_torch", "adamw_torch_fused") or args.optim_args:
            raise _refusal(
                "TrainingArguments choose another optimizer. Leave out `optim` and `optim_args`, "
                "and pass a class and its options to attach"
            )
        decays = "weight_decay" in self._defaults or hasattr(self._cls, "split_groups")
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
        if hasattr(self._cls, "eval"):
            self._save_as_it_is, trainer.save_model = trainer.save_model, self._save_model

    def _make_optimizer(self, groups: list[Group]) -> Any:
        """Reads the arguments only now, since a hyperparameter search changes them."""
        args = self._trainer.args
        self._check(args)
        settings: dict[str, Any] = {"lr": args.learning_rate, "max_grad_norm": None}
        if self._clips:  # the Trainer logs the norm even where it does not clip
            settings["max_grad_norm"] = args.max_grad_norm if args.max_grad_norm > 0 else math.inf
        if issubclass(self._cls, Prodigy):  # its rate is a factor on the one that it learns
            settings["lr"] = _chosen(args, "learning_rate", self._defaults["lr"])
        if own := self._defaults.get("betas"):
            betas = (_chosen(args, "adam_beta1", own[0]), _chosen(args, "adam_beta2", own[1]))
            if betas != own[:2]:
                settings["betas"] = (*betas, *own[2:])
            if "eps" in self._defaults and (eps := _chosen(args, "adam_epsilon")) is not None:
                settings["eps"] = eps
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

    def _set_mode(self, trains: bool) -> None:
        """The Trainer itself asks for schedule-free's average only to evaluate."""
        if hasattr(self._optimizer, "eval"):
            self._optimizer.train(trains)

    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint begins with this, so its optimizer is saved in the same mode."""
        self._set_mode(False)
        self._save_as_it_is(*args, **kwargs)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *rest: Any, **kwargs: Any
    ) -> None:
        in_use: Any = self._trainer.optimizer
        if self._optimizer is None or (
            self._clips and in_use.param_groups is not self._optimizer.param_groups
        ):
            raise RuntimeError(
                "fused_optim: the Trainer is not using the attached optimizer. Either its "
                "create_optimizer() ignores optimizer_cls_and_kwargs, trainer.optimizer was "
                "replaced, or DeepSpeed's config names an optimizer. Undo that, or do not attach."
            )
        # The constant schedule has no warm-up, and the Trainer's own schedule-free classes do it.
        takes_warmup = "warmup_steps" in self._defaults.keys() - self._options.keys()
        if takes_warmup and args.lr_scheduler_type == "constant":
            for group in self._optimizer.param_groups:
                group["warmup_steps"] = args.get_warmup_steps(state.max_steps)
        self._set_mode(False)  # a resumed run may have no epoch left

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._set_mode(True)  # a subclass's training_step may not

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._set_mode(False)  # on_train_end comes only after the best model is loaded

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

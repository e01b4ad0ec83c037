"""The two sets of weights of a schedule-free optimizer: y in train mode, and x in eval mode.

They lie on a line with the state z, so either gives the other, but only to within a rounding. In
eval mode the state therefore also keeps "y".
"""

from typing import Any

import torch
from torch import Tensor

from fused_optim import _state, _witness
from fused_optim._dtensors import is_dtensor, local
from fused_optim._placement import is_flattened
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import COPY_OF, Group, Rule
from fused_optim._state import State

# In a saved group, and in a loaded one until it is first used. It shows the mode that the model was
# saved in, which may not be the optimizer's.
_WITNESS = "witness"


class WithModes(PortedOptimizer):
    def _share_of_average(self, group: Group) -> float:
        """y = share * x + (1 - share) * z"""
        raise NotImplementedError

    def train(self, mode: bool = True) -> None:
        """Puts into the model the weights that gradients are taken at. Call it before stepping.

        After `eval()` they are exactly as they were. If the model has been given other weights
        meanwhile, those are taken for the average.
        """
        self = self._unwrapped()
        for group in self.param_groups:
            self._settle_mode(group)
        groups = [group for group in self.param_groups if group["train_mode"] != mode]
        if not groups:
            return
        if (self._whole() or self)._averages_in_place:
            raise RuntimeError(
                "fused_optim: train() or eval() inside ema_weights() would be undone on leaving it"
            )
        self._drop_copies_of_weights()
        self._wait_for_state()
        with torch.inference_mode(False), torch.no_grad():
            for group in groups:
                (self._enter_train_mode if mode else self._enter_eval_mode)(group)
                self._group_in_zero(group)["train_mode"] = mode
        if zero := self._zero():
            zero._sync_params()

    def eval(self) -> None:
        """Puts the averaged weights into the model: those to evaluate, and to keep in the end."""
        self.train(False)

    def _stepped(self, group: Group) -> list[tuple[Tensor, State]]:
        states = ((param, self.state.get(param, {})) for param in group["params"])
        return [(param, state) for param, state in states if "z" in state]

    def _towards_z(self, param: Tensor, state: State, share: float) -> Tensor:
        """This rank's weights, moved by a share of their way to z and rounded to their dtype."""
        weights = local(self.master_weight(param))
        moved = weights.lerp(local(state["z"]).to(weights), share).to(param.dtype)
        # Until its first update, a parameter's z may be older than the weights.
        return torch.where(state["step"] > 0, moved, local(param))

    # Both are ordered so that, given the copies of y, train() mends what Ctrl-C leaves.

    def _enter_eval_mode(self, group: Group) -> None:
        stepped, share = self._stepped(group), self._share_of_average(group)
        for param, state in stepped:
            state["y"] = param.detach().clone()
        group["train_mode"] = False
        for param, state in stepped:
            local(param).copy_(self._towards_z(param, state, 1 - 1 / share))

    def _enter_train_mode(self, group: Group) -> None:
        share = self._share_of_average(group)
        for param, state in self._stepped(group):
            weights, y = local(param), self._towards_z(param, state, 1 - share)
            if "y" in state:
                found, kept = weights.clone(), local(state["y"])
                weights.copy_(kept)
                x = self._towards_z(param, state, 1 - 1 / share)
                y = torch.where((found == x).all() | (found == kept).all(), kept, y)
            weights.copy_(y)
        self._mark_training(group)

    def _mark_training(self, group: Group) -> None:
        group["train_mode"] = True
        for _, state in self._stepped(group):
            state.pop("y", None)

    def _choose_witness(self, group: Group) -> _witness.Witness:
        share = self._share_of_average(group)
        for param, state in self._stepped(group):
            if param.is_meta:
                continue
            y = x = local(param).detach()
            if group["train_mode"]:
                x = self._towards_z(param, state, 1 - 1 / share)
            elif "y" in state:
                y = local(state["y"]).to(x)
            else:
                y = self._towards_z(param, state, 1 - share)
            if witness := _witness.choose(local(state["z"]), y, x):
                return witness
        return ()

    def _group_in_zero(self, group: Group) -> Group:
        """ZeroRedundancyOptimizer saves its own groups, and copies them over ours at each step."""
        zero = self._zero()
        pairs = zip(self.param_groups, zero.param_groups if zero else (), strict=False)
        return next((theirs for ours, theirs in pairs if ours is group), {})

    def _settle_mode(self, group: Group) -> None:
        """After a load, takes the mode that the model's weights turn out to be in."""
        if _WITNESS not in group:
            return
        self._wait_for_state()
        stepped = self._stepped(group)
        tensors = ((local(state["z"]), local(p)) for p, state in stepped if not p.is_meta)
        trains = _witness.shows_training(group[_WITNESS], tensors)
        if trains is not None and trains != group["train_mode"]:
            # The other ranks may not have the witness, and would stay in the wrong mode.
            if self._zero() or any(is_dtensor(p) or is_flattened(p) for p in group["params"]):
                raise RuntimeError(
                    f"fused_optim: the model has the weights of {'train' if trains else 'eval'} "
                    f"mode, but {type(self).__name__} was saved in the other mode. Save both in "
                    f"one mode. To use this checkpoint, set 'train_mode' to {trains} in each of "
                    "its param_groups before loading it, on every rank."
                )
            group["train_mode"] = trains
        if group["train_mode"]:
            self._mark_training(group)
        self._group_in_zero(group).pop(_WITNESS, None)
        del group[_WITNESS]

    def _rules_for(self, groups: list[Group]) -> Rule:
        for group in groups:
            if _WITNESS in group or not group["train_mode"]:
                self._check_mode(group.get(COPY_OF, group))
        return self._rule

    def _check_mode(self, group: Group) -> None:
        self._settle_mode(group)
        if not group["train_mode"] and (self.state or not _state.asks_for_state(group)):
            raise RuntimeError(
                f"fused_optim: {type(self).__name__} is in eval mode, as it is when new, after "
                "eval(), and after loading weights that were saved in that mode. Call "
                "optimizer.train() before the forward pass. Nothing was changed."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """New parameters are their own average, so they can join in either mode."""
        mode = bool(self.param_groups) and self.param_groups[0]["train_mode"]
        super().add_param_group(param_group)
        if not self._stepped(param_group):
            param_group["train_mode"] = mode

    def _adapt_saved(self, group: Group, saved: Group) -> None:
        super()._adapt_saved(group, saved)
        if _WITNESS not in saved:
            saved[_WITNESS] = self._group_in_zero(group)[_WITNESS] = self._choose_witness(group)

    def _adapt_loaded(self, group: Group, saved: Group, states: dict[Any, State]) -> None:
        if "train_mode" not in saved:
            raise ValueError(
                f"fused_optim: {type(self).__name__} cannot load a group without 'train_mode'; is "
                "it from another kind of optimizer? Nothing was changed."
            )
        super()._adapt_loaded(group, saved, states)

    def _imported(self, group: Group, param: Tensor, state: State) -> State:
        return {"step": max(group["k"], 1), **state} if "z" in state else state

    def _exported(self, group: Group, param: Tensor, state: State) -> State:
        return {key: value for key, value in state.items() if key not in ("step", "y")}

    def torch_state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            self._settle_mode(group)
        checkpoint = super().torch_state_dict()
        for group in checkpoint["param_groups"]:
            del group[_WITNESS]
        return checkpoint

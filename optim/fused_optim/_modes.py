"""The two sets of weights of a schedule-free optimizer: y in train mode, and x in eval mode.

They lie on a line with the state z, so either gives the other, but only to within a rounding. In
eval mode the state therefore also keeps "y".
"""

import math
from typing import Any

import torch
from torch import Tensor

from fused_optim import _dtypes, _state
from fused_optim._dtensors import is_dtensor, local
from fused_optim._placement import is_flattened
from fused_optim._ported import PortedOptimizer
from fused_optim._rule import COPY_OF, Group, Rule
from fused_optim._state import State

# In a saved group, and in a loaded one until it is first used: the squared norms of z and of the
# weights' distance from it. They show if the model was saved in the other mode.
_PROBE = "weights_probe"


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
        places = [i for i, group in enumerate(self.param_groups) if group["train_mode"] != mode]
        if not places:
            return
        if (self._whole() or self)._averages_in_place:
            raise RuntimeError(
                "fused_optim: train() or eval() inside ema_weights() would be undone on leaving it"
            )
        zero = self._zero()
        self._drop_copies_of_weights()
        self._wait_for_state()
        with torch.inference_mode(False), torch.no_grad():
            for index in places:
                (self._enter_train_mode if mode else self._enter_eval_mode)(
                    self.param_groups[index]
                )
                if zero:  # it copies its own groups over ours at each step
                    zero.param_groups[index]["train_mode"] = mode
        if zero:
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

    def _probe(self, group: Group) -> tuple[float, float]:
        """Shards are left out, since every rank must come to the same conclusion."""
        parts: dict[torch.device, list[Tensor]] = {}
        for param, state in self._stepped(group):
            if not (is_dtensor(param) or is_flattened(param) or param.is_meta):
                z = state["z"].to(param.device, _dtypes.wide(param))
                parts.setdefault(param.device, []).extend([z.norm(), z.dist(param.detach())])
        total = torch.zeros(2, dtype=torch.float64)
        for norms in parts.values():
            total += torch.stack(norms).double().view(-1, 2).square().sum(0).cpu()
        return float(total[0]), float(total[1])

    def _settle_mode(self, group: Group) -> None:
        """After a load, takes the mode that the model's weights turn out to be in."""
        if _PROBE not in group:
            return
        self._wait_for_state()
        (size, distance), (size_now, distance_now) = group.pop(_PROBE), self._probe(group)
        if not (distance > 0 and distance_now > 0 and math.isclose(size, size_now, rel_tol=1e-4)):
            return
        # x - z = (y - z) / share
        in_other_mode = (-2 if group["train_mode"] else 2) * math.log(self._share_of_average(group))
        if not 0.5 < math.log(distance_now / distance) / in_other_mode < 1.5:
            return
        if group["train_mode"]:
            group["train_mode"] = False
        else:
            self._mark_training(group)

    def _rules_for(self, groups: list[Group]) -> Rule:
        for group in groups:
            if _PROBE in group or not group["train_mode"]:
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
        if _PROBE not in saved:
            saved[_PROBE] = self._probe(group)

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
            del group[_PROBE]
        return checkpoint

"""The stages, composed from torch's own parts around any optimizer."""

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from helpers import (
    params_of,
)


class Composed:
    def __init__(
        self,
        inner,
        max_grad_norm=None,
        max_grad_value=None,
        skip_nonfinite=False,
        accumulation_steps=1,
        ema_decay=None,
        ema_overwrite_every=None,
    ):
        self.inner, self.param_groups, self.params = inner, inner.param_groups, params_of(inner)
        self.max_norm, self.max_value, self.skips = max_grad_norm, max_grad_value, skip_nonfinite
        self.window, self.overwrite_every = accumulation_steps, ema_overwrite_every
        self.calls, self.sums, self.grad_norm = 0, {}, None
        self.model = torch.nn.ParameterList(self.params)
        self.averaged = (
            None
            if ema_decay is None
            else AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(ema_decay))
        )

    @property
    def state(self):
        averages = (
            self.averaged.module
            if self.averaged and self.averaged.n_averaged
            else [None] * len(self.params)
        )
        return {
            param: {**self.inner.state.get(param, {}), **({} if ema is None else {"ema": ema})}
            for param, ema in zip(self.params, averages, strict=True)
        }

    @torch.no_grad()
    def step(self):
        for param in self.params:
            if param.grad is not None:
                self.sums[param] = self.sums.get(param, 0) + param.grad
        self.calls += 1
        if self.calls % self.window:
            return
        for param in self.params:
            param.grad = self.sums.pop(param) / self.window if param in self.sums else None
        self.grad_norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self.params if p.grad is not None]
        )
        if self.skips and not self.grad_norm.isfinite():
            return
        if self.max_norm:
            torch.nn.utils.clip_grad_norm_(self.params, self.max_norm)
        if self.max_value:
            torch.nn.utils.clip_grad_value_(self.params, self.max_value, foreach=False)
        self.inner.step()
        if self.averaged:
            self.averaged.update_parameters(self.model)
            if self.overwrite_every and self.averaged.n_averaged % self.overwrite_every == 0:
                self.model.load_state_dict(self.averaged.module.state_dict())


STAGES = [
    {"max_grad_norm": 15.0},
    {"max_grad_value": 0.4},
    {"skip_nonfinite": True},
    {"accumulation_steps": 3},
    {"ema_decay": 0.7},
]


ALL = {key: value for stage in STAGES for key, value in stage.items()} | {"ema_overwrite_every": 2}

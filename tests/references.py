"""Oracles for what torch lacks: the published formulas, to be run in float64."""

import torch


def rmsprop(
    p, g, s, lr=0.01, alpha=0.99, eps=1e-8, momentum=0, centered=False, eps_inside_sqrt=True
):
    variance = s["square_avg"] = alpha * s.get("square_avg", 0) + (1 - alpha) * g**2
    if centered:
        s["grad_avg"] = alpha * s.get("grad_avg", 0) + (1 - alpha) * g
        variance = variance - s["grad_avg"] ** 2
    direction = g / (variance + eps).sqrt()
    if momentum:
        direction = s["momentum_buffer"] = momentum * s.get("momentum_buffer", 0) + direction
    return p - lr * direction


FORMULAS = {"RMSprop": rmsprop}


class Reference(torch.optim.Optimizer):
    """Runs a formula `(param, grad, state, **options) -> new param`. Complex numbers are pairs."""

    def __init__(self, name, params, **options):
        super().__init__(params, options)
        self.formula = FORMULAS[name] if isinstance(name, str) else name

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            options = {
                key: value
                for key, value in group.items()
                if key not in ("params", "initial_lr", "differentiable")
            }
            sign = -1 if options.pop("maximize", False) else 1
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    state["step"] = state.get("step", 0) + 1
                    p, g = (
                        torch.view_as_real(x) if x.is_complex() else x for x in (param, param.grad)
                    )
                    p.copy_(self.formula(p.clone(), sign * g, state, **options))

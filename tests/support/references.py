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


def lion(p, g, s, lr=1e-4, betas=(0.9, 0.99), weight_decay=0):
    m = s.get("exp_avg", 0)
    s["exp_avg"] = betas[1] * m + (1 - betas[1]) * g
    blend = betas[0] * m + (1 - betas[0]) * g
    return p * (1 - lr * weight_decay) - lr * torch.where(blend.isnan(), blend, blend.sign())


def ftrl(
    p,
    g,
    s,
    lr=1e-3,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0,
    l2_regularization_strength=0,
    l2_shrinkage_regularization_strength=0,
    beta=0,
    weight_decay=0,
):
    p, k, l1 = p * (1 - lr * weight_decay), -learning_rate_power, l1_regularization_strength
    old = s.get("accumulator", initial_accumulator_value)
    n = s["accumulator"] = old + g**2
    z = s["linear"] = (
        s.get("linear", 0)
        + g
        + 2 * l2_shrinkage_regularization_strength * p
        - (n**k - old**k) / lr * p
    )
    return (z.clamp(-l1, l1) - z) / ((n**k + beta) / lr + 2 * l2_regularization_strength)


def corrections(s, betas, bias_correction):
    return [1 - beta ** s["step"] if bias_correction else 1 for beta in betas]


def lamb(
    p,
    g,
    s,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-6,
    weight_decay=0.01,
    bias_correction=True,
    adam_w_mode=True,
    grad_averaging=True,
    use_nvlamb=False,
    max_grad_norm=None,
):
    assert max_grad_norm is None, "clip beforehand"
    c1, c2 = corrections(s, betas, bias_correction)
    g = g if adam_w_mode else g + weight_decay * p
    m = s["exp_avg"] = betas[0] * s.get("exp_avg", 0) + (1 - betas[0] if grad_averaging else 1) * g
    v = s["exp_avg_sq"] = betas[1] * s.get("exp_avg_sq", 0) + (1 - betas[1]) * g**2
    u = m / c1 / ((v / c2).sqrt() + eps) + (weight_decay * p if adam_w_mode else 0)
    trusts = (weight_decay or use_nvlamb) and p.norm() and u.norm()
    return p - lr * (p.norm() / u.norm() if trusts else 1) * u


def novograd(
    p,
    g,
    s,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    bias_correction=True,
    reg_inside_moment=False,
    grad_averaging=True,
    norm_type=2,
    init_zero=False,
):
    c1, c2 = corrections(s, betas, bias_correction)
    now, power = (g.abs().max(), 1) if norm_type == 0 and g.numel() else (g.norm(), 2)
    old = s.get("exp_avg_norm", 0 if init_zero else now)
    n = (betas[1] * old**power + (1 - betas[1]) * now**power) ** (1 / power)
    s["exp_avg_norm"] = n
    d = n / c2**0.5 + eps
    sample = g / d + weight_decay * p if reg_inside_moment else g
    m = s["exp_avg"] = (
        betas[0] * s.get("exp_avg", 0) + (1 - betas[0] if grad_averaging else 1) * sample
    )
    return p - lr * (m / c1 if reg_inside_moment else m / c1 / d + weight_decay * p)


FORMULAS = {"RMSprop": rmsprop, "Lion": lion, "Ftrl": ftrl, "LAMB": lamb, "NovoGrad": novograd}


class Adafactor(torch.optim.Adafactor):
    """Torch's own, which would divide by the size of an empty tensor."""

    def step(self):
        empty = [
            (p, p.grad) for group in self.param_groups for p in group["params"] if not p.numel()
        ]
        for param, _ in empty:
            param.grad = None
        super().step()
        for param, grad in empty:
            param.grad = grad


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


class Adagrad(torch.optim.Adagrad):
    """Torch's own, which in 2.11 makes state only in its constructor."""

    def step(self):
        for param in (p for group in self.param_groups for p in group["params"]):
            if param.grad is not None and not self.state[param]:
                self.state[param] = torch.optim.Adagrad([param], **self.defaults).state[param]
        super().step()

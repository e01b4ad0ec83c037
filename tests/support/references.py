"""Oracles for what torch lacks: the published formulas, to be run in float64."""

import inspect
import itertools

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


def average(s, key, beta, sample):
    s[key] = beta * s.get(key, 0) + (1 - beta) * sample
    return s[key]


def with_caution(m, g):
    agrees = (m * g > 0).to(m.dtype)
    return m * agrees / agrees.mean().clamp(min=1e-3)


def cautious_adamw(p, g, s, lr, cautious, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    c1, c2 = corrections(s, betas, True)
    m, v = average(s, "exp_avg", betas[0], g), average(s, "exp_avg_sq", betas[1], g**2)
    return p * (1 - lr * weight_decay) - lr * with_caution(m, g) / c1 / ((v / c2).sqrt() + eps)


def adopt(p, g, s, lr, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.333, weight_decay=0):
    g = g + weight_decay * p
    if s["step"] == 1:
        s["exp_avg_sq"] = g**2
        return p
    limit = (s["step"] - 1) ** clip_exp
    normed = (g / s["exp_avg_sq"].sqrt().clamp(min=eps)).clamp(-limit, limit)
    average(s, "exp_avg_sq", betas[1], g**2)
    return p - lr * average(s, "exp_avg", betas[0], normed)


def ademamix(p, g, s, lr, betas, t_alpha, alpha=5.0, eps=1e-8, weight_decay=0.01):
    c1, c2, _ = corrections(s, betas, True)
    m, v = average(s, "exp_avg", betas[0], g), average(s, "exp_avg_sq", betas[1], g**2)
    slow = alpha * min(s["step"] / t_alpha, 1) * average(s, "exp_avg_slow", betas[2], g)
    return p * (1 - lr * weight_decay) - lr * (m / c1 + slow) / ((v / c2).sqrt() + eps)


def rowwise_adagrad(p, g, s, lr, eps=1e-8, weight_decay=0, initial_accumulator_value=0):
    squares = (g**2).mean(-1, keepdim=True).nan_to_num() if g.dim() > 1 else g**2
    s["sum"] = s.get("sum", initial_accumulator_value) + squares
    moved = p * (1 - lr * weight_decay) - lr * g / (s["sum"].sqrt() + eps)
    return torch.where(squares == 0, p, moved)


# These also take `rates`: the lr of each step so far, even those that gave p no gradient.


def adan(p, g, s, rates, lr, cautious, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0):
    c1, c2, c3 = (1 - beta ** len(rates) for beta in betas)
    change, s["neg_pre_grad"] = g + s.get("neg_pre_grad", -g), -g
    m, d = average(s, "exp_avg", betas[0], g), average(s, "exp_avg_diff", betas[1], change)
    n = average(s, "exp_avg_sq", betas[2], (g + betas[1] * change) ** 2)
    direction = (with_caution(m, g) / c1 + betas[1] * d / c2) / ((n / c3).sqrt() + eps)
    return (p - lr * direction) / (1 + lr * weight_decay)


def stable_adamw(p, g, s, rates, lr, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.01):
    b1, b2 = ((beta - beta ** len(rates)) / (1 - beta ** len(rates)) for beta in betas)
    m, v = average(s, "exp_avg", b1, g), average(s, "exp_avg_sq", b2, g**2)
    lr /= max(1, float((g**2 / v.clamp(min=eps**2)).mean().sqrt()))
    return p * (1 - lr * weight_decay) - lr * m / (v.sqrt() + eps)


def schedule_free_sgd(y, g, s, rates, lr, momentum=0.9, weight_decay=0, warmup_steps=1):
    rates = [rate * min(1, k / warmup_steps) for k, rate in enumerate(rates, 1)]
    weights = [peak**2 for peak in itertools.accumulate(rates, max)]
    x = torch.lerp(z := s.get("z", y), y, 1 / momentum)
    z = s["z"] = z - rates[-1] * (g + weight_decay * y)
    return z.lerp(x.lerp(z, weights[-1] / (sum(weights) or 1)), momentum)


def schedule_free_adamw(y, g, s, rates, lr, betas=(0.9, 0.999), eps=1e-8, **options):
    v = average(s, "exp_avg_sq", betas[1], g**2) / (1 - betas[1] ** len(rates))
    return schedule_free_sgd(y, g / (v.sqrt() + eps), s, rates, lr, betas[0], **options)


FORMULAS = {
    "RMSprop": rmsprop,
    "Lion": lion,
    "Ftrl": ftrl,
    "LAMB": lamb,
    "NovoGrad": novograd,
    "AdamW": cautious_adamw,
    "ADOPT": adopt,
    "AdEMAMix": ademamix,
    "RowwiseAdagrad": rowwise_adagrad,
    "Adan": adan,
    "StableAdamW": stable_adamw,
    "ScheduleFreeSGD": schedule_free_sgd,
    "ScheduleFreeAdamW": schedule_free_adamw,
}


def as_pairs(x):
    return torch.view_as_real(x) if x.is_complex() else x


class Prodigy(torch.optim.Optimizer):
    """Unlike prodigyopt's, it takes complex numbers and several rates."""

    def __init__(self, params, lr, d0, d_coef, growth_rate, weight_decay, maximize=False):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize})
        self.d = self.d_max = self.d0 = d0
        self.d_coef, self.growth_rate, self.numerator = d_coef, growth_rate, 0

    @torch.no_grad()
    def step(self):
        d, beta3, progress, size, moves = self.d, 0.999**0.5, 0, 0, []
        for group in self.param_groups:
            weight = d * d / self.d0 * group["lr"]
            for param in (each for each in group["params"] if each.grad is not None):
                p, s = as_pairs(param), self.state[param]
                g = as_pairs(param.grad) * (-1 if group["maximize"] else 1)
                progress += weight * float((g * (s.setdefault("p0", p.clone()) - p)).sum())
                s["s"] = beta3 * s.get("s", 0) + weight * g
                size += float(s["s"].abs().sum())
                m, v = (
                    average(s, "exp_avg", 0.9, d * g),
                    average(s, "exp_avg_sq", 0.999, (d * g) ** 2),
                )
                moves.append((p, m, v, d * group["lr"], group["weight_decay"]))
        if size == 0:
            return
        self.numerator = beta3 * self.numerator + progress
        self.d_max = max(self.d_max, estimate := self.d_coef * self.numerator / size)
        self.d = min(self.d_max, (max(d, estimate) if d == self.d0 else d) * self.growth_rate)
        for p, m, v, rate, decay in moves:
            p.copy_(p * (1 - rate * decay) - rate * m / (v.sqrt() + self.d * 1e-8))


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
            if "rates" in inspect.signature(self.formula).parameters:
                group["rates"] = [*group.get("rates", ()), group["lr"]]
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
                    p, g = as_pairs(param), as_pairs(param.grad)
                    p.copy_(self.formula(p.clone(), sign * g, state, **options))


class Adagrad(torch.optim.Adagrad):
    """Torch's own, which in 2.11 makes state only in its constructor."""

    def step(self):
        for param in (p for group in self.param_groups for p in group["params"]):
            if param.grad is not None and not self.state[param]:
                self.state[param] = torch.optim.Adagrad([param], **self.defaults).state[param]
        super().step()

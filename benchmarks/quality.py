"""python -m benchmarks.quality: trains a small transformer with AdamW in each storage format,
and with MuonAdamW.

The text is the Python language reference that ships with Python, read as bytes.
"""

import argparse
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

import fused_optim
from benchmarks.storage import FORMATS

WIDTH, CONTEXT, BATCH, EVERY = 64, 32, 16, 100
# The learning rate, and the factor on the gradients of one column in 8. Adam is blind to that
# factor, unless its state cannot hold neighbours so far apart.
SETTINGS = ((3e-3, 1), (1e-4, 1), (3e-3, 1000))
TORCH_BF16, MUON = "bf16, torch.optim", "fp32, MuonAdamW"


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.tokens(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(x).float().flatten(0, 1), text[:, 1:].flatten()
        )


def curve(
    name: str, lr: float, outliers: float, seed: int, steps: int, rows: torch.Tensor
) -> list[float]:
    """Held-out loss after every EVERY steps."""
    torch.manual_seed(seed)
    dtype, options = FORMATS.get(name, (torch.float32 if name == MUON else torch.bfloat16, {}))
    model = Transformer().to(dtype)
    optim: Any = torch.optim if name == TORCH_BF16 else fused_optim
    optimizer = (
        fused_optim.MuonAdamW(model, lr, betas=(0.9, 0.999), weight_decay=0.01)
        if name == MUON
        else optim.AdamW(model.parameters(), lr=lr, **options)
    )

    def loss_on(text: torch.Tensor) -> Any:
        """In fp32 whatever the weights are, so that only the optimizer's formats differ."""
        weights = {key: param.float() for key, param in model.named_parameters()}
        return torch.func.functional_call(model, weights, text)

    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, lr / 10)
    held_out, training, losses = rows[:256], rows[256:], []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on(training[torch.randint(len(training), (BATCH,))]).backward()
        for param in model.parameters():
            if param.grad is not None:
                param.grad[..., ::8] *= outliers
        optimizer.step()
        schedule.step()
        if step % EVERY == 0:
            with torch.no_grad():
                losses.append(loss_on(held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--format",
        nargs="+",
        choices=[*FORMATS, TORCH_BF16, MUON],
        default=[*FORMATS, TORCH_BF16, MUON],
        help="beside fp32",
    )
    parser.add_argument("--plot", type=Path, default=Path("docs/quality.png"))
    args = parser.parse_args()
    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    figure = Figure(figsize=(15, 4), layout="constrained")
    for place, (lr, outliers) in enumerate(SETTINGS, 1):
        title = f"lr {lr}" + (f", outliers x{outliers}" if outliers > 1 else "")
        axes = figure.add_subplot(
            1, len(SETTINGS), place, title=title, xlabel="step", ylabel="held-out loss"
        )
        finals: dict[str, float] = {}
        for name in dict.fromkeys(["fp32", *args.format]):
            curves = [
                curve(name, lr, outliers, seed, args.steps, rows) for seed in range(args.seeds)
            ]
            mean = [statistics.mean(losses) for losses in zip(*curves, strict=True)]
            finals[name] = mean[-1]
            seeds = " ".join(f"{losses[-1]:.4f}" for losses in curves)
            print(
                f"{title:<26}{name:<30}{mean[-1]:.4f}{mean[-1] / finals['fp32'] - 1:>+9.2%}"
                f"   seeds: {seeds}",
                flush=True,
            )
            axes.plot(range(EVERY, args.steps + 1, EVERY), mean, label=name, linewidth=1)
    axes.legend(fontsize="small")
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()

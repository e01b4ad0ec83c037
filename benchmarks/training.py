"""python -m benchmarks.training: whole training steps, to show the gain that reaches a user."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import fused_optim
from benchmarks.timing import race

Loss = Callable[[], torch.Tensor]


class LowRank(nn.Module):
    """A frozen layer with a trained low-rank update."""

    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        self.update = nn.Sequential(
            nn.Linear(frozen.in_features, rank, bias=False),
            nn.Linear(rank, frozen.out_features, bias=False),
        )

    def forward(self, x: torch.Tensor) -> Any:
        return self.frozen(x) + self.update(x)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            LowRank(nn.Linear(width, width)) for _ in range(4)
        )
        self.mlp = nn.Sequential(
            LowRank(nn.Linear(width, 4 * width)), nn.GELU(), LowRank(nn.Linear(4 * width, width))
        )

    def forward(self, x: torch.Tensor) -> Any:
        normed = nn.functional.layer_norm(x, x.shape[-1:])
        heads = (
            part(normed).unflatten(-1, (-1, 64)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        query, key, value = heads
        x = x + self.out(
            nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )
        return x + self.mlp(nn.functional.layer_norm(x, x.shape[-1:]))


def lora() -> tuple[nn.Module, Loss]:
    """12 layers of width 384, on 128 tokens."""
    model, tokens = nn.Sequential(*(Block(384) for _ in range(12))), torch.randn(1, 128, 384)
    return model, lambda: model(tokens).square().mean()


def embeddings() -> tuple[nn.Module, Loss]:
    """A 1,000,000 x 64 table and a small head, on 2,048 bags of 16."""
    model = nn.Sequential(
        nn.EmbeddingBag(1_000_000, 64, sparse=True),
        nn.Linear(64, 128),
        nn.ReLU(),
        nn.Linear(128, 1),
    )
    bags = (1e6 ** torch.rand(2048, 16)).long() - 1  # Zipf's law
    return model, lambda: model(bags).square().mean()


def transformer() -> tuple[nn.Module, Loss]:
    """4 layers of width 256, on 256 tokens."""
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(8192, 256), *layers, nn.Linear(256, 8192))
    text = torch.randint(8192, (2, 128))
    return model, lambda: nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten())


def training_step(
    make: Callable[[], tuple[nn.Module, Loss]], cls: Any, clip: bool = False, **options: Any
) -> Callable[[], None]:
    torch.manual_seed(0)
    model, loss = make()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = cls(params, **options)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        if clip:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    return step


def contenders() -> dict[str, dict[str, Callable[[], None]]]:
    return {
        "LoRA, AdamW with clipping": {
            "ours": training_step(lora, fused_optim.AdamW, max_grad_norm=1.0),
            "torch": training_step(lora, torch.optim.AdamW, clip=True),
            "torch fused": training_step(lora, torch.optim.AdamW, clip=True, fused=True),
        },
        "transformer, AdamW with clipping": {
            "ours": training_step(transformer, fused_optim.AdamW, max_grad_norm=1.0),
            "torch": training_step(transformer, torch.optim.AdamW, clip=True),
            "torch fused": training_step(transformer, torch.optim.AdamW, clip=True, fused=True),
        },
        "embeddings, Adagrad": {
            "ours": training_step(embeddings, fused_optim.Adagrad),
            "torch": training_step(embeddings, torch.optim.Adagrad),
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    with torch.device(device):
        races = contenders()
    for name, steps in races.items():
        times = race(steps, device, 21)
        results = (
            f"{who} {time.wall * 1e3:.2f} ms ({time.wall / times['ours'].wall:.2f}x)"
            for who, time in times.items()
        )
        print(f"{name}: {', '.join(results)}")


if __name__ == "__main__":
    main()

"""Trains the same small network on scikit-learn's digits with torch.optim and with fused_optim."""

import statistics
import time
from types import ModuleType

import torch
from sklearn.datasets import load_digits
from torch import nn

import fused_optim

EPOCHS, BATCH, HELD_OUT = 12, 64, 360
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Run:
    def __init__(self, name: str, optim: ModuleType, **options: bool) -> None:
        torch.manual_seed(0)
        self.name = name
        self.model = nn.Sequential(
            nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
        ).to(DEVICE)
        self.optimizer = optim.AdamW(self.model.parameters(), lr=2e-3, **options)
        self.step_seconds: list[float] = []

    def learn(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(self.model(images), labels))
        wait = torch.get_device_module(DEVICE).synchronize
        wait()
        start = time.perf_counter()
        self.optimizer.step()
        wait()
        self.step_seconds.append(time.perf_counter() - start)

    def score(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[float, float]:
        with torch.no_grad():
            logits = self.model(images)
        return nn.functional.cross_entropy(logits, labels).item(), (
            logits.argmax(1) == labels
        ).float().mean().item()


def main() -> None:
    digits = load_digits()
    shuffled = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.data / 16, dtype=torch.float32)[shuffled].to(DEVICE)
    labels = torch.tensor(digits.target)[shuffled].to(DEVICE)
    runs = [
        Run("torch.optim", torch.optim),
        Run("torch, fused=True", torch.optim, fused=True),
        Run("fused_optim", fused_optim),
    ]

    def show(title: str, cells: list[str]) -> None:
        print(f"{title:<22}" + "".join(f"{cell:>20}" for cell in cells), flush=True)

    show(f"AdamW on {DEVICE}", [run.name for run in runs])
    for epoch in range(1, EPOCHS + 1):
        for batch in (HELD_OUT + torch.randperm(len(labels) - HELD_OUT)).split(BATCH):
            for run in runs:
                run.learn(images[batch], labels[batch])
        scores = [run.score(images[:HELD_OUT], labels[:HELD_OUT]) for run in runs]
        show(f"test loss, epoch {epoch}", [f"{loss:.5f}" for loss, _ in scores])
    show("test accuracy", [f"{accuracy:.1%}" for _, accuracy in scores])
    show("median step()", [f"{statistics.median(run.step_seconds) * 1e6:.1f} us" for run in runs])


if __name__ == "__main__":
    main()

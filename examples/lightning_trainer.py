"""Lightning with fused_optim: a small network learns to add."""

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fused_optim as optim

STEPS = 60


class Adder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        (terms,) = batch
        loss = nn.functional.mse_loss(self.network(terms), terms.sum(1, keepdim=True))
        if self.global_step % 10 == 0:
            print({"loss": round(loss.item(), 4)})
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # max_grad_norm takes the place of the Trainer's gradient_clip_val.
        optimizer = optim.AdamW(self.parameters(), lr=2e-2, max_grad_norm=1.0)
        scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(max_steps=STEPS, devices=1, precision="bf16-mixed", barebones=True)
    trainer.fit(Adder(), DataLoader(TensorDataset(torch.randn(512, 8)), batch_size=32))

"""Trains a sparse embedding table and a dense head with one optimizer."""

import torch
from torch import nn

import fused_optim as optim

torch.manual_seed(0)
ITEMS, BASKET = 100_000, 8
model = nn.Sequential(nn.Embedding(ITEMS, 16, sparse=True), nn.Flatten(), nn.Linear(BASKET * 16, 1))
worth = torch.randn(ITEMS)  # of each item; the model learns to add up a basket

# torch's Adagrad takes these gradients too, but nothing in torch clips them.
optimizer = optim.Adagrad(model.parameters(), lr=0.3, max_grad_norm=5.0)

for step in range(601):
    baskets = (ITEMS * torch.rand(256, BASKET) ** 12).long()  # a few items are very common
    loss = nn.functional.mse_loss(model(baskets).squeeze(1), worth[baskets].sum(1))
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step:3}  loss {loss.item():.3f}")

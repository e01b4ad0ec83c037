"""Trains a small Llama with Muon for its hidden matrices and AdamW for the rest.

The text is the Python language reference that ships with Python, read as bytes.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fused_optim

STEPS, BATCH, CONTEXT = 40, 8, 32

torch.manual_seed(0)
sizes = dict(vocab_size=256, hidden_size=64, intermediate_size=176, num_attention_heads=4)
config = AutoConfig.for_model("llama", num_hidden_layers=2, **sizes)
model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
rows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, CONTEXT, CONTEXT)

# Start from the rate and the decay that you would give AdamW.
optimizer = fused_optim.MuonAdamW(model, lr=1e-2, weight_decay=0.1, max_grad_norm=1.0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
print(optimizer)

for step in range(1, STEPS + 1):
    text = rows[torch.randint(len(rows), (BATCH,))]
    loss = model(text, labels=text).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step == 1 or step % 10 == 0:
        print(f"step {step:>2}  loss {loss.item():.3f}  gradient norm {optimizer.grad_norm:.2f}")

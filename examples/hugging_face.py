"""Hugging Face's Trainer with fused_optim: a tiny GPT-2 learns to count."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import fused_optim


def main() -> None:
    set_seed(0)
    config = GPT2Config(
        vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = (torch.arange(256)[:, None] + torch.arange(8)) % 32
    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            GPT2LMHeadModel(config),
            TrainingArguments(
                folder,
                max_steps=40,
                bf16=True,
                use_cpu=not torch.cuda.is_available(),
                max_grad_norm=0,  # the optimizer clips, inside its own pass over the gradients
                logging_steps=5,
                disable_tqdm=True,
            ),
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            optimizer_cls_and_kwargs=(fused_optim.AdamW, {"lr": 2e-2, "max_grad_norm": 1.0}),
        ).train()


if __name__ == "__main__":
    main()

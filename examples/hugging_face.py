"""Fine-tunes distilgpt2 on Python's own reference manual, with Hugging Face's Trainer."""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from fused_optim.huggingface import attach

MODEL, LENGTH = "distilbert/distilgpt2", 64


def rows_of(*names: str) -> list[dict[str, torch.Tensor]]:
    text = " ".join(word for name in names for word in topics[name].split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False))
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]


def main() -> None:
    # On a GPU the weights are bf16 and need no fp32 copy, since they are rounded stochastically.
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
            TrainingArguments(
                folder,
                max_steps=20,
                per_device_train_batch_size=2,
                learning_rate=1e-4,
                weight_decay=0.01,
                logging_steps=5,
                save_strategy="no",
                use_cpu=not torch.cuda.is_available(),
                disable_tqdm=True,
            ),
            train_dataset=rows_of("compound", "execmodel", "specialnames", "types"),
            eval_dataset=rows_of("calls"),
        )
        attached = attach(trainer, state_dtype="int8", ema_decay=0.8)

        losses = {"pretrained": trainer.evaluate()["eval_loss"]}
        trainer.train()
        losses["fine-tuned"] = trainer.evaluate()["eval_loss"]
        with attached.optimizer.ema_weights():
            losses["averaged"] = trainer.evaluate()["eval_loss"]
    for name, loss in losses.items():
        print(f"held-out loss, {name}: {loss:.3f}")


if __name__ == "__main__":
    main()

"""Hugging Face's Trainer and Lightning reach the same weights with us as with torch.optim.

Each run clips, follows a schedule and is resumed from the middle. Under autocast a last-place
difference in a weight can flip its 16-bit rounding, so those runs are held to a share of the
distance that the weights moved.
"""

import re
import runpy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, StackDataset

import fused_optim
from tools.native_build import ROOT

STEPS, CLIP = 8, 0.5
# Adam ignores a gradient's scale, and so hides faults in clipping, unless eps is large.
ADAMW = {"lr": 1e-2, "eps": 1e-2}
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-3, torch.float16: 1e-3}


either_place = pytest.mark.parametrize(
    "place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def weights(model):
    return parameters_to_vector(model.parameters()).detach().to("cpu", copy=True)


def assert_same_run(train, dtype, folder, **ours):
    """`train(optim, folder, resume, **options)` gives the first and the last weights."""
    start, expected = train(torch.optim, folder / "torch", None)
    _, whole = train(fused_optim, folder / "ours", None, **ours)
    _, resumed = train(fused_optim, folder / "resumed", folder / "ours", **ours)
    assert torch.equal(resumed, whole)
    limit = LIMITS[dtype] * (expected - start).norm()
    assert (whole - expected).norm() < limit
    _, switched = train(fused_optim, folder / "switched", folder / "torch", **ours)
    assert (switched - expected).norm() < limit


@pytest.mark.parametrize("ours", [{}, {"max_grad_norm": CLIP}], ids=["trainer clips", "we clip"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@either_place
def test_hugging_face(dtype, ours, place, tmp_path):
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    transformers = pytest.importorskip("transformers")
    rows = torch.randint(32, (STEPS * 8, 8))

    def train(optim, folder, resume, **options):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        )
        start, computed = weights(model), set()
        model.lm_head.register_forward_hook(lambda module, args, out: computed.add(out.dtype))
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                folder,
                max_steps=STEPS,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=2,
                weight_decay=0.1,
                max_grad_norm=0 if "max_grad_norm" in options else CLIP,
                lr_scheduler_type="cosine",
                warmup_steps=2,
                bf16=dtype == torch.bfloat16,
                use_cpu=place == "cpu",
                save_steps=STEPS // 2,
                disable_tqdm=True,
                report_to="none",
            ),
            train_dataset=StackDataset(input_ids=rows, labels=rows),
            optimizer_cls_and_kwargs=(optim.AdamW, ADAMW | options),
        )
        trainer.train(resume and str(resume / f"checkpoint-{STEPS // 2}"))
        assert type(trainer.optimizer.optimizer) is optim.AdamW
        assert computed == {dtype}
        assert model.device.type == place
        return start, weights(model)

    assert_same_run(train, dtype, tmp_path, **ours)


@pytest.mark.filterwarnings("ignore::UserWarning")  # advice on workers and loggers
@pytest.mark.parametrize(
    "ours",
    [{}, {"max_grad_norm": CLIP}, {"max_grad_norm": CLIP, "fused": True}],
    ids=["trainer clips", "we clip", "we clip and unscale"],
)
@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@either_place
def test_lightning(dtype, ours, place, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    data = StackDataset(torch.randn(STEPS * 4, 8), torch.randn(STEPS * 4, 1))

    def train(optim, folder, resume, **options):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

            def training_step(self, batch, index):
                return nn.functional.mse_loss(self.network(batch[0]), batch[1])

            def configure_optimizers(self):
                optimizer = optim.AdamW(self.parameters(), **ADAMW, **options)
                scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=STEPS)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        torch.manual_seed(0)
        model = Model()
        start = weights(model)
        saver = lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        # Left to itself Lightning turns fp16 into bf16 on the CPU. This scale overflows at first.
        scaler = torch.amp.GradScaler(place, init_scale=2.0**18)
        precision = {
            torch.float32: lightning.plugins.Precision(),
            torch.bfloat16: lightning.plugins.MixedPrecision("bf16-mixed", place),
            torch.float16: lightning.plugins.MixedPrecision("16-mixed", place, scaler),
        }[dtype]
        lightning.Trainer(
            accelerator=place,
            devices=1,
            max_epochs=2,
            gradient_clip_val=None if "max_grad_norm" in options else CLIP,
            plugins=precision,
            callbacks=saver,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model, DataLoader(data, batch_size=8), ckpt_path=resume and resume / "epoch=0.ckpt")
        assert (scaler.get_scale() < 2.0**18) == (dtype == torch.float16)
        return start, weights(model)

    assert_same_run(train, dtype, tmp_path, **ours)


def test_lightning_example_learns(capsys, tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/lightning_trainer.py"), run_name="__main__")
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", capsys.readouterr().out))
    assert last < first / 3

"""`Combined` in trainers and across ranks gives what it gives in a plain loop."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import OneCycleLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset

import fused_optim
from helpers import assert_identical
from ranks import two_ranks

STEPS = 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 2))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def combined(params, first=fused_optim.Muon, **stages):
    params = list(params)
    return fused_optim.Combined(
        [
            first([param for param in params if param.dim() == 2], lr=0.02),
            fused_optim.AdamW([param for param in params if param.dim() == 1], eps=0.1),
        ],
        **{"max_grad_norm": 0.05, "ema_decay": 0.5} | stages,
    )


def scheduled(model):
    optimizer = combined(model.parameters())
    return optimizer, OneCycleLR(optimizer, [0.02, 0.05], total_steps=STEPS + 1)


@pytest.fixture
def rows():
    """All alike, so that a trainer's shuffling makes no difference."""
    return torch.randn(1, 6).repeat(STEPS // 2, 1)


def by_hand(rows):
    optimizer, scheduler = scheduled(model := Model())
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(rows[:1])["loss"].backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def test_hugging_face_trains_and_resumes(rows, tmp_path):
    import accelerate
    import transformers

    accelerate.state.AcceleratorState._reset_state(True)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        use_cpu=True,
        save_steps=STEPS // 2,
        disable_tqdm=True,
        report_to="none",
    )
    for resume in (None, str(tmp_path / f"checkpoint-{STEPS // 2}")):
        model = Model()
        transformers.Trainer(
            model, arguments, train_dataset=StackDataset(x=rows), optimizers=scheduled(model)
        ).train(resume)
        assert_identical(model.state_dict(), by_hand(rows))


@pytest.mark.filterwarnings("ignore::UserWarning")  # advice on workers and loggers
def test_lightning_trains_and_resumes(rows, tmp_path):
    import lightning.pytorch as lightning

    class Module(Model, lightning.LightningModule):
        def training_step(self, batch, index):
            return self(batch)

        def configure_optimizers(self):
            optimizer, scheduler = scheduled(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    for resume in (None, tmp_path / "epoch=0.ckpt"):
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            callbacks=[
                lightning.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
                lightning.callbacks.LearningRateMonitor(log_momentum=True),
            ],
            logger=lightning.loggers.CSVLogger(tmp_path),
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(model := Module(), DataLoader(rows), ckpt_path=resume)
        assert_identical(model.state_dict(), by_hand(rows))


def sharded_matches(first):
    def sharded():
        model = fully_shard(Model().double(), mesh=init_device_mesh("cpu", (2,)))
        return model, combined(model.parameters(), first, accumulation_steps=2)

    single = Model().double()
    alone = combined(single.parameters(), first, accumulation_steps=2)
    model, optimizer = sharded()
    for index, batch in enumerate(torch.randn(STEPS, 4, 6).double()):
        if index == 3:
            options = StateDictOptions(full_state_dict=True)
            saved, weights = get_optimizer_state_dict(model, optimizer, options=options), model
            model, optimizer = sharded()
            model.load_state_dict(weights.state_dict())
            set_optimizer_state_dict(model, optimizer, saved, options=options)
        for each, stepper in ((single, alone), (model, optimizer)):
            stepper.zero_grad()
            each(batch)["loss"].backward()
            stepper.step()
    assert_close([each.full_tensor() for each in model.parameters()], list(single.parameters()))
    assert_close(optimizer.grad_norm, alone.grad_norm)


def stages_of_a_pipeline_share_the_norm():
    single, model = Model().double(), Model().double()
    stage = model.layers[2 * dist.get_rank()]
    pair = combined(single.parameters()), combined(stage.parameters(), norm_group=dist.group.WORLD)
    batch = torch.randn(4, 6).double()
    for each, optimizer in zip((single, model), pair, strict=True):
        each(batch)["loss"].backward()
        optimizer.step()
    assert_close(pair[1].grad_norm, pair[0].grad_norm)
    assert_close(stage.state_dict(), single.layers[2 * dist.get_rank()].state_dict())


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("first", [fused_optim.Muon, fused_optim.NovoGrad])
def test_fsdp2_resumed_in_mid_window(first):
    two_ranks().run(sharded_matches, first)


@pytest.mark.xdist_group("ranks")
def test_norm_group():
    two_ranks().run(stages_of_a_pipeline_share_the_norm)

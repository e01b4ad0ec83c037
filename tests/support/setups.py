"""One small training run, under each wrapper and trainer.

Gradients are small binary fractions, so their mean over ranks is exact in any dtype. A run can
then be compared with one process's far more tightly than a real network's could.
"""

import contextlib
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import fused_optim
from ranks import whole

CALLS, SAVED_AT = 8, 4
# Adam ignores a gradient's scale, and so hides faults in norms, unless eps is large.
ADAMW = {"lr": 0.1, "eps": 1.0}


@dataclass(frozen=True)
class Feature:
    name: str
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    rule: str = "AdamW"
    in_backward: bool = False

    def __str__(self):
        return self.name.replace("`", "")


class Part(nn.Module):
    def __init__(self, *shapes):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(shape) / 8) for shape in shapes)

    def forward(self, rows):
        weights = torch.cat([self.first.flatten(), self.second.flatten()])
        return (rows[:, : len(weights)].to(weights.dtype) * weights).sum(1).mean()


class Model(Part):
    def __init__(self):
        super().__init__((5, 3), (1, 4))
        self.inner = Part((3, 7), (2, 2))

    def forward(self, rows):
        return super().forward(rows) + self.inner(rows.flip(1))


class Plain:
    """A loop of one's own. A subclass changes what its wrapper or trainer does differently."""

    def __init__(self, feature, folder, seed=0, **more):
        torch.manual_seed(seed)
        self.feature, self.folder, self.model = feature, folder, Model().to(feature.dtype)
        self.rule = getattr(fused_optim, feature.rule)
        self.options = (ADAMW if feature.rule == "AdamW" else {}) | feature.options | more

    def rows(self, call):
        """This rank's share of a batch. Only the last row of one call has a NaN."""
        generator = torch.Generator().manual_seed(call)
        rows = torch.randint(-8, 9, (2, 48), generator=generator) / 2.0 ** (call % 3)
        if call == 2 and self.options.get("skip_nonfinite"):
            rows[-1, 1] = torch.nan
        shared = dist.is_initialized() and type(self) is not Plain
        return rows[dist.get_rank() :: dist.get_world_size()] if shared else rows

    def wrap(self):
        pass

    def make_optimizer(self):
        self.optimizer = self.ours = self.rule(self.model.parameters(), **self.options)
        return self.optimizer

    def hook(self):
        if self.feature.in_backward:
            fused_optim.step_in_backward(self.ours)

    def backward(self, call):
        self.model(self.rows(call)).backward()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()

    def load(self, weights, state):
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)

    def train(self, resume):
        self.wrap()
        self.make_optimizer()
        self.hook()
        file = self.folder / f"rank{dist.get_rank() if dist.is_initialized() else 0}.pt"
        if resume:
            self.load(*torch.load(file))
        for call in range(SAVED_AT * resume, CALLS):
            if call == SAVED_AT and not resume:
                torch.save(self.state(), file)
            self.backward(call)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self, averaged=False):
        weights = self.ours.ema_state_dict(self.model) if averaged else self.model.state_dict()
        return torch.cat([whole(each).flatten() for each in weights.values()]).float()


class DDP(Plain):
    def wrap(self):
        self.model = nn.parallel.DistributedDataParallel(self.model)


class NoSync(DDP):
    def backward(self, call):
        """Only the last pass before an update synchronises."""
        if window := self.options.get("accumulation_steps"):
            passes = [(1, (call + 1) % window == 0)]
        else:
            passes = [(0.5, False), (0.5, True)]
        for share, syncs in passes:
            with contextlib.nullcontext() if syncs else self.model.no_sync():
                (share * self.model(self.rows(call))).backward()


class ZeRO(DDP):
    def make_optimizer(self):
        self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), self.rule, **self.options)
        self.ours = self.optimizer.optim

    def state(self):
        for rank in range(dist.get_world_size()):
            self.optimizer.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                state = super().state()
        return state


class FSDP2(Plain):
    FULL = dcp.StateDictOptions(full_state_dict=True)

    def wrap(self):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (self.model.inner, self.model):
            fully_shard(module, mesh=mesh)

    def state(self):
        return dcp.get_state_dict(self.model, self.optimizer, options=self.FULL)

    def load(self, weights, state):
        dcp.set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=weights,
            optim_state_dict=state,
            options=self.FULL,
        )


def fsdp1(module, **options):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


class FSDP1(FSDP2):
    use_orig_params = False

    def wrap(self):
        self.model.inner = fsdp1(self.model.inner, use_orig_params=self.use_orig_params)
        self.model = fsdp1(self.model, use_orig_params=self.use_orig_params)


class FSDP1Orig(FSDP1):
    use_orig_params = True


class Fabric(Plain):
    def wrap(self):
        import lightning

        self.fabric = lightning.Fabric(accelerator="cpu", **lightning_ranks())
        self.fabric.launch()

    def make_optimizer(self):
        self.model, self.optimizer = self.fabric.setup(self.model, super().make_optimizer())
        self.ours = self.optimizer

    def backward(self, call):
        self.fabric.backward(self.model(self.rows(call)))


def lightning_ranks():
    return {"devices": dist.get_world_size(), "strategy": "ddp"} if dist.is_initialized() else {}


class Lightning(Plain):
    passes_per_step, clips_at = 1, None

    def train(self, resume):
        import lightning

        run = self

        class Module(lightning.LightningModule):
            def training_step(self, batch, index):
                return self.network(run.rows(self.global_step))

            def configure_optimizers(self):
                return run.make_optimizer()

            def on_train_start(self):
                run.ours = self.optimizers()
                run.hook()

        module = Module()
        module.network = self.model
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=CALLS // SAVED_AT,
            accumulate_grad_batches=self.passes_per_step,
            gradient_clip_val=self.clips_at,
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
                self.folder / str(resume), "{epoch}", save_top_k=-1
            ),
            use_distributed_sampler=False,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **lightning_ranks(),
        ).fit(
            module,
            DataLoader(range(SAVED_AT * self.passes_per_step)),
            ckpt_path=self.folder / "False/epoch=0.ckpt" if resume else None,
        )


class Trainer(Plain):
    passes_per_step, clips_at = 1, 0

    def train(self, resume):
        import accelerate
        import transformers

        run = self

        class OnOurRows(transformers.Trainer):
            def compute_loss(self, model, inputs, **options):
                return model(run.rows(self.state.global_step))

        accelerate.state.AcceleratorState._reset_state(True)
        arguments = transformers.TrainingArguments(
            self.folder / str(resume),
            max_steps=CALLS,
            gradient_accumulation_steps=self.passes_per_step,
            max_grad_norm=self.clips_at,
            lr_scheduler_type="constant",
            use_cpu=True,
            save_steps=SAVED_AT,
            disable_tqdm=True,
            report_to="none",
        )
        optimizers = (self.make_optimizer(), None)
        self.hook()
        OnOurRows(
            self.model, arguments, train_dataset=[{"rows": 0}] * 256, optimizers=optimizers
        ).train(str(self.folder / f"False/checkpoint-{SAVED_AT}") if resume else None)

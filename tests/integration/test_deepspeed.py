"""DeepSpeed's flat copies of the parameters: stepped as the model would be, or refused."""

import copy
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_optim
from ranks import Ranks

pytestmark = pytest.mark.slow
if not importlib.util.find_spec("deepspeed"):
    pytest.skip("DeepSpeed is not installed", allow_module_level=True)

UNFIT = [
    ("LAMB", {"max_grad_norm": None}),
    ("NovoGrad", {}),
    ("Adafactor", {}),
    ("AdamW", {"max_grad_norm": 1.0}),
    ("SGD", {"skip_nonfinite": True}),
    ("AdamW", {"ema_decay": 0.9}),
]


def one_step(model, optimizer, stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled now

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 4)).square().sum())
    engine.step()


def right_or_refused():
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": str(dist.get_rank()), "WORLD_SIZE": "2"}
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    for stage, name, options in ((0, "LAMB", {}), (2, "AdamW", {})):
        models = [model := nn.Linear(4, 4), alone := copy.deepcopy(model)]
        ours, plain = (getattr(fused_optim, name)(each.parameters(), **options) for each in models)
        one_step(model, ours, stage)
        alone(torch.ones(1, 4)).square().sum().backward()
        plain.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
    for stage in (1, 2, 3):
        for name, options in UNFIT:
            model = nn.Linear(4, 4)
            with pytest.raises(RuntimeError, match="DeepSpeed gives the optimizer flattened"):
                one_step(model, getattr(fused_optim, name)(model.parameters(), **options), stage)
    vector = torch.ones(3, requires_grad=True)
    vector.sum().backward()
    fused_optim.LAMB([vector]).step()
    assert (vector < 1).all()


def test_zero_stages(tmp_path):
    ranks = Ranks(2, tmp_path)  # of its own, since DeepSpeed patches torch
    try:
        ranks.run(right_or_refused)
    finally:
        ranks.close()

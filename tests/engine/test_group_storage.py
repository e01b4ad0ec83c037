"""Storage options for each group, and options that come from configuration files."""

import pytest
import torch
import yaml

import fused_optim
from cases import ONE_EACH
from composed import ALL
from copies import COPIES, through_a_file
from helpers import assert_identical, clones, make_params, params_of, set_grads, snapshot, train

STORAGES = [
    {},
    {"state_dtype": "float32"},
    {"state_dtype": None, "stochastic_rounding": False},
    {"master_weights": True},
]


def in_groups(params):
    return [{"params": [param], **storage} for param, storage in zip(params, STORAGES, strict=True)]


@pytest.mark.parametrize(
    "case", [case for case in ONE_EACH if not case.joins_tensors], ids=lambda case: case.name
)
def test_each_group_steps_as_an_optimizer_with_its_storage_would(case, device, request):
    if case.takes_sums and "cuda" in request.node.callspec.params["device"]:
        pytest.skip("on a GPU, int8 state in other tensors changes the order of a sum")
    params = make_params(device, torch.bfloat16, [(9, 32)] * len(STORAGES))
    copies = clones(params)
    together = case.ours(in_groups(params), state_dtype="int8")
    apart = [
        case.ours([param], **{"state_dtype": torch.int8} | storage)
        for param, storage in zip(copies, STORAGES, strict=True)
    ]
    for _ in range(3):
        set_grads(params, copies)
        for optimizer in (together, *apart):
            optimizer.step()
    assert_identical(params, copies)
    states = [state for each in apart for state in snapshot(each)["state"].values()]
    assert_identical(list(snapshot(together)["state"].values()), states)


def test_a_checkpoint_gives_each_group_its_storage(device):
    params = make_params(device, torch.bfloat16, [(9, 32)] * len(STORAGES))
    train(unbroken := fused_optim.Adam(in_groups(params), state_dtype="int8", **ALL), steps=4)
    resumed = fused_optim.Adam([{"params": [param]} for param in clones(params)])
    resumed.load_state_dict(through_a_file(unbroken))
    train(unbroken, resumed, steps=3)
    assert_identical(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_new_group_takes_the_constructors_storage(how):
    first, second = make_params(shapes=[(4, 8), (4, 8)])
    optimizer = fused_optim.Adam([{"params": first, "state_dtype": "int8"}], state_dtype="bfloat16")
    optimizer = COPIES[how](None, optimizer)
    optimizer.add_param_group({"params": second})
    train(optimizer)
    dtypes = [state["exp_avg"].dtype for state in optimizer.state.values()]
    assert dtypes == [torch.int8, torch.bfloat16]


def test_a_name_written_into_a_group_later():
    train(optimizer := fused_optim.Adam(params := make_params()))
    optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.bfloat16


CONFIG = """
betas: [0.8, 0.9]
max_grad_norm: .inf
max_grad_value: 1
skip_nonfinite: true
accumulation_steps: 2
ema_decay: 0.5
ema_overwrite_every: null
state_dtype: int8
master_weights: true
stochastic_rounding: false
"""


def by_hydra(cls, params):
    from hydra.utils import instantiate

    return instantiate(
        {"_target_": f"fused_optim.{cls.__name__}", "_partial_": True, **yaml.safe_load(CONFIG)}
    )(params)


def by_the_parser_of_lightning_cli(cls, params):
    from lightning.pytorch.cli import LightningArgumentParser, instantiate_class

    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_optimizer_args()
    chosen = {"class_path": f"fused_optim.{cls.__name__}", "init_args": yaml.safe_load(CONFIG)}
    parsed = parser.parse_string(yaml.dump({"optimizer": chosen}))
    parsed = parser.parse_string(parser.dump(parsed))  # as the run's saved config.yaml is read
    return instantiate_class(params, parsed.optimizer.as_dict())


@pytest.mark.parametrize("build", [by_hydra, by_the_parser_of_lightning_cli])
@pytest.mark.parametrize("cls", [fused_optim.AdamW, fused_optim.LAMB])
def test_every_option_can_be_written_in_yaml(cls, build):
    params = make_params(dtype=torch.bfloat16, shapes=[(3, 8), (5,)])
    written = build(cls, params)
    direct = cls(clones(params), **yaml.safe_load(CONFIG) | {"state_dtype": torch.int8})
    written.load_state_dict(through_a_file(written))
    train(written, direct, steps=4)
    assert_identical(snapshot(written), snapshot(direct))
    assert written.state[params_of(written)[0]]["exp_avg"].dtype == torch.int8


def test_an_option_named_in_one_group_leaves_the_checkpoints_to_the_others():
    first, *rest = make_params(dtype=torch.bfloat16)
    saved = fused_optim.AdamW([{"params": [first]}, {"params": rest}], master_weights=True)
    train(saved, steps=2)
    resumed = fused_optim.AdamW([{"params": [first], "master_weights": False}, {"params": rest}])
    resumed.load_state_dict(saved.state_dict())
    assert "master_weight" not in resumed.state[first]
    assert torch.equal(resumed.master_weight(rest[0]), saved.master_weight(rest[0]))
    assert resumed.param_groups[1]["master_weights"]

"""Every feature under every wrapper and trainer: it trains, saves and resumes to the result of one
process, or raises our error before a weight has moved. docs/distributed.md shows this table.

To rewrite that page's copy, run this file with `PYTHONPATH=tests/support`.
"""

import dataclasses
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import setups
from helpers import assert_identical
from ranks import two_ranks
from setups import Feature

pytestmark = [
    pytest.mark.xdist_group("ranks"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # Lightning's advice on workers
]

PAGE = Path(__file__).parents[2] / "docs/distributed.md"
COLUMNS = {
    "DDP": [setups.DDP],
    "DDP, `no_sync`": [setups.NoSync],
    "ZeRO": [setups.ZeRO],
    "FSDP1": [setups.FSDP1, setups.FSDP1Orig],
    "FSDP2": [setups.FSDP2],
    "Trainer": [setups.Trainer],
    "Lightning": [setups.Lightning],
    "Fabric": [setups.Fabric],
}
# In one process for the table. On several they use DDP, and have its column.
TRAINERS = {
    setups.Trainer: "transformers",
    setups.Lightning: "lightning",
    setups.Fabric: "lightning",
}

YES, NO, GROUP = "yes", "refused", "`norm_group`"
BF16 = torch.bfloat16


def row(name, outcomes="", **feature):
    """`outcomes` has a character for each column: `x` is refused, and `g` needs a norm group."""
    meanings = {".": YES, "x": NO, "g": GROUP}
    return Feature(name, **feature), [meanings[each] for each in outcomes.ljust(len(COLUMNS), ".")]


def stage(name, value, outcomes="", **others):
    return row(f"`{name}`", outcomes, options={name: value, **others})


TABLE = [
    stage("max_grad_norm", 4.0, "..gg."),
    stage("max_grad_value", 0.5),
    stage("skip_nonfinite", True, "..gg."),
    stage("accumulation_steps", 3, ".x..."),
    stage("ema_decay", 0.7),
    stage("ema_overwrite_every", 3, ema_decay=0.7),
    row("bf16 weights, stochastic rounding", dtype=BF16),
    row("`master_weights`", dtype=BF16, options={"master_weights": True}),
    row("bf16 state", options={"state_dtype": BF16}),
    row("int8 state", "...x.", options={"state_dtype": torch.int8}),
    row("`step_in_backward`", "xxxx.", in_backward=True),
    row("LAMB, which clips by default", "..gx.", rule="LAMB", options={"lr": 0.1, "eps": 1.0}),
    row("NovoGrad", "...x.", rule="NovoGrad", options={"lr": 0.1}),
    row("Muon", "...x.", rule="Muon", options={"lr": 0.1}),
    row("Adafactor", "...xx", rule="Adafactor", options={"lr": 0.1}),
]
SLOW_RULES = ("NovoGrad", "Muon", "Adafactor")  # LAMB stands for them in `make test`
CAUSES = {
    "accumulation_steps": "fused_optim: accumulation_steps cannot be used with no_sync",
    "int8 state": "fused_optim: state_dtype=torch.int8 cannot be used with",
    "step_in_backward": "fused_optim: step_in_backward cannot be used with (Distr|Fully)",
    "Muon": "Muon needs whole tensors",
}


def results(run, resume=False):
    run.train(resume)
    return [run.weights(), *([run.weights(averaged=True)] if "ema_decay" in run.options else [])]


def assert_refused(setup, feature, folder, cause):
    run = setup(feature, folder)
    before = setups.Plain.weights(run)
    with pytest.raises((RuntimeError, ValueError), match=cause):
        run.train(resume=False)
    assert_identical(run.weights(), before)


def check_cell(setup, feature, outcome, folder):
    if outcome == NO:
        cause = CAUSES.get(str(feature), "needs whole tensors|cannot step a sharded")
        return assert_refused(setup, feature, folder, cause)
    more = {}
    if outcome == GROUP:
        assert_refused(setup, feature, folder, "fused_optim: .* without a norm_group")
        more = {"norm_group": dist.group.WORLD}
    (alone := folder / "alone").mkdir(exist_ok=True)
    single = setups.Plain(dataclasses.replace(feature, in_backward=False), alone)
    start = single.weights()
    expected, unbroken = results(single), results(setup(feature, folder, **more))
    # Noise follows an element's index in its shard, so sharded runs round differently.
    rounds = feature.name.startswith(("bf16", "int8")) and issubclass(setup, setups.FSDP2)
    for actual, wanted in zip(unbroken, expected, strict=True):
        assert (actual - wanted).norm() < (2e-2 if rounds else 1e-5) * (wanted - start).norm()
    assert_identical(results(setup(feature, folder, seed=1, **more), resume=True), unbroken)


def cells(in_one_process):
    return [
        pytest.param(
            setup,
            feature,
            outcome,
            id=f"{setup.__name__}-{feature}",
            marks=[pytest.mark.slow] if outcome == YES and feature.rule in SLOW_RULES else [],
        )
        for feature, outcomes in TABLE
        for column, outcome in zip(COLUMNS.values(), outcomes, strict=True)
        for setup in column
        if (setup in TRAINERS) == in_one_process
    ]


@pytest.mark.parametrize(("setup", "feature", "outcome"), cells(in_one_process=False))
def test_wrapper(setup, feature, outcome, tmp_path):
    two_ranks().run(check_cell, setup, feature, outcome, tmp_path)


@pytest.mark.parametrize(("setup", "feature", "outcome"), cells(in_one_process=True))
def test_trainer(setup, feature, outcome, tmp_path):
    pytest.importorskip(TRAINERS[setup])
    check_cell(setup, feature, outcome, tmp_path)


def as_if_launched(*cell):
    """The process group exists already, so nothing connects to the address."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, launch, MASTER_ADDR="127.0.0.1", MASTER_PORT="0"):
        check_cell(*cell)


@pytest.mark.slow
@pytest.mark.parametrize(("feature", "outcomes"), TABLE, ids=[str(each) for each, _ in TABLE])
@pytest.mark.parametrize("setup", TRAINERS)
def test_trainer_on_two_ranks(setup, feature, outcomes, tmp_path):
    pytest.importorskip(TRAINERS[setup])
    two_ranks().run(as_if_launched, setup, feature, outcomes[0], tmp_path)


@pytest.mark.parametrize("setup", [setups.Trainer, setups.Lightning])
def test_a_trainers_accumulation_refuses_step_in_backward(setup, tmp_path):
    pytest.importorskip(TRAINERS[setup])
    run = setup(Feature("in backward", in_backward=True), tmp_path)
    run.passes_per_step = 4
    with pytest.raises(RuntimeError, match="4 backward passes ran for this step"):
        run.train(resume=False)
    assert {state["step"].item() for state in run.optimizer.state.values()} == {4}


@pytest.mark.parametrize("setup", [setups.Trainer, setups.Lightning])
def test_a_trainers_clipping_refuses_step_in_backward(setup, tmp_path):
    pytest.importorskip(TRAINERS[setup])
    run = setup(Feature("in backward", in_backward=True), tmp_path)
    run.clips_at = 1.0
    with pytest.raises(RuntimeError, match="cannot be used with clip_grad_norm_"):
        run.train(resume=False)


@pytest.mark.parametrize("feature", [each for each, _ in TABLE if not each.in_backward], ids=str)
def test_a_feature_that_was_ignored_would_show(feature, tmp_path):

    plain = setups.Plain(Feature("plain"), tmp_path)
    start = plain.weights()
    without, with_it = results(plain)[-1], results(setups.Plain(feature, tmp_path))[-1]
    assert (with_it - without).norm() > 1e-4 * (without - start).norm()


def with_present_table(page):
    rows = [["Feature", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    rows += [[feature.name, *outcomes] for feature, outcomes in TABLE]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    page, count = re.subn(r"^\| Feature .*\n(\|.*\n)*", table, page, flags=re.MULTILINE)
    assert count == 1
    return page


def test_the_manual_has_this_table():
    assert PAGE.read_text() == with_present_table(PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(with_present_table(PAGE.read_text()))

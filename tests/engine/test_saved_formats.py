"""The files in tests/checkpoints: AdamW in each storage format, and its weights two steps later."""

import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from formats import INT8, KINDS, saved_run
from helpers import assert_identical, make_params, params_of

FOLDER = Path(__file__).parents[1] / "checkpoints"
FILES = [str(path.relative_to(FOLDER)) for path in sorted(FOLDER.rglob("*.pt"))]


def opened(file):
    saved = torch.load(FOLDER / file)
    kind = Path(file).stem.split(".")[0]
    optimizer = saved_run(kind, saved["param"].shape)
    (param,) = params_of(optimizer)
    param.data.copy_(saved["param"])
    return saved, optimizer, param


def format_1_values(rows, shape):
    """Element by element, as docs/storage.md gives it."""
    values = []
    for row in rows.view(torch.uint8).tolist():
        for place, code in enumerate(row[:128]):
            exponent, fraction = divmod(code % 128 + 8 * row[128 + place // 8] - 120, 8)
            magnitude = (1 + fraction / 8) * 2.0 ** (exponent - 127) if code % 128 else 0
            values.append(-magnitude if code >= 128 else magnitude)
    return torch.tensor(values[: shape.numel()], dtype=torch.float32).reshape(shape)


def test_each_kind_is_there_in_both_formats():
    assert {f"{folder}{kind}.pt" for kind in KINDS for folder in ("", "format2/")} <= set(FILES)


@pytest.mark.parametrize("file", FILES)
def test_no_value_changes_and_training_goes_on(file):
    saved, optimizer, param = opened(file)
    optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    expected, state = saved["optimizer"]["state"][0], optimizer.state[param]
    was_recoded = "int8" in file and "format2" not in file
    assert state.keys() - expected.keys() <= {"exp_avg_scales", "exp_avg_sq_scales"}
    for key, value in expected.items():
        assert state[key].dtype != torch.int16
        if value.dtype == torch.int8 and was_recoded:
            assert state[key].dtype == (torch.int8 if param.shape[-1] == 24 else torch.bfloat16)
            loaded = optimizer.torch_state_dict()["state"][0][key].float()
            assert_identical(loaded, format_1_values(value, param.shape))
        else:
            loaded = state[key].view(value.dtype) if value.dim() else state[key].to(value)
            assert_identical(loaded, value)
    optimizer.step()
    optimizer.step()
    # The state between those two steps is rounded otherwise than format 1 did.
    limit = 0 if not was_recoded else 0.002 + ("stochastic" in file) * 0.07
    actual, later = optimizer.master_weight(param), saved["two_steps_later"]
    steady = param.grad.abs() > 1e-2 * param.grad.abs().max() if was_recoded else slice(None)
    assert_close(actual[steady], later[steady], rtol=0, atol=limit)
    assert (actual - later).abs().max() <= limit + 0.02


@pytest.mark.parametrize("file", ["int8.pt", "int8.rows.pt"])
def test_format_1_written_straight_into_the_state(file):
    """As ZeroRedundancyOptimizer and unpickling do."""
    (saved, loaded, first), (_, written, second) = opened(file), opened(file)
    loaded.load_state_dict(copy.deepcopy(saved["optimizer"]))
    written.state[second] = saved["optimizer"]["state"][0]
    for optimizer in (loaded, written):
        optimizer.step()
    assert_identical(first, second)


def test_format_1_with_an_infinite_momentum():
    saved, optimizer, _ = opened("int8.rows.pt")
    rows = saved["optimizer"]["state"][0]["exp_avg"]
    rows[0, 0], rows[0, 128] = 120, -1
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.torch_state_dict()["state"][0]["exp_avg"][0, 0] == torch.inf


@pytest.mark.parametrize("file", ["int8.pt", "format2/int8.pt"])
@pytest.mark.parametrize("shape", [(129,), (24, 6), (3, 48), (400,)], ids=str)
def test_another_shape_is_refused(file, shape):
    if file == "int8.pt" and torch.Size(shape).numel() == 144:
        shape = (2, *shape)  # format 1 knows only the number of its elements
    optimizer = fused_optim.AdamW(make_params(shapes=[shape]), **INT8)
    with pytest.raises(ValueError, match="'exp_avg' has shape"):
        optimizer.load_state_dict(torch.load(FOLDER / file)["optimizer"])
    assert not optimizer.state


def test_the_op_names_the_upgrade_for_format_1():
    saved, _, param = opened("int8.pt")
    state = [saved["optimizer"]["state"][0][key] for key in ("exp_avg", "exp_avg_sq", "step")]
    with pytest.raises(RuntimeError, match=r"format 1 .* load_state_dict"):
        torch.ops.fused_optim.step("adam", [param.detach()], [param.grad], state, [0.1], [])

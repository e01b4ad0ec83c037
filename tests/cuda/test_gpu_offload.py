"""What only a GPU can show of `offload=True`."""

import copy
import gc

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from cases import ONE_EACH, Case
from composed import ALL
from copies import through_a_file
from formats import KINDS
from helpers import clones, make_params, set_grads, snapshot, train

pytestmark = pytest.mark.gpu
SHAPES = [(300, 264), (5, 8), (1031, 7)]
BUSY_CYCLES = 2 * 10**8


def arrays_of(optimizer):
    return [value for state in optimizer.state.values() for value in state.values() if value.dim()]


def pair(case=Case("AdamW"), dtype=torch.float32, **options):  # noqa: B008
    params = make_params("cuda", dtype, SHAPES)
    return case.ours(params, offload=True, **options), case.ours(clones(params), **options)


def assert_same_bits(first, second):
    assert_close(snapshot(first), snapshot(second), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("case", [*ONE_EACH, Case("Muon")], ids=lambda case: case.name)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stages", [{}, ALL], ids=["plain", "stages"])
def test_gives_the_bits_of_resident_state(case, kind, stages):
    dtype, options = KINDS[kind]
    train(*(both := pair(case, dtype, **options, **stages)), steps=4)
    assert all(array.is_pinned() for array in arrays_of(both[0]))
    assert all(each["step"].is_cuda for each in both[0].state.values() if "step" in each)
    assert_same_bits(*both)


def test_stays_on_the_stream_and_replays_in_a_graph():
    train(*(both := pair(max_grad_norm=1.0)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        both[0].step()
    graph.replay()
    torch.cuda._sleep(BUSY_CYCLES)
    both[0].step()
    assert not torch.cuda.current_stream().query()
    both[1].step()
    both[1].step()
    assert_same_bits(*both)


def test_state_is_never_on_the_gpu():
    set_grads(params := make_params("cuda", torch.bfloat16, [(1024, 1024)] * 8))
    options = {"offload": True, "master_weights": True, "ema_decay": 0.9}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (optimizer := fused_optim.AdamW(params, **options)).step()
    fused_optim.AdamW(params, state_dtype="int8").load_state_dict(through_a_file(optimizer))
    assert torch.cuda.max_memory_allocated() - before <= 4 * params[0].numel()


def test_checkpoints_hold_whole_steps():
    train(*(both := pair()))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(BUSY_CYCLES)
        both[0].step()
    held = both[0].state_dict()["state"][0]["exp_avg"]
    first = held.clone()
    torch.cuda._sleep(BUSY_CYCLES)
    both[0].step()
    for seen in (first, held.clone()):
        both[1].step()
        assert torch.equal(seen, arrays_of(both[1])[0].cpu())


def test_state_that_is_dropped_outlasts_a_queued_step():
    train(*(both := pair()))
    torch.cuda._sleep(BUSY_CYCLES)
    both[0].step()
    sizes = [array.numel() for array in arrays_of(both[0])]
    both[0].state.clear()
    gc.collect()
    others = [torch.full((size,), torch.nan, pin_memory=True) for size in sizes]
    both[1].step()
    assert_close(*(each.param_groups[0]["params"] for each in both), rtol=0, atol=0)
    assert all(each.isnan().all() for each in others)


@pytest.mark.parametrize("kind", ["int8", "master"])
def test_state_that_was_moved_or_copied_goes_where_the_group_says(kind):
    dtype, options = KINDS[kind]
    train(*(both := pair(dtype=dtype, **options)))
    ours, resident = copy.deepcopy(both[0]), both[1]
    state = next(iter(ours.state.values()))
    state["exp_avg"] = state["exp_avg"].cuda()  # as Lightning does
    train(ours, resident)
    assert all(array.is_pinned() for array in arrays_of(ours))
    ours.param_groups[0]["offload"] = False
    train(ours, resident)
    assert all(array.is_cuda for array in arrays_of(ours))
    assert_same_bits(ours, resident)


def test_averages_and_master_weights_are_read_after_the_step():
    train(*(both := pair(dtype=torch.bfloat16, master_weights=True, ema_decay=0.5)))
    seen = []
    for optimizer in both:
        param = optimizer.param_groups[0]["params"][0]
        torch.cuda._sleep(BUSY_CYCLES)
        optimizer.step()
        with optimizer.ema_weights():
            average = param.detach().clone()
        seen.append((average, optimizer.master_weight(param)))
    assert_close(*seen, rtol=0, atol=0)


def test_the_op_refuses_host_memory_that_is_not_pinned():
    param = torch.ones(8, device="cuda")
    state = [torch.zeros(8), torch.zeros((), device="cuda")]
    with pytest.raises(RuntimeError, match="'sum' is on cpu"):
        torch.ops.fused_optim.step("adagrad", [param], [param.clone()], state, [0.5], [])

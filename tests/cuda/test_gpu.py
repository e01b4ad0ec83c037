"""What only a GPU can show: streams, graphs, synchronisation and several devices."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import fused_optim
from cases import CASES, ONE_EACH, Case, every_optimizer
from composed import ALL
from helpers import (
    HALVES,
    assert_identical,
    assert_matches,
    clones,
    make_params,
    set_grads,
    snapshot,
    train,
    twins,
)
from sparse_grads import sparse_grad

pytestmark = pytest.mark.gpu
every_case = pytest.mark.parametrize("case", [*ONE_EACH, Case("Muon")], ids=lambda case: case.name)
with_and_without_stages = pytest.mark.parametrize("stages", [{}, ALL], ids=["plain", "stages"])


def matrices(device):
    return make_params(device, shapes=[(3, 5), (17, 67), (3, 5)])


@contextlib.contextmanager
def no_synchronisation():
    """Torch reports its own waits. The busy GPU shows any other: it would be idle afterwards."""
    torch.cuda._sleep(1_000_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()


@every_case
@with_and_without_stages
def test_step_does_not_synchronise(case, stages):
    optimizer = case.ours(
        matrices("cuda"), lr=torch.tensor(0.01, device="cuda"), fused=True, **stages
    )
    optimizer.grad_scale, optimizer.found_inf = (
        torch.tensor(2.0, device="cuda"),
        torch.zeros((), device="cuda"),
    )
    train(optimizer)
    with no_synchronisation():
        optimizer.step()


@every_case
def test_runs_on_the_current_stream(case):
    params = matrices("cuda")
    ours, expected = case.ours(params), case.ours(copies := clones(params))
    train(ours, expected)
    set_grads(copies)
    expected.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a step on any other stream would see the old gradients
        for param, twin in zip(params, copies, strict=True):
            param.grad.copy_(twin.grad)
        ours.step()
    torch.cuda.synchronize()
    assert_identical(snapshot(ours), snapshot(expected))


@every_case
@with_and_without_stages
def test_graph_replays_with_a_changing_lr(case, stages):
    params = make_params("cuda", shapes=[(33, 70), *[(5, 2)] * 300])
    lr = torch.tensor(2**-6, device="cuda")
    captured, eager = (
        case.ours(params, lr=lr, capturable=True, **stages),
        case.ours(copies := clones(params), lr=2**-6, **stages),
    )
    train(captured, eager)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(8):
        set_grads(copies)
        for param, twin in zip(params, copies, strict=True):
            param.grad.copy_(twin.grad)
        lr /= 2
        eager.param_groups[0]["lr"] /= 2
        graph.replay()
        eager.step()
    assert_identical(snapshot(captured), snapshot(eager))


def test_capturing_the_first_step_is_refused():
    set_grads(params := matrices("cuda"))
    optimizer = fused_optim.Adam(params, capturable=True)
    with (
        pytest.raises(RuntimeError, match="run one step before capturing"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


@pytest.mark.gpu(count=2)
@every_optimizer
def test_parameters_on_two_gpus(case):
    params = make_params("cuda:1") + make_params("cuda:0")
    ours, oracle = (
        case.ours(params, lr=torch.tensor(2**-6, device="cuda:0")),
        case.oracle(twins(params), lr=2**-6),
    )
    train(ours, oracle, steps=3)
    assert_matches(ours, oracle)
    assert torch.cuda.current_device() == 0


def test_clip_grad_norm_does_not_synchronise():
    set_grads(params := make_params("cuda"))
    fused_optim.clip_grad_norm_(params, 2.0)
    with no_synchronisation():
        fused_optim.clip_grad_norm_(params, 1.0)


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.takes_sums and "power" not in str(case)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        *((dtype, {}) for dtype in (torch.float32, *HALVES)),
        (torch.bfloat16, {"master_weights": True, "state_dtype": torch.int8}),
        (torch.float32, {"state_dtype": torch.int8, "ema_decay": 0.5}),
    ],
    ids=str,
)
def test_gives_the_bits_of_the_cpu(case, dtype, storage):
    params = make_params("cpu", dtype, shapes=[(5003,), (7,), (71, 72)])
    on_cpu = case.ours(params, **storage)
    on_gpu = case.ours(twins(params, lambda param: param.detach().cuda()), **storage)
    train(on_cpu, on_gpu, steps=4)
    assert_close(snapshot(on_gpu), snapshot(on_cpu), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam", "AdamW"])
def test_sparse_steps_do_not_synchronise_and_replay_in_a_graph(name):
    params = make_params("cuda", shapes=[(3000, 8)])
    captured, eager = Case(name).ours(params), Case(name).ours(copies := clones(params))
    params[0].grad = copies[0].grad = grad = sparse_grad(params[0], torch.randint(3000, (20000,)))
    captured.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    eager.step()
    grad._indices().random_(3000)
    graph.replay()
    with no_synchronisation():
        eager.step()
    assert_identical(snapshot(captured), snapshot(eager))


def test_sparse_index_out_of_range_is_a_device_side_assertion():
    """In another process, since it ends the CUDA context."""
    script = """
import torch, fused_optim
param = torch.zeros(5, 8, device="cuda")
param.grad = torch.ones_like(param).to_sparse(1)
param.grad._indices()[0, 3] = 5
fused_optim.SGD([param]).step()
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert "a sparse gradient has an index out of range" in result.stderr

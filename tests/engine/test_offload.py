"""Where `offload=True` puts state, when it waits, and when it frees.

CPU parameters play the GPU's, and a stand-in records what would be asked of CUDA. The memory, the
kernels and the checkpoints are real. tests/cuda/test_gpu_offload.py has the rest.
"""

import copy
import gc
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_optim
from cases import every_optimizer
from composed import ALL
from copies import through_a_file
from formats import KINDS
from fused_optim import _offload
from fused_optim._dtensors import local
from helpers import assert_identical, clones, make_params, snapshot, train
from ranks import two_ranks

SHAPES = [(300, 264), (5, 8), (7,), (0, 8), ()]


class Recorder:
    def __init__(self):
        self.pinned, self.small, self.events, self.capturing = {}, [], [], False

    def drives(self, param):
        return True

    def synchronize(self, device):
        self.events.append("wait")

    def is_capturing(self):
        return self.capturing

    def is_pinned(self, array):
        address = array.untyped_storage().data_ptr()
        return address in self.pinned or any(address == each.data_ptr() for each in self.small)

    def small_buffer(self, size):
        self.small.append(torch.zeros(size, dtype=torch.uint8))
        return self.small[-1]

    def pin(self, address, size, device):
        self.pinned[address] = size

    def unpin(self, address, device):
        self.events.append("unpin")
        del self.pinned[address]


@pytest.fixture
def cuda(monkeypatch):
    """Pages that outlive a test must not reach the real CUDA."""
    monkeypatch.setattr(_offload, "cuda", recorder := Recorder())
    monkeypatch.setattr(_offload, "_retired", [])
    yield recorder
    gc.collect()
    assert not recorder.pinned


def arrays_of(optimizer):
    states = optimizer.state.values()
    return [value for state in states for value in state.values() if value.dim() and value.numel()]


def assert_offloaded(optimizer, cuda):
    assert all(cuda.is_pinned(local(array)) for array in arrays_of(optimizer))
    steps = [state["step"] for state in optimizer.state.values() if "step" in state]
    assert not any(map(cuda.is_pinned, steps))


def test_for_cpu_parameters_it_changes_nothing():
    params = make_params(shapes=SHAPES)
    ours, plain = fused_optim.AdamW(params, offload=True), fused_optim.AdamW(clones(params))
    train(ours, plain, steps=2)
    assert_identical(snapshot(ours), snapshot(plain))
    assert all(array.untyped_storage().resizable() for array in arrays_of(ours))
    leaf = torch.ones(3, requires_grad=True)
    (param := leaf * 1).grad = torch.ones(3)
    param.retain_grad()
    fused_optim.SGD([param], lr=1, differentiable=True, offload=True).step()
    assert param.tolist() == [0] * 3


@every_optimizer
@pytest.mark.parametrize("kind", ["master-int8", "master-fp16"])
def test_every_rule_and_stage_gives_the_bits_of_resident_state(case, kind, cuda):
    dtype, options = KINDS[kind]
    params = make_params(dtype=dtype, shapes=SHAPES)
    ours = case.ours(params, offload=True, **options, **ALL)
    resident = case.ours(clones(params), **options, **ALL)
    train(ours, resident, steps=4)
    assert_offloaded(ours, cuda)
    assert not any(map(cuda.is_pinned, arrays_of(resident)))
    assert_identical(snapshot(ours), snapshot(resident))


def test_it_belongs_to_a_group_and_keeps_strides(cuda):
    first, second = make_params(shapes=[(64, 32, 3, 3)] * 2)
    first.data = first.data.contiguous(memory_format=torch.channels_last)
    train(
        optimizer := fused_optim.Adam([{"params": [first], "offload": True}, {"params": [second]}])
    )
    moments = [optimizer.state[param]["exp_avg"] for param in (first, second)]
    assert list(map(cuda.is_pinned, moments)) == [True, False]
    assert moments[0].stride() == first.stride()


def test_large_arrays_pin_their_own_size(cuda):
    train(optimizer := fused_optim.Adam(make_params(shapes=[(2**18 + 1,)]), offload=True))
    assert list(cuda.pinned.values()) == [4 * (2**18 + 1)] * 2
    assert [each.untyped_storage().nbytes() for each in arrays_of(optimizer)] == [2**20 + 4] * 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("saved_offload", [False, True])
def test_loading_goes_straight_to_the_host(kind, saved_offload, cuda):
    dtype, options = KINDS[kind]
    params = make_params(dtype=dtype, shapes=SHAPES)
    train(saved := fused_optim.Adam(params, offload=saved_offload, ema_decay=0.5, **options))
    resumed = fused_optim.Adam(clones(params), **({} if saved_offload else {"offload": True}))
    checkpoint = through_a_file(saved)
    with torch.profiler.profile(profile_memory=True) as profile:
        resumed.load_state_dict(checkpoint)
    # Torch's allocator is where a copy on the parameter's device would come from.
    assert max(event.self_cpu_memory_usage for event in profile.events()) < params[0].numel()
    assert_offloaded(resumed, cuda)
    train(saved, resumed, steps=2)
    assert_identical(snapshot(resumed), snapshot(saved))


def test_loading_converts_and_can_turn_it_off(cuda):
    params = make_params(shapes=SHAPES)
    train(theirs := torch.optim.Adam(params))
    ours = fused_optim.Adam(params, offload=True, state_dtype="int8")
    ours.load_state_dict(theirs.state_dict())
    assert_offloaded(ours, cuda)
    assert ours.state[params[0]]["exp_avg"].dtype == torch.int8
    resident = fused_optim.Adam(params, offload=False)
    resident.load_state_dict(through_a_file(ours))
    assert not any(map(cuda.is_pinned, arrays_of(resident)))
    assert_identical(snapshot(resident), snapshot(ours))


def test_reloading_its_own_state_neither_copies_nor_slows_steps(cuda):
    train(optimizer := fused_optim.Adam(make_params(shapes=SHAPES), offload=True))
    before = dict(cuda.pinned)
    optimizer.load_state_dict(optimizer.state_dict())
    gc.collect()
    cuda.events.clear()
    train(optimizer)
    assert (cuda.pinned, cuda.events) == (before, [])


@pytest.mark.parametrize(
    "read",
    [
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer: optimizer.torch_state_dict(),
        lambda optimizer: optimizer.ema_weights().__enter__(),
        copy.deepcopy,
        pickle.dumps,
    ],
)
def test_the_host_waits_before_it_reads_and_a_step_does_not(read, cuda):
    optimizer = fused_optim.Adam(make_params(shapes=SHAPES), offload=True, **ALL)
    train(optimizer, steps=3)
    assert cuda.events == []
    read(optimizer)
    assert cuda.events[0] == "wait"


def test_a_checkpoint_that_is_still_held_never_shows_half_a_step(cuda):
    train(optimizer := fused_optim.Adam(make_params(shapes=SHAPES), offload=True))
    held = optimizer.state_dict()["state"][0]["exp_avg"]
    cuda.events.clear()
    train(optimizer, steps=2)
    assert cuda.events == ["wait"] * 2
    del held
    train(optimizer)
    assert cuda.events == ["wait"] * 2


def test_memory_is_freed_after_its_last_view_and_after_the_gpu(cuda):
    train(optimizer := fused_optim.Lion(make_params(shapes=SHAPES), offload=True))
    row = arrays_of(optimizer)[0][3]
    expected = row.clone()
    del optimizer
    gc.collect()
    assert cuda.events == []
    assert_identical(row, expected)
    del row
    assert cuda.events == ["wait", "unpin"]


def test_freeing_is_put_off_during_a_capture(cuda):
    train(optimizer := fused_optim.Lion(make_params(shapes=SHAPES), offload=True))
    cuda.capturing = True
    optimizer.state.clear()
    assert cuda.events == []
    cuda.capturing = False
    train(optimizer)
    assert cuda.events == ["wait", "unpin"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_cuda_alone(cuda):
    train(optimizer := fused_optim.Lion(make_params(shapes=SHAPES), offload=True))
    if (child := os.fork()) == 0:
        optimizer.state.clear()
        os._exit(len(cuda.events))
    assert os.waitpid(child, 0)[1] == 0


def test_memory_that_cannot_be_pinned_changes_nothing(cuda):
    before = clones(params := make_params(shapes=SHAPES))
    optimizer = fused_optim.Adam(params, offload=True)
    cuda.pin = mock.Mock(side_effect=RuntimeError("out of memory"))
    with pytest.raises(torch.OutOfMemoryError, match="could not pin 316,800 more bytes"):
        train(optimizer)
    assert not optimizer.state
    assert_identical(params, before)


def shards_are_offloaded(folder):
    def built():
        torch.manual_seed(0)
        model = nn.Linear(264, 601).bfloat16()
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return model, fused_optim.AdamW(model.parameters(), offload=True, **KINDS["master-int8"][1])

    with mock.patch.object(_offload, "cuda", cuda := Recorder()):
        (model, saved), (fresh, resumed) = built(), built()
        model(torch.randn(2, 264).bfloat16()).sum().backward()
        saved.step()
        dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=folder)
        dcp.load(state := get_optimizer_state_dict(fresh, resumed), checkpoint_id=folder)
        set_optimizer_state_dict(fresh, resumed, state)
        for optimizer in (saved, resumed):
            assert_offloaded(optimizer, cuda)
        ours, theirs = (
            [local(x).view(torch.uint8) for x in arrays_of(o)] for o in (saved, resumed)
        )
        assert_identical(ours, theirs)
        del saved, resumed, optimizer, state, ours, theirs
        gc.collect()
        assert not cuda.pinned


@pytest.mark.xdist_group("ranks")
def test_under_fsdp2_and_distributed_checkpoints(tmp_path):
    two_ranks().run(shards_are_offloaded, tmp_path)

"""Long, tangled and concurrent use."""

import copy
import gc
import os
import sys
import threading
import tracemalloc

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch.nn import Parameter

import fused_optim
from cases import CASES, Case
from composed import ALL
from copies import through_a_file
from helpers import (
    assert_identical,
    assert_matches,
    clones,
    make_params,
    params_of,
    seeded,
    set_grads,
    snapshot,
    train,
    twins,
)

shapes = st.lists(st.integers(1, 9), max_size=3).map(tuple)
choices = st.integers(0, 100)
# Rprop's steps jump with a sign, so rounding to fp32 can change them wholly.
SMOOTH = [case for case in CASES if case.has_namesake and case.name != "Rprop"]


def test_any_sequence_of_events_matches_torch(device):
    class Training(RuleBasedStateMachine):
        @initialize(case=st.sampled_from(SMOOTH), shape=shapes)
        def start(self, case, shape):
            torch.manual_seed(0)
            self.case, params = case, make_params(device, torch.float64, [shape])
            self.pair = [case.ours(params), case.oracle(twins(params))]

        def each(self, choice):
            return [
                (optimizer, params_of(optimizer)[choice % len(params_of(optimizer))])
                for optimizer in self.pair
            ]

        @rule(skip=st.sets(st.integers(0, 3)))
        def step(self, skip):
            frozen = {
                index
                for index, param in enumerate(params_of(self.pair[0]))
                if not param.requires_grad
            }
            train(*self.pair, skip=skip | frozen)

        @rule(shape=shapes, lr=st.sampled_from([0.001, 0.03]))
        def add_group(self, shape, lr):
            params = make_params(device, torch.float64, [shape])
            for optimizer, each in zip(self.pair, (params, twins(params)), strict=True):
                optimizer.add_param_group({"params": each, "lr": lr})

        @rule(choice=choices)
        def freeze_or_thaw(self, choice):
            for _, param in self.each(choice):
                param.requires_grad_(not param.requires_grad)

        @rule(choice=choices)
        def replace_storage(self, choice):
            for _, param in self.each(choice):
                param.data = torch.stack([param.data, param.data], -1)[..., 0]

        @rule(choice=choices, forget=st.booleans())
        def replace_state(self, choice, forget):
            for optimizer, param in self.each(choice):
                optimizer.state[param] = {} if forget else copy.deepcopy(optimizer.state[param])

        @rule(choice=choices)
        def change_dtype(self, choice):
            """Only ours: a cast model, and the round trip that casts its state."""
            (ours, param), _ = self.each(choice)
            checkpoint = through_a_file(ours)
            param.grad = None
            param.data = param.data.to(
                torch.float32 if param.dtype == torch.float64 else torch.float64
            )
            ours.load_state_dict(checkpoint)

        @rule(pickled=st.booleans())
        def save_and_load(self, pickled):
            ours = self.pair[0]
            self.pair[0] = (
                copy.deepcopy(ours)
                if pickled
                else self.case.ours([{"params": group["params"]} for group in ours.param_groups])
            )
            if not pickled:
                self.pair[0].load_state_dict(through_a_file(ours))

        @invariant()
        def agree(self):
            assert_matches(*self.pair, rtol=2e-4, atol=2e-4)

    run_state_machine_as_test(
        Training, settings=settings(seeded, max_examples=25, stateful_step_count=25)
    )


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("stages", [{}, ALL], ids=["plain", "stages"])
def test_100_000_steps_leak_nothing(stages):
    optimizer = fused_optim.AdamW(
        params := make_params(shapes=[(5, 3), (9,)]), lr=torch.tensor(1e-3), **stages
    )
    train(optimizer, steps=100)

    def counts():
        gc.collect()
        tensors = [
            tensor
            for param in params
            for tensor in (param, param.grad, *optimizer.state[param].values())
        ]
        return [
            (sys.getrefcount(tensor), tensor._use_count()) for tensor in tensors
        ], sys.getrefcount(optimizer.param_groups[0])

    before, resident = counts(), resident_bytes()
    tracemalloc.start()
    for _ in range(100_000):
        optimizer.step()
    traced = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert counts() == before
    assert traced < 20_000
    assert resident_bytes() - resident < 2**20  # the smallest allocation in each step would be 3 MB


def test_optimizers_in_several_threads():
    """Large enough that each step releases the interpreter."""
    params = make_params(shapes=[(600_000,), (33, 7)])
    cases = [Case("AdamW", ALL), Case("LAMB"), Case("SGD", {"momentum": 0.9}), Case("Adafactor")]
    together, alone = ([case.ours(clones(params)) for case in cases] for _ in range(2))
    set_grads(*map(params_of, together + alone))

    def work(optimizer):
        for _ in range(10):
            optimizer.step()

    threads = [threading.Thread(target=work, args=(optimizer,)) for optimizer in together]
    for thread in threads:
        thread.start()
    for thread, optimizer in zip(threads, alone, strict=True):
        work(optimizer)
        thread.join()
    assert_identical(list(map(snapshot, together)), list(map(snapshot, alone)))


def test_gradient_dropped_by_another_thread_during_a_step():
    param = Parameter(torch.zeros(10_000_000))  # large enough that freeing it unmaps it
    optimizer, done = fused_optim.SGD([param], lr=1), threading.Event()

    def meddle():
        while not done.is_set():
            param.grad = torch.ones_like(param)

    param.grad = torch.ones_like(param)
    (thread := threading.Thread(target=meddle)).start()
    for _ in range(20):
        optimizer.step()
    done.set()
    thread.join()
    assert (param == -20).all()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("optim", [fused_optim, torch.optim], ids=lambda module: module.__name__)
def test_hogwild_after_a_fork(optim):
    """Each child writes its own rows, so that the result does not depend on their timing."""
    table = Parameter(torch.zeros(4, 50_000)).share_memory_()
    optimizer = optim.Adagrad([table], lr=1)
    optimizer.share_memory()
    table.grad = torch.zeros_like(table)
    optimizer.step()

    def work(grad):
        torch.set_num_threads(1)  # as with torch: an OpenMP pool does not survive a fork
        table.grad = grad
        for _ in range(4):
            optimizer.step()

    # Made here, since torch's constructor cannot run in a fork of a process that has used CUDA.
    grads = [
        torch.sparse_coo_tensor([[row]], torch.ones(1, 50_000), table.shape, check_invariants=True)
        for row in (1, 3)
    ]
    children = [
        torch.multiprocessing.get_context("fork").Process(target=work, args=(grad,), daemon=True)
        for grad in grads
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    moved = -sum(count**-0.5 for count in range(1, 5))
    assert table[:, -1].tolist() == pytest.approx([0, moved, 0, moved])
    assert optimizer.state[table]["sum"][:, 0].tolist() == [0, 4, 0, 4]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad(set_to_none):
    optimizer = fused_optim.SGD(params := make_params(shapes=[(3,), (2, 2), (4,), (2,)]))
    set_grads(params, skip=(2,))
    params[1].grad = params[1].grad.to_sparse()
    params[3].grad = params[3] * 2  # as after create_graph=True
    optimizer.zero_grad(set_to_none)
    grads = [param.grad for param in params if param.grad is not None]
    assert len(grads) == (0 if set_to_none else 3)
    assert not any(grad.requires_grad or grad.to_dense().any() for grad in grads)

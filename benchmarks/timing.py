"""Interleaved timing: contenders take turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

TURN_SECONDS = 0.01


class Time(NamedTuple):
    """Median seconds per call."""

    wall: float
    host: float  # until the call returns
    device: float | None  # that the GPU spends in kernels


def _turn(call: Callable[[], object], calls: int, device: str) -> tuple[float, float]:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    queued = time.perf_counter()
    wait()
    return (time.perf_counter() - start) / calls, (queued - start) / calls


def _kernel_seconds(call: Callable[[], object], host_seconds: float) -> float:
    """The call is queued while the GPU is kept busy, so its kernels then run back to back."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int((2 * host_seconds + 1e-3) * 2e9))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def race(
    contenders: Mapping[str, Callable[[], object]], device: str, rounds: int
) -> dict[str, Time]:
    calls = {}
    for name, call in contenders.items():
        _turn(call, 2, device)  # makes state, and compiles
        calls[name] = max(1, round(TURN_SECONDS / _turn(call, 1, device)[0]))
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            turns[name].append(_turn(call, calls[name], device))
    return {
        name: Time(
            statistics.median(wall for wall, _ in turns[name]),
            statistics.median(host for _, host in turns[name]),
            None
            if device == "cpu"
            else statistics.median(_kernel_seconds(call, turns[name][-1][1]) for _ in range(5)),
        )
        for name, call in contenders.items()
    }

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


def _kernel_seconds(call: Callable[[], object], calls: int = 5) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _turn(call, calls, "cuda")
    kernels = [
        event
        for event in profile.events() or ()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    return float(sum(event.device_time_total for event in kernels)) / calls / 1e6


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
            None if device == "cpu" else _kernel_seconds(call),
        )
        for name, call in contenders.items()
    }

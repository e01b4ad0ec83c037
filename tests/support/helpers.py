"""Makes parameters and gradients, and compares optimizers."""

import copy

import torch
from hypothesis import HealthCheck, settings
from torch.testing import assert_close

# Tails, whole vectors, an empty tensor, a scalar, and more than one tile.
SHAPES = [(3, 5), (64,), (0,), (), (2, 3, 11), (17, 67), (4, 3, 1, 1)]
# Those have no int8 state, and these do.
BLOCK_SHAPES = [(3, 8), (0, 8), (2, 3, 8), (17, 72), (5, 4, 3, 2)]
HALVES = [torch.bfloat16, torch.float16]


seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)


def make_params(device="cpu", dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(device)) for shape in shapes]


def widened(tensor):
    return (
        tensor.detach()
        .to("cpu", torch.complex128 if tensor.is_complex() else torch.float64, copy=True)
        .contiguous()
    )


def twins(params, convert=widened):
    """Copies for the oracle."""
    return [torch.nn.Parameter(convert(param)) for param in params]


def clones(params):
    return twins(params, lambda param: param.detach().clone())


def set_grads(params, *others, scale=1.0, skip=()):
    """Gives the same random gradients to each list of parameters."""
    for index, param in enumerate(params):
        grad = torch.randn(param.shape, dtype=param.dtype) * scale
        for each in (params, *others):
            each[index].grad = None if index in skip else grad.to(each[index], copy=True)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(*optimizers, steps=1, **options):
    for _ in range(steps):
        set_grads(*map(params_of, optimizers), **options)
        for optimizer in optimizers:
            optimizer.step()


def tolerance(dtype):
    return (
        {"rtol": 1e-10, "atol": 1e-11}
        if dtype.to_real() == torch.float64
        else {"rtol": 2e-5, "atol": 2e-5}
    )


def as_reals(tensor):
    tensor = widened(torch.as_tensor(tensor))
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def assert_matches(ours, oracle, **limits):
    """Parameters, and every state entry that the oracle has."""
    for index, (param, twin) in enumerate(zip(params_of(ours), params_of(oracle), strict=True)):
        expected = {"param": twin, **oracle.state.get(twin, {})}
        actual = {"param": param, **ours.state.get(param, {})}
        for key, value in expected.items():
            assert_close(
                as_reals(actual[key]),
                as_reals(value),
                **(limits or tolerance(param.dtype)),
                msg=lambda text, where=(key, index): f"{where}: {text}",
            )


def snapshot(optimizer):
    taken = copy.deepcopy(
        {
            "params": [param.detach() for param in params_of(optimizer)],
            "state": optimizer.state_dict()["state"],
        }
    )
    for state in taken["state"].values():
        if getattr(state.get("master_weight"), "dtype", None) == torch.bfloat16:
            state["master_weight"] = state["master_weight"].view(torch.int16)  # some are NaNs
    return taken


def assert_identical(a, b):
    assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def ulp(values, dtype):
    info = torch.finfo(dtype)
    return info.eps * 2 ** values.abs().clamp(min=info.tiny).log2().floor()


def assert_within_one_ulp(actual, expected, name=""):
    """In the dtype of `actual`, beyond what its fp32 arithmetic loses to cancellation."""
    error = (as_reals(actual) - as_reals(expected)).abs()
    allowed = ulp(as_reals(expected), actual.dtype) + 5e-6 * as_reals(expected).abs().clamp(min=1)
    assert (error <= allowed).all(), f"{name}: {(error / allowed).max():.2f} ulp"


def largest_allocation(call):
    """In bytes, from torch's CPU allocator."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        call()
    return max(event.nbytes() for event in profile.profiler.kineto_results.events())

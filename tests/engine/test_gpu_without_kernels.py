"""A CUDA tensor that the library has no kernels for, as on ROCm or in a build without CUDA.

That is so of every CUDA tensor on a machine without a driver. These ones lie in host memory.
"""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fused_optim
from fused_optim import _fallback
from fused_optim._native import _C
from fused_optim.functional import FunctionalSGD

GPU = torch.device("cuda", 0)
pytestmark = pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available() or not _C.why_no_kernels(GPU),
    reason="needs a CUDA build of torch, and no driver",
)


class OnHost(TorchDispatchMode):
    """Runs torch's operations on those tensors where their memory is."""

    def __init__(self):
        super().__init__()
        self.behind = {}

    def ones(self):
        host = torch.ones(4)
        self.behind[host.data_ptr()] = host
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), GPU, host.nbytes)
        form = {"size": [4], "stride": [1], "storage_offset": 0, "dtype": host.dtype, "device": GPU}
        return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(form, storage)

    def parameter(self):
        param = self.ones()
        param.grad = self.ones()
        return param, self.behind[param.data_ptr()]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        hosts = tree_map_only(torch.Tensor, lambda t: self.behind.get(t.data_ptr(), t), args)
        kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs or {})
        result = func(*hosts, **kwargs)
        return args[0] if func._schema.is_mutable and result is not None else result


def test_a_namesake_runs_torchs_code_after_one_warning():
    _fallback._warn_once.cache_clear()
    mode = OnHost()
    (param, values), on_cpu = mode.parameter(), torch.ones(4)
    on_cpu.grad = torch.ones(4)
    with warnings.catch_warnings(record=True) as caught, mode:
        warnings.simplefilter("always")
        for _ in range(2):
            optimizer = fused_optim.SGD([param, on_cpu], lr=0.125)
            optimizer.step()
            optimizer.step()
    assert values.tolist() == on_cpu.tolist() == [0.5] * 4
    (warning,) = caught
    assert ("driver" if _C.cuda_architectures else "built without CUDA") in str(warning.message)


@pytest.mark.parametrize(
    "make", [fused_optim.Lion, lambda params: fused_optim.SGD(params, max_grad_norm=1.0)]
)
def test_what_torch_lacks_is_refused_with_the_reason(make):
    mode = OnHost()
    param, values = mode.parameter()
    with pytest.raises(RuntimeError, match="needs torch's own code") as caught:
        make([param]).step()
    assert _C.why_no_kernels(GPU) in str(caught.value)
    assert values.tolist() == [1] * 4


def test_clip_grad_norm_runs_torchs_code(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)  # it moves the norms to the GPU
    mode = OnHost()
    param, _ = mode.parameter()
    with mode:
        norm = fused_optim.clip_grad_norm_([param], 1.0, foreach=False)
    assert norm == 2
    assert mode.behind[param.grad.data_ptr()].tolist() == pytest.approx([0.5] * 4)


def test_keras_keeps_such_variables_from_the_kernels():
    tensors = pytest.importorskip("fused_optim.keras._tensors")
    assert tensors.engine_takes([torch.ones(4)])
    assert not tensors.engine_takes([torch.ones(4), OnHost().ones()])


def test_a_functional_optimizer_says_what_to_use_instead():
    param, values = OnHost().parameter()
    with pytest.raises(RuntimeError, match=r"no kernels for cuda:0.*same name in torch\.optim"):
        FunctionalSGD([param]).step([param.grad])
    assert values.tolist() == [1] * 4

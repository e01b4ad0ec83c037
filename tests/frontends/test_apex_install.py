"""`install()`, by itself and under an unedited megatron-core."""

import importlib.util
import subprocess
import sys

import pytest

from fused_optim import apex
from tools.native_build import ROOT


@pytest.fixture(autouse=True)
def _uninstalled_afterwards():
    yield
    for name in [name for name in sys.modules if name.split(".")[0] in ("apex", "amp_C")]:
        del sys.modules[name]


def test_apexs_imports_give_ours():
    for _ in range(2):
        apex.install()
    import amp_C
    import apex.optimizers as optimizers
    from apex.multi_tensor_apply import multi_tensor_applier
    from apex.optimizers.fused_lamb import FusedLAMB

    assert (optimizers.FusedAdam, FusedLAMB) == (apex.FusedAdam, apex.FusedLAMB)
    assert multi_tensor_applier is apex.multi_tensor_applier
    assert amp_C.multi_tensor_adam is apex.amp_C.multi_tensor_adam
    assert importlib.util.find_spec("apex") is not None


@pytest.mark.parametrize(
    "line",
    [
        "from apex import amp",
        "import apex.contrib.nccl_allocator",
        "from apex.normalization import FusedRMSNorm",
        "from amp_C import multi_tensor_lamb_stage1_cuda",
    ],
)
def test_what_we_lack_is_the_import_error_that_callers_catch(line):
    apex.install()
    with pytest.raises(ImportError):
        exec(line)


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("name", ["apex", "amp_C"])
def test_a_real_one_is_not_hidden(name, imported, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        importlib.import_module(name)
    with pytest.raises(RuntimeError, match=f"real {name}, from .*{name}.py"):
        apex.install()
    assert "apex.optimizers" not in sys.modules


@pytest.mark.slow
def test_megatron_steps_and_clips_with_ours(tmp_path):
    if not importlib.util.find_spec("megatron"):
        pytest.skip("needs megatron-core")
    program = ROOT / "tests/support/megatron_program.py"
    done = subprocess.run(
        [sys.executable, program, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr

"""Real installs into new environments outside the checkout. pip needs to reach an index."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from tools.native_build import ROOT, find_nvcc

pytestmark = pytest.mark.xdist_group("install")

OTHER_TORCH = "2.14.1" if torch.__version__.startswith("2.13.") else "2.13.0"
TRAIN = """
import sys, torch, fused_optim
assert fused_optim.__file__.startswith(sys.prefix) or sys.argv[1:] == ["editable"]
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 1), torch.randn(32, 4)
optimizer = fused_optim.AdamW(model.parameters(), lr=0.1)
for _ in range(200):
    optimizer.zero_grad()
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
assert loss < 1e-2, loss
"""


class Environment:
    """A new virtual environment. It borrows the tests' own torch, unless it is to be bare."""

    def __init__(self, folder, bare=False):
        venv.create(folder, symlinks=True, with_pip=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")
        if not bare:
            (self.site / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.variables = os.environ | {"CUDA_HOME": "/nonexistent", "OMP_NUM_THREADS": "1"}
        self.variables.pop("PYTHONPATH", None)

    def run(self, *arguments, cwd=None, fails=False):
        result = subprocess.run(
            [self.python, *arguments],
            cwd=cwd or self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode != 0) == fails, result.stdout
        return result.stdout

    def pip(self, *arguments, **options):
        return self.run("-m", "pip", *arguments, **options)

    def install(self, *arguments, **options):
        """Installs fused_optim, and no torch: neither to run with nor to build against."""
        log = self.pip("install", "--verbose", *arguments, **options)
        installed = " ".join(re.findall(r"Successfully installed.*", log))
        assert re.search(r" fused.optim-", installed)
        assert " torch-" not in installed

    def trains(self, *arguments):
        self.run("-c", TRAIN, *arguments)

    def fake_torch(self, version):
        """Enough of a torch for the build to find."""
        (self.site / "torch").mkdir()
        (self.site / "torch/__init__.py").touch()
        (self.site / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = None\n")

    def mending_command(self, version="2.99.0"):
        """The arguments to Python that the import error gives if torch has that version."""
        error = self.run(
            "-c", f"import torch; torch.__version__ = {version!r}; import fused_optim", fails=True
        )
        return self.command_in(error, version)

    def command_in(self, error, version):
        assert f"built for torch {torch.__version__}, but this is torch {version}" in error
        python, *arguments = shlex.split(error.splitlines()[-1])
        assert python == str(self.python)
        return arguments


def git(*arguments, cwd):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=cwd, text=True)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def clone(tmp_path):
    """The working tree, without what was built in it."""
    folder = tmp_path / "clone"
    for name in git("ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


@pytest.fixture
def sdist(clone):
    subprocess.run([sys.executable, "-m", "build", "--sdist", "-n"], cwd=clone, check=True)
    (archive,) = clone.glob("dist/*.tar.gz")
    return archive


def test_sdist(environment, sdist):
    """With a CUDA build of torch, this is also the build that finds no nvcc."""
    environment.install(sdist)
    environment.trains()
    about = environment.run("-m", "fused_optim")
    assert f"built against {torch.__version__}" in about
    assert "built without CUDA" in about

    package = environment.site / "fused_optim"
    assert (package / "py.typed").exists()
    assert (package / "_C.pyi").exists()
    assert str(package / "include") in about
    subprocess.run(
        ["gcc", "-fsyntax-only", f"-I{package / 'include'}", "-xc", "-"],
        input=b"#include <fused_optim/fused_optim.h>\nfo_job job;",
        check=True,
    )

    # With its ELF header gone the library cannot load, so the error must come before any attempt.
    (library,) = package.glob("_C*.so")
    library.write_bytes(library.read_bytes()[4:])
    assert environment.mending_command()[-1] == sdist.as_uri()


def test_checkout_that_was_not_built(environment, clone):
    environment.variables["PYTHONPATH"] = str(clone / "optim")
    error = environment.run("-c", "import fused_optim", fails=True)
    assert "has not been built" in error
    assert shlex.split(error.splitlines()[-1])[-2:] == ["--editable", str(clone)]


def test_old_torch_is_refused_and_not_replaced(tmp_path, clone):
    environment = Environment(tmp_path / "environment", bare=True)
    environment.fake_torch("2.9.1+cpu")
    log = environment.pip("install", "--no-deps", clone, fails=True)
    assert "this environment has torch 2.9.1+cpu" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "requires"), [(None, ["torch>=2.11"]), ("2.15.0.dev20270101+cu130", [])]
)
def test_build_asks_for_torch_only_if_there_is_none(tmp_path, version, requires):
    environment = Environment(tmp_path / "environment", bare=True)
    environment.pip("install", "setuptools>=77", "packaging")
    if version:
        environment.fake_torch(version)
    ask = "import tools.build_backend as b; print(b.get_requires_for_build_wheel())"
    assert environment.run("-c", ask, cwd=ROOT).strip() == str(requires)


@pytest.mark.slow
def test_clone_then_another_torch(environment, clone):
    environment.pip("install", "--upgrade", "pip")
    environment.install(".", cwd=clone)
    environment.trains()

    environment.pip("install", "--no-compile", f"torch=={OTHER_TORCH}")
    error = environment.run("-c", "import fused_optim", fails=True)
    environment.run(*environment.command_in(error, OTHER_TORCH))
    environment.trains()

    environment.pip("uninstall", "--yes", "fused_optim")
    environment.install(".", cwd=clone)
    assert f"built against {OTHER_TORCH}" in environment.run("-m", "fused_optim")


@pytest.mark.slow
def test_git_url(environment, clone):
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        git(*command, cwd=clone)
    url = f"git+{clone.as_uri()}"
    environment.install(url)
    environment.trains()
    commit = git("rev-parse", "HEAD", cwd=clone).strip()
    assert environment.mending_command()[-1] == f"{url}@{commit}"


@pytest.mark.slow
def test_wheel_from_sdist(environment, sdist, tmp_path):
    Environment(tmp_path / "builder").pip("wheel", "--no-deps", sdist, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    environment.install(wheel)
    environment.trains()
    assert environment.mending_command()[-1] == "PATH_OR_GIT_URL_OF_THE_SOURCE"


@pytest.mark.slow
def test_no_build_isolation_then_editable(environment, clone):
    environment.pip("install", "--ignore-installed", "--upgrade", "setuptools>=77", "ninja")
    environment.install("--no-build-isolation", clone)
    environment.trains()

    environment.install("--editable", clone)
    environment.trains("editable")
    assert environment.mending_command()[-2:] == ["--editable", str(clone)]


@pytest.mark.slow
@pytest.mark.skipif(not (torch.version.cuda and find_nvcc()), reason="needs nvcc and a CUDA torch")
def test_cuda_torch_gets_cuda_kernels(environment, clone):
    environment.variables["CUDA_HOME"] = str(Path(find_nvcc()).parents[1])
    environment.variables["TORCH_CUDA_ARCH_LIST"] = "9.0"
    environment.install(clone)
    environment.trains()
    assert "CUDA architectures  9.0" in environment.run("-m", "fused_optim")

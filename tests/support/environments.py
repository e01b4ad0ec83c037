"""New virtual environments, and copies of the source to install into them."""

import os
import re
import shlex
import shutil
import site
import subprocess
import venv

from fused_optim._native import _C
from tools.native_build import BUILD, ROOT

TRAIN = """
import sys, torch, fused_optim
assert fused_optim.__file__.startswith(sys.argv[1]), fused_optim.__file__
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 1), torch.randn(32, 4)
optimizer = fused_optim.AdamW(model.parameters(), lr=0.1, max_grad_norm=10)
for _ in range(200):
    optimizer.zero_grad()
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
assert loss < 1e-2, loss
import fused_optim.__main__
"""
# With these, a build in the checkout finds all that `make build` compiled up to date.
AS_BUILT = (
    {"TORCH_CUDA_ARCH_LIST": _C.cuda_architectures}
    if _C.cuda_architectures
    else {"CUDA_HOME": os.devnull}
)


class Environment:
    """A new virtual environment. It borrows the tests' own torch, unless it is to be bare."""

    def __init__(self, folder, bare=False):
        venv.create(folder, symlinks=True, with_pip=bare)
        self.folder, self.python = folder, folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")
        if not bare:
            (self.site / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        self.variables = os.environ | AS_BUILT | {"OMP_NUM_THREADS": "1"}
        for name in ("PYTHONPATH", "VIRTUAL_ENV"):
            self.variables.pop(name, None)

    def call(self, *command, cwd=None, fails=False, **variables):
        result = subprocess.run(
            command,
            cwd=cwd or self.folder.parent,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode != 0) == fails, result.stdout
        return result.stdout

    def run(self, *arguments, **options):
        return self.call(self.python, *arguments, **options)

    def pip(self, *arguments, **options):
        return self.run("-m", "pip", *arguments, **options)

    def install(self, *arguments, **options):
        """Installs fused_optim, and no torch: neither to run with nor to build against."""
        log = self.pip("install", "--verbose", *arguments, **options)
        installed = " ".join(re.findall(r"Successfully installed.*", log))
        assert re.search(r" fused.optim-", installed)
        assert " torch-" not in installed
        return installed

    def trains(self, within=None, **options):
        """Gives what `python -m fused_optim` prints, after anything that the import did."""
        return self.run("-c", TRAIN, within or self.folder, **options)

    def without_compilers(self):
        return {"PATH": str(self.folder / "bin"), "CC": "gcc", "CXX": "g++"}

    def hide_toolkit(self):
        self.variables |= {"CUDA_HOME": str(self.folder), "TORCH_CUDA_ARCH_LIST": "9.0"}

    def reuse_cpu_kernels(self):
        """They are most of a build's time, and the checkout has them from the same sources."""
        (script := self.folder / "cc").write_text(
            "#!/bin/sh\nfor out; do :; done\ncase $out in\n"
            f"csrc_cpu_kernels*) cp {shlex.quote(str(BUILD))}/$out . && echo $out: >$out.d;;\n"
            f'*) exec {self.variables.get("CC", "gcc")} "$@";;\nesac\n'
        )
        script.chmod(0o755)
        self.variables["CC"] = str(script)


def fake_torch(site_packages, version, cuda=None):
    """Enough of a torch for the build to find."""
    (root := site_packages / "torch").mkdir(parents=True)
    (root / "__init__.py").touch()
    (root / "version.py").write_text(
        f"__version__ = {version!r}\ncuda = {cuda!r}\ngit_version = '0123456789'\n"
    )
    return root


def git(*arguments, cwd):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=cwd, text=True)


def copy_source(folder):
    """The working tree, without what was built in it."""
    for name in git("ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder

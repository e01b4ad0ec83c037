"""Real installs into new environments outside the checkout. pip and uv need to reach an index.

Builds share what `make build` compiled, where that leaves the install itself as it is.
"""

import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from uv import find_uv_bin

from environments import AS_BUILT, Environment, copy_source, fake_torch, git
from fused_optim._native import _C
from tools.native_build import ROOT

pytestmark = pytest.mark.xdist_group("install")

TORCH = torch.__version__.split("+")[0]
OTHER_TORCH = "2.14.1" if TORCH == "2.13.0" else "2.13.0"
COMPILING = "compiling its glue"
C_PROGRAM = """
#include <stdio.h>
#include <fused_optim/fused_optim.h>
int main(void) {
    puts(fo_rules[fo_find_rule("adam")]->name);
    return fo_cpu_backend("portable") == NULL;
}
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed") / "environment")
    environment.install(ROOT)
    return environment


@pytest.fixture
def without_glue(installed, tmp_path):
    """As under a torch that the install was not made for."""
    environment = Environment(tmp_path / "environment")
    shutil.copytree(installed.site, environment.site, dirs_exist_ok=True)
    (glue,) = environment.site.glob("fused_optim/glue/*")
    glue.rename(glue.with_name("torch-2.0.0"))
    environment.variables["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    return environment


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def git_url(source):
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        git(*command, cwd=source)
    return f"git+{source.as_uri()}@{git('rev-parse', 'HEAD', cwd=source).strip()}"


@pytest.fixture(scope="module")
def wheel(installed, tmp_path_factory):
    out = tmp_path_factory.mktemp("wheel")
    make = [sys.executable, "-m", "tools.make_wheel", TORCH, OTHER_TORCH, f"--out={out}"]
    installed.call(*make, cwd=ROOT, **AS_BUILT)
    (built,) = out.iterdir()
    return built


def reinstall_command(about):
    return shlex.split(about.split("to reinstall")[1].splitlines()[0])


def test_pip_install_of_a_clone(installed):
    about = installed.trains(**installed.without_compilers())
    assert COMPILING not in about
    assert f"CUDA architectures  {_C.cuda_architectures or 'none'}" in about
    assert reinstall_command(about)[-1] == ROOT.as_uri()
    package = installed.site / "fused_optim"
    assert (package / "py.typed").exists()
    assert (package / "_C.pyi").exists()
    assert str(package / "include") in about


def test_the_library_serves_a_c_program_without_torch(installed, tmp_path):
    package, program = installed.site / "fused_optim", tmp_path / "program"
    flags = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib"]
    build = ["gcc", "-xc", "-", *flags, "-lfused_optim", "-o", program]
    subprocess.run(build, input=C_PROGRAM, text=True, check=True)
    assert installed.call(program) == "adam\n"
    assert "torch" not in installed.call("ldd", program).replace(str(tmp_path), "")
    exported = installed.call("nm", "-D", "--defined-only", "-j", package / "lib/libfused_optim.so")
    api = "".join(header.read_text() for header in package.glob("include/*/*.h"))
    assert "fo_step" in exported.split()
    assert [name for name in exported.split() if name not in api] == []


def test_the_package_has_all_that_its_glue_includes(installed):
    package = installed.site / "fused_optim"
    sources = list(package.glob("csrc/torch/*.cpp"))
    assert len(sources) == len(list(ROOT.glob("csrc/torch/*.cpp")))
    # -MG lists a header that it cannot find as it was written.
    paths = [f"-I{package}/include", f"-I{package}/csrc"]
    included = installed.call("g++", "-std=c++20", "-MM", "-MG", *paths, *sources).split()
    ours = [name for name in included if not name.startswith("/") and name.endswith(".h")]
    assert [
        n for n in ours if (ROOT / "csrc" / n).exists() or (ROOT / "include" / n).exists()
    ] == []


def test_another_torch_and_no_compiler(without_glue):
    error = without_glue.trains(fails=True, **without_glue.without_compilers())
    assert f"no glue for torch {torch.__version__} (it came with torch-2.0.0)" in error
    assert "there is no g++" in error
    assert error.split()[-3:] == [str(without_glue.python), "-m", "fused_optim_rebuild"]


def test_a_failed_rebuild_leaves_nothing_to_load(without_glue):
    error = without_glue.run("-m", "fused_optim_rebuild", fails=True, CXX="g++ -no-such-option")
    assert "unrecognized command-line option" in error
    assert list(without_glue.site.glob(".fused_optim_cache/**/*.so")) == []


def test_checkout_that_was_not_built(installed, source):
    error = installed.trains(fails=True, PYTHONPATH=str(source / "optim"))
    assert "have not been built" in error
    assert shlex.split(error.splitlines()[-1])[-2:] == ["--editable", str(source)]


@pytest.mark.slow
def test_old_torch_is_refused_and_not_replaced(tmp_path, source):
    environment = Environment(tmp_path / "environment", bare=True)
    fake_torch(environment.site, "2.9.1+cpu")
    log = environment.pip("install", "--no-deps", source, fails=True)
    assert "this environment has torch 2.9.1+cpu" in log


@pytest.mark.slow
def test_ranks_that_start_under_another_torch_compile_the_glue_once(without_glue, tmp_path):
    """With a file in its way, the environment's own cache cannot be written, even by root."""
    (without_glue.site / ".fused_optim_cache").touch()
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(lambda _: without_glue.trains(), range(2)))
    assert sum(COMPILING in log for log in logs) == 1
    assert str(tmp_path / "cache") in without_glue.trains(**without_glue.without_compilers())

    with open(without_glue.site / "fused_optim/include/fused_optim/step.h", "a") as header:
        header.write("/* as after an upgrade */\n")
    assert "no glue" in without_glue.trains(fails=True, **without_glue.without_compilers())


@pytest.mark.slow
def test_one_wheel_trains_under_two_releases_without_a_compiler(wheel, tmp_path):
    assert "manylinux" in wheel.name
    assert sum(name.endswith(".so") for name in zipfile.ZipFile(wheel).namelist()) == 3
    own, other = Environment(tmp_path / "own"), Environment(tmp_path / "other", bare=True)
    other.pip("install", "--no-compile", f"torch=={OTHER_TORCH}")
    for environment, release in ((own, TORCH), (other, OTHER_TORCH)):
        environment.install(wheel, **environment.without_compilers())
        assert f"glue/torch-{release}/" in environment.trains(**environment.without_compilers())


@pytest.mark.slow
@pytest.mark.skipif((torch.version.cuda or "") < "13", reason="needs a torch for CUDA 13")
def test_pip_gets_cuda_kernels_from_a_git_url_without_a_toolkit(git_url, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.hide_toolkit()
    environment.reuse_cpu_kernels()
    assert "nvidia-cuda-nvcc" in environment.install("--no-cache-dir", git_url)
    about = environment.trains(**environment.without_compilers())
    assert f"CUDA architectures  9.0 (built with CUDA {torch.version.cuda})" in about
    assert reinstall_command(about)[-1] == git_url


def uv_installs(requirement, tmp_path):
    """`uv pip install` beside a torch, and then `uv add` along with one."""
    uv = find_uv_bin()
    for name in ("pip", "add"):
        environment = Environment(tmp_path / name / ".venv")
        (environment.site / "borrowed.pth").unlink()
        environment.hide_toolkit()
        environment.reuse_cpu_kernels()
        if name == "pip":
            environment.call(uv, "pip", "install", f"torch=={TORCH}")
            environment.call(uv, "pip", "install", requirement)
        else:
            environment.call(uv, "init", "--bare", "--python", environment.python)
            environment.call(uv, "add", f"torch=={TORCH}", requirement)
        yield environment


@pytest.mark.slow
def test_uv_installs_the_wheel(wheel, tmp_path):
    for environment in uv_installs(wheel, tmp_path):
        assert f"glue/torch-{TORCH}/" in environment.trains(**environment.without_compilers())


@pytest.mark.slow
def test_uv_gets_cuda_kernels_from_a_git_url_without_a_toolkit(git_url, tmp_path):
    installs = uv_installs(git_url, tmp_path)
    by_pip = next(installs)
    by_pip.run("-m", "fused_optim_rebuild")
    for about in (by_pip.trains(**by_pip.without_compilers()), next(installs).trains()):
        assert "CUDA architectures  9.0 (built with CUDA 13.0)" in about
        assert reinstall_command(about)[:3] == ["uv", "pip", "install"]


@pytest.mark.slow
def test_sdist_without_isolation_then_editable(source, tmp_path):
    build = [sys.executable, "-m", "build", "--sdist", "-n", "-o", tmp_path, source]
    subprocess.run(build, check=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    environment = Environment(tmp_path / "environment")
    environment.variables["CUDA_HOME"] = "/dev/null"
    environment.reuse_cpu_kernels()

    environment.install("--no-build-isolation", "--no-index", unpacked)
    assert "built without CUDA, as" in environment.trains(**environment.without_compilers())
    environment.install("--editable", unpacked)
    about = environment.trains(within=unpacked, **environment.without_compilers())
    assert reinstall_command(about)[-2:] == ["--editable", str(unpacked)]

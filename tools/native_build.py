"""Describes the native build to ninja: C as C, CUDA with nvcc, and only the glue against torch."""

import json
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LAYOUTS = ("f32", "bf16", "f16", "bf16plus", "mixed", "f64")
ISA_FLAGS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
        "avx2": ["-mavx2", "-mf16c"],
    },
    "aarch64": {"neon": []},
}
INCLUDES = [f"-I{ROOT / 'include'}", f"-I{ROOT / 'csrc'}"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-missing-field-initializers"]
# Without contraction into FMA, every layout, instruction set and GPU rounds alike.
C_FLAGS = [
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    *WARNINGS,
    *INCLUDES,
]
NVCC_FLAGS = ["-std=c++17", "-O3", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden", *INCLUDES]


@dataclass
class Build:
    """A ninja file in the making. Rebuilds follow changed headers and changed flags."""

    folder: Path
    cc: list[str] = field(default_factory=lambda: shlex.split(os.environ.get("CC", "gcc")))
    c_flags: list[str] = field(default_factory=list)
    _steps: list[tuple[str, list[str], list[str]]] = field(default_factory=list)

    def compile(self, command: list[str], source: str, variant: str = "") -> str:
        output = source.replace("/", "_") + variant + ".o"
        path = str(ROOT / source)
        self._steps.append((output, [path], [*command, "-MMD", "-MF", f"{output}.d", "-c", path]))
        return output

    def c(self, source: str, *flags: str, variant: str = "") -> str:
        return self.compile([*self.cc, *C_FLAGS, *self.c_flags, *flags], source, variant)

    def link(self, command: list[str], output: str, objects: list[str], *libraries: str) -> Path:
        self._steps.append((output, objects, [*command, *objects, *libraries]))
        return self.folder / output

    def run(self, quiet: bool = False) -> None:
        def escaped(path: str) -> str:
            return re.sub(r"([$ :])", r"$\1", path)

        lines = ["rule run", "  command = $line", "  description = $out"]
        commands = []
        for output, inputs, command in self._steps:
            lines.append(f"build {output}: run {' '.join(map(escaped, inputs))}")
            lines.append("  line = " + shlex.join([*command, "-o", output]).replace("$", "$$"))
            if output.endswith(".o"):
                lines.append(f"  depfile = {output}.d")
                commands.append(
                    {"directory": str(self.folder), "file": inputs[0], "arguments": command}
                )
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text("\n".join(lines) + "\n")
        (self.folder / "compile_commands.json").write_text(json.dumps(commands, indent=1))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        subprocess.run(
            ["ninja", "-j", jobs, *["--quiet"] * quiet],
            cwd=self.folder,
            env={**os.environ, "PATH": path},
            check=True,
        )


def core_objects(build: Build) -> list[str]:
    return [build.c(f"csrc/core/{name}.c") for name in ("job", "schedule", "registry")]


def step_objects(build: Build, *flags: str) -> list[str]:
    """A caller's services may leave a step by a C++ exception."""
    sources = sorted((ROOT / "csrc/step").glob("*.c"))
    return [build.c(f"csrc/step/{source.name}", "-fexceptions", *flags) for source in sources]


def cpu_objects(build: Build, machine: str = platform.machine()) -> list[str]:
    objects = [build.c("csrc/cpu/backend.c"), build.c("csrc/cpu/tiles.c", "-O3")]
    for isa, flags in {**ISA_FLAGS.get(machine, {}), "portable": []}.items():
        for layout in LAYOUTS:
            defines = [f"-DFO_ISA={isa}", f"-DFO_ISA_{isa.upper()}", f"-DFO_LAYOUT={layout}"]
            objects.append(
                build.c("csrc/cpu/kernels.c", *flags, *defines, variant=f".{isa}.{layout}")
            )
    return objects


def find_nvcc() -> str | None:
    """The one in CUDA_HOME if that is set, else the one on PATH or in the usual place."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def _toolkit_folder(nvcc: str) -> Path:
    """Asks nvcc, since the command on PATH may be a wrapper that lives elsewhere."""
    probe = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=True
    )
    return Path(re.findall(r"#\$ TOP=(.*)", probe.stderr)[0].strip()).resolve()


def cuda_architectures(nvcc: str) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, or one of each binary-compatible family that this nvcc knows."""
    if chosen := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        for name in chosen:
            if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name):
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST takes versions like 8.0 or 9.0+PTX, not {name!r}"
                )
        return chosen
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    families = [
        a for a in ("7.5", "8.0", "9.0", "10.0", "12.0") if f"sm_{a.replace('.', '')}" in known
    ]
    # PTX of 9.0 also serves later families that have no entry here.
    return [f"{a}+PTX" if a == "9.0" else a for a in families]


def cuda_objects(build: Build, nvcc: str, architectures: list[str]) -> list[str]:
    command = [nvcc, *NVCC_FLAGS]
    for name in architectures:
        number = name.removesuffix("+PTX").replace(".", "")
        code = f"[sm_{number},compute_{number}]" if name.endswith("+PTX") else f"sm_{number}"
        command.append(f"-gencode=arch=compute_{number},code={code}")
    kernels = [
        build.compile([*command, f"-DFO_LAYOUT={layout}"], "csrc/cuda/kernels.cu", f".{layout}")
        for layout in LAYOUTS
    ]
    return kernels + [build.compile(command, f"csrc/cuda/{name}.cu") for name in ("tables", "sort")]


@dataclass
class Torch:
    root: Path
    version: str
    has_cuda: bool


def find_torch() -> Torch | None:
    """The torch that this Python imports, or else the one that pip's build isolation hides."""
    probe = "import importlib.util as u; print(getattr(u.find_spec('torch'), 'origin', '') or '')"
    # pip isolates a build through PYTHONPATH and PYTHONNOUSERSITE, which -E ignores.
    for flags in (["-P"], ["-P", "-E"]):
        printed = subprocess.check_output([sys.executable, *flags, "-c", probe], text=True)
        if origin := printed.splitlines()[-1]:
            root = Path(origin).parent
            about = runpy.run_path(str(root / "version.py"))
            return Torch(root, about["__version__"], about["cuda"] is not None)
    return None


def build_extension(folder: Path) -> Path:
    """Builds fused_optim._C for the running Python and its torch."""
    if (torch := find_torch()) is None:
        raise SystemExit("fused_optim is compiled against torch: install torch first.")
    common = ["-fvisibility=hidden", *shlex.split(os.environ.get("CFLAGS", ""))]
    if platform.machine() == "x86_64":
        common.append("-mstringop-strategy=libcall")  # `rep stos` is slow on table-sized structs
    build = Build(folder, c_flags=common)
    headers = [
        torch.root / "include",
        torch.root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    libraries = [f"-L{torch.root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl"]
    objects, flags, architectures = [], [], []
    if (nvcc := find_nvcc()) and torch.has_cuda:
        toolkit, architectures = _toolkit_folder(nvcc), cuda_architectures(nvcc)
        objects += [*cuda_objects(build, nvcc, architectures), build.c("csrc/cuda/planner.c")]
        headers.append(toolkit / "include")
        flags.append("-DFO_WITH_CUDA")
        # A private runtime, so the toolkit's version need not be the one that torch was built with.
        libraries += [
            "-lc10_cuda",
            f"-L{toolkit / 'lib64'}",
            f"-L{toolkit / 'lib'}",
            "-lcudart_static",
            "-lrt",
            "-Wl,--exclude-libs,ALL",
        ]

    cxx = [*shlex.split(os.environ.get("CXX", "g++")), *common]
    flags += ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", *WARNINGS, *INCLUDES]
    flags += [f"-isystem{header}" for header in headers]
    # Ninja does not follow system headers, so the version in the command is what rebuilds the glue.
    flags.append(f'-DFO_TORCH_VERSION="{torch.version}"')
    extra = {
        # at::parallel_for is inline. The OpenMP runtime is not linked: torch's own must serve.
        "services.cpp": ["-fopenmp"],
        "module.cpp": [f'-DFO_CUDA_ARCHITECTURES="{" ".join(architectures)}"'],
    }
    for source in sorted((ROOT / "csrc/torch").glob("*.cpp")):
        objects.append(
            build.compile([*cxx, *flags, *extra.get(source.name, [])], f"csrc/torch/{source.name}")
        )
    objects += step_objects(build, *["-DFO_WITH_CUDA"] * bool(architectures))
    objects += core_objects(build) + cpu_objects(build)
    # fused_optim._native reads this name before it loads the library.
    soname = f"-Wl,-soname,fused_optim-for-torch-{torch.version}"
    library = build.link([*cxx, "-shared", soname], "_C.so", objects, *libraries)
    build.run()
    return library

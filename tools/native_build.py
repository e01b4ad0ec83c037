"""Describes libfused_optim.so to ninja: C as C, CUDA with nvcc, and nothing against torch."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from tools.cuda_toolkit import NoToolkit, Toolkit, architectures, version_text

ROOT = Path(__file__).resolve().parent.parent
# Not setuptools' temporary folder, which pip throws away: rebuilds are incremental.
BUILD = ROOT / "build" / str(sys.implementation.cache_tag)
# The folders of several torches, for a wheel that serves them all.
TORCHES_VARIABLE = "FUSED_OPTIM_TORCHES"
LAYOUTS = ("f32", "bf16", "f16", "bf16plus", "mixed", "f64")
# Or gcc builds each vector constant anew at each turn of a loop, which costs int8 state 11%.
CONSTANTS_FROM_MEMORY = "-mtune-ctrl=^inter_unit_moves_to_vec"
ISA_FLAGS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", CONSTANTS_FROM_MEMORY],
        "avx2": ["-mavx2", "-mf16c", CONSTANTS_FROM_MEMORY],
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
EXPORTS = ["-include", str(ROOT / "csrc/library/exports.h")]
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


def _sources(pattern: str) -> list[str]:
    """Without the kernels, which are compiled many times over."""
    found = sorted(ROOT.glob(f"csrc/{pattern}"))
    return [str(path.relative_to(ROOT)) for path in found if path.stem != "kernels"]


def core_objects(build: Build) -> list[str]:
    return [build.c(source, *EXPORTS) for source in _sources("core/*.c")]


def step_objects(build: Build, *flags: str) -> list[str]:
    """A caller's services may leave a step by a C++ exception."""
    return [build.c(source, *EXPORTS, "-fexceptions", *flags) for source in _sources("step/*.c")]


def cpu_objects(build: Build, machine: str = platform.machine()) -> list[str]:
    objects = [
        build.c(source, *(["-O3"] if source.endswith("/tiles.c") else EXPORTS))
        for source in _sources("cpu/*.c")
    ]
    for isa, flags in {**ISA_FLAGS.get(machine, {}), "portable": []}.items():
        for layout in LAYOUTS:
            defines = [f"-DFO_ISA={isa}", f"-DFO_ISA_{isa.upper()}", f"-DFO_LAYOUT={layout}"]
            objects.append(
                build.c("csrc/cpu/kernels.c", *flags, *defines, variant=f".{isa}.{layout}")
            )
    return objects


def cuda_objects(build: Build, nvcc: str, targets: list[str]) -> list[str]:
    command = [nvcc, *NVCC_FLAGS]
    for name in targets:
        number = name.removesuffix("+PTX").replace(".", "")
        code = f"[sm_{number},compute_{number}]" if name.endswith("+PTX") else f"sm_{number}"
        command.append(f"-gencode=arch=compute_{number},code={code}")
    kernels = [
        build.compile([*command, f"-DFO_LAYOUT={layout}"], "csrc/cuda/kernels.cu", f".{layout}")
        for layout in LAYOUTS
    ]
    others = [build.compile(command, source) for source in _sources("cuda/*.cu")]
    return kernels + others + [build.c(source, *EXPORTS) for source in _sources("cuda/*.c")]


def library(build: Build, cxx: list[str], toolkit: Toolkit | NoToolkit) -> Path:
    """Everything but the glue. It exports the C API, and nothing else."""
    objects, defines, libraries = [], [], ["-lm"]
    if isinstance(toolkit, Toolkit):
        targets = architectures(toolkit)
        objects += cuda_objects(build, toolkit.nvcc, targets)
        defines.append("-DFO_WITH_CUDA")
        facts = {"TOOLKIT": version_text(toolkit.version), "ARCHITECTURES": " ".join(targets)}
        # A private runtime, so the toolkit's version need not be the one that torch was built with.
        libraries += [f"-L{toolkit.folder / name}" for name in ("lib64", "lib")]
        libraries += ["-lcudart_static", "-ldl", "-lrt", "-pthread"]
    else:
        facts = {"TOOLKIT": str(toolkit)}
    texts = [f"-DFO_{name}={json.dumps(text, ensure_ascii=False)}" for name, text in facts.items()]
    objects += cpu_objects(build) + core_objects(build) + step_objects(build, *defines)
    objects.append(build.c("csrc/library/build.c", *EXPORTS, *defines, *texts))
    name = "libfused_optim.so"
    options = f"-Wl,-soname,{name},--as-needed,--exclude-libs,ALL,-Bsymbolic-functions"
    return build.link([*cxx, "-shared", options], name, objects, *libraries)

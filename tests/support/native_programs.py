"""Builds the C that only tests use. Builds are incremental, and safe to ask for in parallel."""

import contextlib
import functools
import platform

from filelock import FileLock

from fused_optim._native import LIBRARY, PACKAGE
from tools.native_build import ISA_FLAGS, LAYOUTS, ROOT, Build, core_objects, cpu_objects

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]


@contextlib.contextmanager
def building(name, **options):
    build = Build(ROOT / "build" / "tests" / name, **options)
    yield build
    build.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(build.folder / "lock"):
        build.run(quiet=True)


@functools.cache
def cuda_on_host(tiny=True, sanitized=False):
    """The CUDA back end's planner and per-thread code, with loops in place of launches."""
    flags = [f"-I{ROOT / 'tests/native'}", "-O1", *(SANITIZE if sanitized else [])]
    flags += ['-DFO_CUDA_LIMITS="tiny_limits.h"'] if tiny else []
    with building(
        "cuda-on-host" + "-tiny" * tiny + "-sanitized" * sanitized, c_flags=flags
    ) as build:
        objects = [build.c("csrc/cuda/planner.c"), build.c("tests/native/host_grid.c")]
        objects += [
            build.c("tests/native/host_kernels.c", f"-DFO_LAYOUT={layout}", variant=layout)
            for layout in LAYOUTS
        ]
        library = build.link(
            [*build.cc, *flags, "-shared", "-Wl,-Bsymbolic"], "backend.so", objects, "-lm"
        )
    return library


@functools.cache
def kernels_test(machine):
    """For this machine it uses the package's library, as a user's C program would."""
    with building(machine, **_compiler_for(machine)) as build:
        objects = [build.c("tests/native/kernels_test.c")]
        if machine == platform.machine():
            library = [str(PACKAGE / LIBRARY), f"-Wl,-rpath,{(PACKAGE / LIBRARY).parent}"]
            return build.link(build.cc, "kernels_test", objects, *library)
        objects += [*core_objects(build), *cpu_objects(build, machine)]
        return build.link([*build.cc, "-static"], "kernels_test", objects, "-lm")


@functools.cache
def lanes_tests(machine, isa):
    programs = []
    with building(f"{machine}-lanes", **_compiler_for(machine)) as build:
        for layout in ("f32", "f64"):
            name = f"lanes_{isa}_{layout}"
            flags = [
                *ISA_FLAGS[machine].get(isa, []),
                f"-DFO_ISA_{isa.upper()}",
                f"-DFO_LAYOUT={layout}",
            ]
            source = build.c("tests/native/lanes_test.c", *flags, variant=name)
            static = [] if machine == platform.machine() else ["-static"]
            programs.append(build.link([*build.cc, *static], name, [source], "-lm"))
    return programs


def _compiler_for(machine):
    return {} if machine == platform.machine() else {"cc": [f"{machine}-linux-gnu-gcc"]}

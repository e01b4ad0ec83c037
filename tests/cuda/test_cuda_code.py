"""What nvcc made of the kernels, read from the built extension."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from fused_optim._native import _C, LIBRARY, PACKAGE
from tools.native_build import ROOT

pytestmark = pytest.mark.skipif("9.0" not in _C.cuda_architectures, reason="not built for sm_90")


@functools.cache
def per_kernel(flag):
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")
    path = os.pathsep.join([*map(str, wheels), os.environ["PATH"]])
    command = [
        shutil.which("cuobjdump", path=path) or "cuobjdump",
        flag,
        "-arch",
        "sm_90",
        PACKAGE / LIBRARY,
    ]
    text = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    parts = re.split(r"Function (?:: )?(_Z\w+)", text)
    kernels = {
        name: code
        for name, code in zip(parts[1::2], parts[2::2], strict=True)
        if not name.startswith("_ZN3cub")
    }
    assert len(kernels) > 20
    return kernels


def chunk_kernels():
    return {name: code for name, code in per_kernel("-sass").items() if "chunk_kernel" in name}


def main_loop(code):
    """The instructions of the shortest loop that has a 128-bit global load."""
    lines = [
        (int(address, 16), text)
        for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)
    ]
    jumps = [
        (int(found[1], 16), address)
        for address, text in lines
        if (found := re.search(r"BRA\b.*0x([0-9a-f]+)", text))
    ]
    loops = [
        [text for address, text in lines if begin <= address <= end]
        for begin, end in jumps
        if begin < end
    ]
    return min(
        (loop for loop in loops if any(re.search(r"LDG\.E\.128", text) for text in loop)),
        key=len,
        default=[],
    )


def is_of(name, *rules):
    listed = re.findall(r"X\((\w+)\)", (ROOT / "csrc/rules/list.h").read_text())
    return any(f"ILi{listed.index(rule)}E" in name for rule in rules)


def test_no_kernel_spills_registers():
    assert [
        name for name, code in per_kernel("-sass").items() if re.search(r"\b(STL|LDL)\b", code)
    ] == []
    assert [
        name for name, usage in per_kernel("-res-usage").items() if "STACK:0 " not in usage
    ] == []


def test_main_loops_move_128_bits_at_a_time():
    """Narrower moves beside them serve unaligned views, int8 state and small tables."""
    for name, code in chunk_kernels().items():
        loop = "\n".join(main_loop(code))
        loads, stores = loop.count("LDG.E.128"), loop.count("STG.E.128")
        if "Lb1E" in name:  # it measures
            assert loads >= 1, name
        elif is_of(name, "prodigy"):  # its first update stores p0, which no update loads
            assert min(loads, stores) >= 1, name
        else:
            assert loads >= stores >= 1, name


def looks_up_tables(name):
    """Sparse rows and rows' factors are found by division, and read from small tables."""
    return re.search("mixed|f64", name) or is_of(name, "adafactor", "normuon", "rowwise_adagrad")


def test_only_unaligned_weights_and_gradients_move_in_narrower_parts():
    for name, code in chunk_kernels().items():
        moves = re.findall(r"\b(?:LD|ST)G?\.E\S*", "\n".join(main_loop(code)))
        # A block of int8 state is 8 codes and a scale.
        widths = (".128", ".64", ".U8") if re.search("bf16plus|mixed", name) else (".128",)
        widths += (".64",) * ("fo_f16" in name)  # half a bundle, beside offloaded state
        narrow = [move for move in moves if not any(width in move for width in widths)]
        # An unaligned packet is 4 words, or for 16 bits also 2 halves and 3 words.
        parts = 4 if re.search("f32|f64", name) else 9 + 4 * ("mixed" in name)
        written = 2 if re.search("mixed|f64", name) else 1  # those write unscaled gradients too
        assert sum(move.startswith("ST") for move in narrow) <= written * parts, name
        if not looks_up_tables(name):
            assert sum(move.startswith("LD") for move in narrow) <= 2 * parts, name


def test_main_loops_load_before_they_compute():
    for name, code in chunk_kernels().items():
        if is_of(name, "cautious_adopt") and "Lb1E" in name:
            continue  # its root needs only the first load, and nvcc starts it before the last
        loop = main_loop(code)
        last_load = max(index for index, text in enumerate(loop) if "LDG" in text)
        work = r"\b(STG|MUFU\.RSQ|FCHK)" if looks_up_tables(name) else r"\b(STG|MUFU)"
        assert not any(re.search(work, text) for text in loop[:last_load]), name

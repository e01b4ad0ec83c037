"""Proves the CUDA back end on real hardware, and writes report.md and the benchmarks' JSON."""

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from tools.native_build import ROOT

SANITIZED = {
    "engine/test_memory_forms": (
        "visited_exactly_once or (test_gradient_forms and AdamW) or views_of_a_flat"
    ),
    "rules/test_reductions": "test_large_tensors or large_16_bit",
    "engine/test_sparse": "test_popular_rows or test_random_cases",
    "rules/test_muon": "test_other_strides_and_groups",
    "engine/test_stages": "test_grad_scaler_with_every_stage",
}
# By file, since others import packages whose probing of the driver counts as errors.
SANITIZED_TESTS = [
    *(f"tests/{name}.py" for name in SANITIZED),
    "-k",
    " or ".join(SANITIZED.values()),
]
REPORTED_LINES = 120
# Without them, torch's own code would pass many of the tests in their place.
HAS_KERNELS = (
    "import sys, torch; from fused_optim._native import _C; "
    "sys.exit(_C.why_no_kernels(torch.device('cuda', 0)))"
)


def commands(rehearse: bool, out: Path) -> dict[str, list[list[str]]]:
    """A rehearsal runs the same steps with the host in the GPU's place."""
    python = [sys.executable]
    pytest = [
        *python,
        "-m",
        "pytest",
        "-q",
        "-rfEs",
        f"--backend={'cuda-on-host' if rehearse else 'cuda'}",
    ]
    workers = min(8, len(os.sched_getaffinity(0)))
    parallel = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    # Without torch's caching allocator each tensor is an allocation that the sanitizer can see.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    if not rehearse:
        sanitizer += [
            "compute-sanitizer",
            "--error-exitcode=1",
            "--kernel-name=regex=(chunk|tensor|factor|entry|index|upload|sum|mirror)_kernel",
        ]

    def bench(name: str, *filters: str) -> list[str]:
        where = ["--device=cpu", "--workload=tiny"] if rehearse else ["--device=cuda"]
        return [
            *python,
            "-m",
            "benchmarks",
            "--rounds=5",
            f"--json={out / name}.json",
            *filters,
            *where,
        ]

    return {
        "build": [
            [*python, "setup.py", "--quiet", "build_ext", "--inplace"],
            [*python, "-m", "fused_optim"],
            *([] if rehearse else [[*python, "-c", HAS_KERNELS]]),
        ],
        "test": [[*pytest, *parallel, "-m", "slow or not slow"]],
        "sanitize": [[*sanitizer, *pytest, *SANITIZED_TESTS]],
        "bench": [
            bench("torch", "--optimizer", "SGD", "AdamW", "Adagrad", "RMSprop"),
            [
                *python,
                "-m",
                "benchmarks.muon",
                *(["--workload=tiny"] if rehearse else ["--device=cuda"]),
            ],
            bench(
                "compiled",
                "--compile",
                "--optimizer=AdamW",
                "--dtype=float32",
                "--workload",
                "tiny",
                "gpt2",
            ),
        ],
    }


def run(command: list[str]) -> tuple[bool, str]:
    print("$", shlex.join(command), flush=True)
    paths = [str(ROOT / "optim"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    start, lines = time.monotonic(), []
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    verdict = "passed" if process.returncode == 0 else "FAILED"
    section = f"`{shlex.join(command)}` {verdict} in {time.monotonic() - start:.0f} s\n\n"
    return process.returncode == 0, f"{section}```\n{''.join(lines[-REPORTED_LINES:])}```\n\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="any of build, test, sanitize, bench; all by default"
    )
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    args = parser.parse_args()
    out = args.out.resolve()
    parts = commands(args.rehearse, out)
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"no part named {min(unknown)}")
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    found, report = (
        (True, "**A rehearsal: nothing ran on a GPU.**\n\n") if args.rehearse else run(probe)
    )
    if not found:
        parser.error("torch sees no GPU; --rehearse runs everything else")

    out.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in args.parts or parts:
        results = [run(command) for command in parts[part]]
        report += f"## {part}\n\n" + "".join(section for _, section in results)
        (out / "report.md").write_text(f"# GPU check\n\n{report}")
        if not all(passed for passed, _ in results):
            failed.append(part)
            if part == "build":
                break
    print(
        f"Failed: {', '.join(failed)}." if failed else "Passed.",
        f"The report is {out / 'report.md'}",
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""python -m benchmarks [--optimizer AdamW] [--dtype bfloat16] [--workload gpt2] [--json FILE]"""

import argparse
import json
import platform
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import CASES, FORMS, Case, Step, make_params
from benchmarks.floor import floor
from benchmarks.timing import race
from benchmarks.workloads import EXTRA_WORKLOADS, WORKLOADS, shapes_of
from fused_optim._native import ISA


def measure(
    case: Case, workload: str, dtype: torch.dtype, args: argparse.Namespace
) -> dict[str, Any]:
    shapes = case.shapes(shapes_of(workload))
    params = make_params(shapes, dtype, args.device, args.form)
    case = replace(case, group_each=args.form == "group-each")
    ours = case.ours(params)
    ours.step()
    contenders: dict[str, Step] = {"ours": ours.step}
    for name, make in case.peers(args.compile).items():
        try:
            step = make(make_params(shapes, dtype, args.device, args.form))
            step()
        except RuntimeError as error:
            print(
                f"  (the {name} peer refuses this case: {str(error).splitlines()[0]})",
                file=sys.stderr,
            )
        else:
            contenders[name] = step
    elements = sum(param.numel() for param in params)
    contenders["floor"] = floor(case.sweeps(ours), elements, dtype.itemsize, args.device)

    times = race(contenders, args.device, args.rounds)
    peer = min(times.keys() - {"ours", "floor"}, key=lambda name: times[name].wall)
    return {
        "peer": peer,
        "ratio": times[peer].wall / times["ours"].wall,
        "share_of_floor": times["floor"].wall / times["ours"].wall,
        "seconds": {name: time._asdict() for name, time in times.items()},
    }


def describe(row: dict[str, Any]) -> str:
    ours, peer = row["seconds"]["ours"], row["seconds"][row["peer"]]
    line = (
        f"{row['optimizer']:<18}{row['dtype']:<10}{row['workload']:<10}{ours['wall'] * 1e3:>10.4f}"
        f"{peer['wall'] * 1e3:>11.4f} {row['peer']:<18}"
        f"{row['ratio']:>7.2f}x{row['share_of_floor']:>7.0%}"
    )
    if ours["device"] is None:
        return line
    parts = (
        f"{part} {ours[part] * 1e3:.4f} vs {peer[part] * 1e3:.4f}" for part in ("host", "device")
    )
    return f"{line}  {', '.join(parts)}"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--optimizer", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=["float32", "bfloat16", "float16", "float64"],
        default=["float32", "bfloat16"],
    )
    parser.add_argument(
        "--workload",
        nargs="+",
        default=list(WORKLOADS),
        help=f"{', '.join(WORKLOADS | EXTRA_WORKLOADS)}, timm:MODEL or transformers:MODEL_TYPE",
    )
    parser.add_argument(
        "--form",
        choices=FORMS,
        help="; ".join(f"{name}: {meaning}" for name, meaning in FORMS.items()),
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    parser.add_argument("--compile", action="store_true", help="add torch.compile as a peer")
    parser.add_argument("--json", type=Path, help="write every contender's times here")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    processor = (
        f"{platform.machine()} {ISA}" if args.device == "cpu" else torch.cuda.get_device_name()
    )
    machine = {"torch": torch.__version__, "device": processor, "threads": args.threads}
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print(
        f"{'optimizer':<18}{'dtype':<10}{'workload':<10}"
        f"{'ours, ms':>10}{'peer, ms':>11}{'ratio':>27}{'floor':>7}"
    )
    rows = []
    for name in args.optimizer:
        for dtype in args.dtype:
            for workload in args.workload:
                if not CASES[name].shapes(shapes_of(workload)):
                    continue
                row = {"optimizer": name, "dtype": dtype, "workload": workload}
                rows.append(row | measure(CASES[name], workload, getattr(torch, dtype), args))
                print(describe(rows[-1]), flush=True)
                if args.json:
                    args.json.write_text(json.dumps({**machine, "results": rows}, indent=1))
    mean = statistics.geometric_mean(row["ratio"] for row in rows)
    print(f"Geometric mean of the ratios: {mean:.2f}x")


if __name__ == "__main__":
    main()

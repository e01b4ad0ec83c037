"""python -m benchmarks.combined: one step of a Combined against its members' own steps."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import fused_optim
from benchmarks.cases import Params, Step, make_params
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS


def halves(params: Params) -> list[Any]:
    return [fused_optim.Lion(params[::2]), fused_optim.AdamW(params[1::2])]


def muon_and_adamw(params: Params) -> list[Any]:
    return [
        fused_optim.Muon([param for param in params if param.dim() == 2]),
        fused_optim.AdamW([param for param in params if param.dim() != 2]),
    ]


CASES: list[tuple[str, Callable[[Params], list[Any]]]] = [
    *((workload, halves) for workload in ("tiny", "many", "lora", "resnet50")),
    ("tiny", muon_and_adamw),
]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    print(f"{'':<26}{'Combined, ms':>14}{'members, ms':>13}{'its share of their time':>25}")
    for workload, make in CASES:
        params = make_params(WORKLOADS[workload], torch.float32, args.device)
        members = make(params)

        def apart(members: list[Any] = members) -> None:
            for member in members:
                member.step()

        steps: dict[str, Step] = {
            "combined": fused_optim.Combined(make(params)).step,
            "apart": apart,
        }
        ours, peer = (time.wall * 1e3 for time in race(steps, args.device, 31).values())
        names = " + ".join(type(member).__name__ for member in members)
        print(
            f"{workload:<10}{names:<16}{ours:>14.4f}{peer:>13.4f}{ours / peer:>25.0%}", flush=True
        )


if __name__ == "__main__":
    main()

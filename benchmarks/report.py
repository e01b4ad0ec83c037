"""python -m benchmarks.report RESULTS.json CHART.png: the manual's table and the README's chart."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

LARGE = ("resnet50", "gpt2")
CHARTED = ("SGD", "AdamW", "Adagrad", "RMSprop", "NAdam", "Adafactor")


def cell(row: dict[str, Any] | None) -> str:
    if row is None:
        return ""
    floor = f" ({row['share_of_floor']:.0%})" if row["workload"] in LARGE else ""
    return f"{row['ratio']:.{1 if row['ratio'] > 3 else 2}f}{floor}"


def main() -> None:
    results, chart = map(Path, sys.argv[1:])
    table: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for row in json.loads(results.read_text())["results"]:
        table[row["optimizer"], row["dtype"]][row["workload"]] = row
    print(
        "| Optimizer | dtype |", " | ".join(WORKLOADS), "|\n" + "|---" * (2 + len(WORKLOADS)) + "|"
    )
    for (optimizer, dtype), rows in table.items():
        print(
            f"| {optimizer} | {dtype} |",
            " | ".join(cell(rows.get(name)) for name in WORKLOADS),
            "|",
        )

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.add_subplot(
        yscale="log",
        ylabel="times as fast",
        title="step() in fp32 on 2 CPU cores, against torch's fastest path",
    )
    for place, workload in enumerate(WORKLOADS):
        ratios = [table[optimizer, "float32"][workload]["ratio"] for optimizer in CHARTED]
        bars = axes.bar(
            [i + 0.17 * (place - 2) for i in range(len(CHARTED))], ratios, 0.16, label=workload
        )
        axes.bar_label(
            bars, [f"{ratio:.{0 if ratio > 9.5 else 1}f}" for ratio in ratios], fontsize=7
        )
    axes.set_xticks(range(len(CHARTED)), CHARTED)
    axes.set_yticks([1, 3, 10, 30], ["1", "3", "10", "30"])
    axes.set_ylim(0.7, 80)
    axes.axhline(1, color="black", linewidth=0.6)
    figure.legend(loc="outside right center", title="workload")
    figure.savefig(chart, dpi=100)


if __name__ == "__main__":
    main()

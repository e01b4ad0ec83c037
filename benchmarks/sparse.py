"""python -m benchmarks.sparse: a step on an embedding table, from autograd's gradient."""

import argparse

import torch

import fused_optim
from benchmarks.timing import race

WIDTH, LOOKUPS = 64, 32768


def table_with_gradient(rows: int, device: str) -> torch.nn.Parameter:
    """Lookups follow Zipf's law, with the popular rows scattered over the table."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.multinomial(1 / torch.arange(1.0, rows + 1), LOOKUPS, True, generator=generator)
    lookups = torch.randperm(rows, generator=generator)[ranks].to(device)
    table = torch.nn.Parameter(torch.ones(rows, WIDTH, device=device))
    torch.nn.functional.embedding(lookups, table, sparse=True).backward(
        torch.randn(LOOKUPS, WIDTH, generator=generator).to(device)
    )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    print(f"{'':<12}{'ours, ms':>10}{'torch, ms':>11}{'ratio':>8}{'ours on 10x the rows, ms':>27}")
    tables = [
        table_with_gradient(rows, args.device) for rows in (args.rows, args.rows, 10 * args.rows)
    ]
    for name in ("SGD", "Adagrad", "SparseAdam"):
        modules = {"ours": fused_optim, "torch": torch.optim, "larger": fused_optim}
        steps = {
            who: getattr(module, name)([table]).step
            for (who, module), table in zip(modules.items(), tables, strict=True)
        }
        ours, peer, larger = (time.wall * 1e3 for time in race(steps, args.device, 21).values())
        print(
            f"{name:<12}{ours:>10.3f}{peer:>11.3f}{peer / ours:>7.1f}x{larger:>27.3f}", flush=True
        )
        del steps
    optimizers = {
        name: getattr(fused_optim, name)([table])
        for name, table in zip(("Adagrad", "RowwiseAdagrad"), tables, strict=False)
    }
    times = race({name: each.step for name, each in optimizers.items()}, args.device, 21)
    print(f"\n{'':<16}{'ours, ms':>10}{'state, MB':>11}")
    for (name, optimizer), table in zip(optimizers.items(), tables, strict=False):
        megabytes = optimizer.state[table]["sum"].nbytes / 1e6
        print(f"{name:<16}{times[name].wall * 1e3:>10.3f}{megabytes:>11.1f}")


if __name__ == "__main__":
    main()

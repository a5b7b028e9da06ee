"""Time megak3's kernels against the installed peers on one GPU, and check that they agree.

Needs only torch and triton. The exit status is 1 if one of ours fails or disagrees with its reference, or,
in a case that has no reference, with a peer.
"""

import argparse
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
import triton
from benches.harness import OURS, Row, measure, speed_up_autotuning, table

TOOLS = Path(__file__).resolve().parent
NAMES = [m.name for m in pkgutil.iter_modules([str(TOOLS / "benches")]) if m.name != "harness"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    add("--no-peers", action="store_true", help="run only megak3's kernels")
    add("--compile-only", action="store_true", help="run and compare each case once, without timing")
    add("--json", type=Path, metavar="PATH", help="also write the rows here")
    add("--repeat-ms", type=int, default=200, help="time spent on each median (default: %(default)s)")
    add(
        "--autotune-cache",
        type=Path,
        metavar="PATH",
        default=Path.home() / ".cache/megak3/autotune_winners.json",
        help="where the peers' tuned configurations are kept (default: %(default)s)",
    )
    add(
        "--autotune-seconds",
        type=float,
        default=25,
        help="compile time per peer kernel (default: %(default)s)",
    )
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(NAMES)):
        parser.error(f"no benchmark named {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if args.repeat_ms < 1:
        parser.error("--repeat-ms must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} must name a file in an existing directory")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and torch finds none")
    return args


def run(name: str, args: argparse.Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    try:
        for case in importlib.import_module(f"benches.{name}").cases():
            yield from measure(
                case, peers=not args.no_peers, repeat_ms=None if args.compile_only else args.repeat_ms
            )
            torch.cuda.empty_cache()
    except Exception as error:
        yield Row(name, OURS, "failed", f"{type(error).__name__}: {error}")


def main() -> int:
    args = parse_arguments()
    sys.path.insert(0, str(TOOLS.parent))  # this checkout's megak3, installed or not
    speed_up_autotuning(args.autotune_cache, args.autotune_seconds)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    rows: list[Row] = []
    for name in args.names or NAMES:
        for row in run(name, args):
            rows.append(row)
            print(f"{row.case}, {row.implementation}: {row.status} {row.detail[:400]}", flush=True)
            if args.json:  # after every row, so that a run cut short leaves its results
                args.json.write_text(
                    json.dumps({"version": 1, **machine, "rows": [*map(asdict, rows)]}, indent=1)
                )
    print("\n{gpu}, torch {torch}, Triton {triton}\n".format(**machine))
    print(table(rows), flush=True)
    return int(any(row.against_us for row in rows))


if __name__ == "__main__":
    os._exit(main())  # a normal exit would wait for abandoned autotuning candidates to compile

"""foveal bench: races Foveal against every peer that is installed, and each of its features against a plain call."""

import argparse
import math
from collections.abc import Collection
from pathlib import Path

import torch

from foveal._runtime._arguments import check_positive
from foveal._tools.bench import host, models, rows, series, sheet, video, workloads
from foveal._tools.bench.contenders import PEER_NAMES

_DEFAULTS = {
    "peers": None,
    "backends": ["auto"],
    "dtypes": None,
    "rounds": 7,
    "round_ms": 25,
    "compile": False,
    "workloads": workloads.BUILT_IN,
    "csv": Path("foveal-bench.csv"),
    "into": Path(),
}
_OF_EVERY_RACE = "rounds", "round_ms", "csv"

# These have no rows in a file of workloads. Each runs alone, on a GPU, in bfloat16.
_LONE_SUITES = {models.SUITE: models.run, host.SUITE: host.run, **dict.fromkeys(video.SUITES, video.run)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", help="suites, or rows by name or pattern (default: all GPU rows, or with no GPU suite cpu)")
    add("--peers", nargs="*", choices=PEER_NAMES, help="default: all that are installed")
    add("--backends", nargs="+", choices=["auto", "cpu", "cuda-portable", "cuda-hopper"], help="default: auto")
    add(
        "--dtypes",
        nargs="+",
        choices=["bfloat16", "float16", "float32"],
        help="default: bfloat16; on a CPU float32 too",
    )
    add("--rounds", type=int, help="of which the median counts (default: %(default)s)")
    add("--round-ms", type=float, help="each contender's time in a round (default: %(default)s)")
    add("--compile", action="store_true", help="suite models only: torch.compile both sides, which takes minutes")
    add("--workloads", type=Path, help="a CSV file of rows to use in place of Foveal's")
    add("--csv", type=Path, help="where results go (default: %(default)s)")
    add("--draw", type=Path, nargs="+", metavar="CSV", help="run nothing, and draw charts of these results")
    add("--into", type=Path, metavar="FOLDER", help="where --draw writes (default: the current folder)")
    parser.set_defaults(**_DEFAULTS)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if Foveal failed or was wrong on any row."""
    if args.draw:
        return _draw(args)
    check_positive("--rounds", args.rounds)
    if not 0 <= args.round_ms < math.inf:
        raise ValueError(f"--round-ms is {args.round_ms}; pass a finite time of at least 0")

    sheet.refuse_overwriting([args.csv], [args.workloads], "--csv")

    suites = [models.SUITE if models.matching(row) else row for row in args.rows]
    suite = next(filter(_LONE_SUITES.__contains__, suites), None)
    if suite is None:
        _refuse_all_but((*_OF_EVERY_RACE, "peers", "backends", "dtypes", "workloads"), args, "a race of workloads")
        return rows.run(args, other_suites=_LONE_SUITES)
    if set(suites) != {suite}:
        raise ValueError(f"suite {suite} runs alone; name no other suite or row with it")
    _refuse_all_but((*_OF_EVERY_RACE, "compile") if suite == models.SUITE else _OF_EVERY_RACE, args, f"suite {suite}")
    if not torch.cuda.is_available():
        raise ValueError(f"suite {suite} needs a GPU, and torch finds none")
    return _LONE_SUITES[suite](args)


def _refuse_all_but(taken: Collection[str], args: argparse.Namespace, task: str) -> None:
    for name, default in _DEFAULTS.items():
        if name not in taken and getattr(args, name) != default:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {task}; leave it out")


def _draw(args: argparse.Namespace) -> int:
    if args.rows:
        raise ValueError(f"--draw runs nothing; leave out {' '.join(args.rows)}")
    _refuse_all_but(["into"], args, "--draw")
    from foveal._tools.bench import charts  # matplotlib is optional

    paths = charts.draw(series.read(args.draw), args.into, inputs=args.draw)
    if not paths:
        raise ValueError(f"no row of {', '.join(map(str, args.draw))} has a rival's time; run some rows with a peer")
    print(*(f"Wrote {path}." for path in paths), sep="\n")
    return 0

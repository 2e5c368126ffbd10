"""foveal race: times drawn and listed steps of a server, on Foveal and on each step's peers."""

import argparse
from collections.abc import Iterable
from dataclasses import replace

import torch

from foveal import _core
from foveal._tools import flags
from foveal._tools.bench import report, summary, timing, workloads
from foveal._tools.bench.limits import Limits
from foveal_benchmarks.race import drawn, listed
from foveal_benchmarks.race.measure import compile_ahead, race
from foveal_benchmarks.race.peers import PEERS, TORCH
from foveal_benchmarks.race.step import DTYPE, Step
from foveal_benchmarks.race.summary import print_summary

SHRINK = {"cuda": 1, "cpu": 32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "rows", nargs="*", help="drawn, listed, mla, sparse, prefix or cost, or steps by name or pattern (default: all)"
    )
    add("--seed", type=int, help="of the drawn steps (default: 0)")
    add("--steps", type=flags.positive, help=f"how many are drawn (default: {drawn.STEPS})")
    add("--peers", nargs="*", choices=list(PEERS), help="for every step (default: each step's own; on a CPU torch)")
    add("--max-kv-len", type=flags.positive, help="a loose bound to tell the contenders (default: the longest keys)")
    add("--shrink", type=flags.positive, help=f"divides batches and lengths (default: 1; on a CPU {SHRINK['cpu']})")
    timing.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any contender was missing, failed or was wrong. A refusal or a missed goal is no failure."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shrink = args.shrink or SHRINK[device]
    steps = [replace(step.shrunk(shrink), bound=args.max_kv_len, device=device) for step in _choose(args)]
    longest = max(steps, key=lambda step: step.kv_len)
    if longest.max_kv_len < longest.kv_len:
        raise ValueError(f"--max-kv-len is {args.max_kv_len}; {longest.name} needs at least {longest.kv_len}")
    peers_of = {step: _peers(step, args.peers) for step in steps}
    timer = timing.Timer(args.rounds, args.round_ms)
    limits, races = Limits(timer), []

    with report.csv_file(args.csv, summary.COLUMNS) as save:
        print(_core.describe_machine().strip(), f"torch {torch.__version__}", sep="\n", flush=True)
        _load(name for names in peers_of.values() for name in names)
        if device == "cuda":
            compile_ahead(peers_of)
        try:
            for step in report.with_progress(steps):
                races.append(raced := race(step, peers_of[step], timer, limits))
                for record in summary.csv_records(step, str(DTYPE).removeprefix("torch."), raced.results):
                    save(record)
        finally:  # a contender's stray access ends all work on the GPU, and the summary names the contender
            if races:
                print_summary(races, is_judged=device == "cuda" and shrink == 1)
                print("", limits, sep="\n", flush=True)
    return int(any(result.status in ("failed", "wrong") for raced in races for result in raced.results.values()))


def _choose(args: argparse.Namespace) -> list[Step]:
    known = [*(drawn.draw(args.seed or 0, number) for number in range(args.steps or drawn.STEPS)), *listed.STEPS]
    chosen = workloads.matching(known, args.rows) or known
    for flag in "seed", "steps":
        if getattr(args, flag) is not None and all(step.suite != workloads.DRAWN for step in chosen):
            raise ValueError(f"--{flag} applies only to drawn steps; add the suite drawn, or leave the flag out")
    return chosen


def _peers(step: Step, names: list[str] | None) -> list[str]:
    if names is None:
        return [TORCH] if step.device == "cpu" and step.peers else list(step.peers)
    if step.device == "cpu" and (on_gpu := [name for name in names if name != TORCH]):
        raise ValueError(f"peer {on_gpu[0]} needs a GPU, and torch finds none; use {TORCH}")
    return list(dict.fromkeys(names))


def _load(names: Iterable[str]) -> None:
    """Warns before any time is spent. Threads must not be the first to import a package with circular imports."""
    for name in dict.fromkeys(names):
        try:
            PEERS[name].load()
        except Exception as failure:  # an extension can fail to load in any way
            print(f"{name} is missing, and will have no times: {type(failure).__name__}: {failure}", flush=True)

"""Races the rows of a file of workloads, and prints a table for each suite."""

import argparse
from collections.abc import Hashable, Iterable
from fnmatch import fnmatchcase
from functools import cache, partial

import torch

from foveal import _core
from foveal._tools.bench import mixed, workloads
from foveal._tools.bench.contenders import FP8_PEER, PEER_NAMES, Contender, foveal_on, installed_peers
from foveal._tools.bench.features import baseline_of
from foveal._tools.bench.limits import Limits
from foveal._tools.bench.measure import Entry, Result, compile_ahead, measure
from foveal._tools.bench.report import (
    PRECISIONS,
    CostTable,
    CsvFile,
    GrowthTable,
    PrecisionTable,
    Table,
    begin_row,
    name_of,
    plain_of,
    with_precision,
)
from foveal._tools.bench.workloads import EIGHT_BIT, MIXED, Workload

DEFAULT_DTYPES = {"cuda": ["bfloat16"], "cpu": ["float32", "bfloat16"]}


def run(args: argparse.Namespace, other_suites: Iterable[str]) -> int:
    """Returns 1 if Foveal failed or was wrong on any row."""
    known = workloads.read(args.workloads)
    chosen = _choose(known, args.rows, other_suites)
    devices = {workload.device for workload in chosen}
    ours = {device: _ours(args.backends, device) for device in devices}
    peers = _peers(args.peers, devices)
    entries = {workload: _entries(workload, ours[workload.device]) for workload in chosen}
    rows = [(w, getattr(torch, dtype)) for w in chosen for dtype in args.dtypes or DEFAULT_DTYPES[w.device]]

    @cache
    def measure_curve(curve: Hashable, dtype: torch.dtype) -> dict[Workload, dict[str, Result]]:
        """Lengths race each other, since a GPU's clock falls while a long one runs."""
        lengths = [w for w in chosen if w.curve == curve]
        race = {f"{name} {w}": entry for w in lengths for name, entry in entries[w].items()}
        results = measure(race, dtype, args.rounds, args.round_ms)
        return {w: {name: results[f"{name} {w}"] for name in entries[w]} for w in lengths}

    failures = []
    limits = Limits(args.rounds, args.round_ms)
    with args.csv.open("w", newline="", encoding="utf-8") as file:
        results_file = CsvFile(file)
        print(_core.describe_machine().strip(), f"torch {torch.__version__}", sep="\n", flush=True)
        if "cuda" in devices:
            print(f"cuDNN {torch.backends.cudnn.version()}\nCompiling kernels", flush=True)
            compile_ahead(
                dict.fromkeys((e, dtype) for w, dtype in rows if w.device == "cuda" for e in entries[w].values())
            )
        for suite, device in dict.fromkeys((w.suite, w.device) for w in chosen):
            table, rivals = _table([w for w in known if w.suite == suite], list(ours[device]), peers[device])
            for number, (workload, dtype) in enumerate(rows, 1):
                if workload.suite != suite:
                    continue
                label = f"{workload.name} {name_of(dtype)}"
                begin_row(f"{number:2}/{len(rows)} {label}")
                race = entries[workload] | {
                    name: (workload if name == FP8_PEER else baseline_of(workload), peer)
                    for name, peer in rivals.items()
                }
                if workload.grows:
                    results = measure_curve(workload.curve, dtype)[workload]
                else:
                    results = measure(race, dtype, args.rounds, args.round_ms)
                _add_rates(results, race, dtype, limits)
                table.end_row(workload, dtype, results)
                results_file.add(workload, dtype, results)
                failures += [
                    f"{label}, {name}: {results[name].note}" for name in entries[workload] if results[name].note
                ]
            table.print_means()
    print("", limits, *failures, f"Wrote {args.csv}, which also says why a peer has no time.", sep="\n")
    return 1 if failures else 0


def _add_rates(results: dict[str, Result], race: dict[str, Entry], dtype: torch.dtype, limits: Limits) -> None:
    for name, (workload, _) in race.items():
        result = results[name]
        if result.microseconds:
            result.rate, result.unit = baseline_of(workload).rate(result.microseconds, dtype)
            result.share = result.rate / limits.of(workload, dtype, result.unit)


def _choose(known: list[Workload], patterns: list[str], other_suites: Iterable[str]) -> list[Workload]:
    has_gpu = torch.cuda.is_available()

    def matches(workload: Workload, pattern: str) -> bool:
        return workload.suite == pattern.lower() or fnmatchcase(workload.name, pattern)

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in known):
            suites = ", ".join(dict.fromkeys([*(workload.suite for workload in known), *other_suites]))
            raise ValueError(f"no row matches {pattern!r}; use a suite ({suites}) or a row such as {known[0].name}")
    chosen = [w for w in known if any(matches(w, pattern) for pattern in patterns)]
    chosen = chosen or [w for w in known if w.device == ("cuda" if has_gpu else "cpu")] or known
    if not has_gpu and (needy := [w.name for w in chosen if w.device == "cuda"]):
        raise ValueError(f"row {needy[0]} needs a GPU, and torch finds none; use the suite cpu")
    return chosen


def _ours(backends: list[str], device: str) -> dict[str, str]:
    """The backends that run on the device, by the names of their columns."""
    fitting = [backend for backend in backends if backend == "auto" or backend.startswith(device)]
    if not fitting:
        raise ValueError(f"--backends is {' '.join(backends)}, but some rows run on {device}; add auto")
    return {"foveal" if backend == "auto" else backend: backend for backend in fitting}


def _entries(workload: Workload, backends: dict[str, str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    baseline = baseline_of(workload)
    for name, backend in backends.items():
        contender = partial(foveal_on, backend)
        if workload.feature == MIXED:
            entries[name] = workload, partial(mixed.together, backend)
            entries[plain_of(name)] = workload, partial(mixed.apart, backend)
        elif workload.grows:
            entries[name] = workload, partial(contender, precision="8bit" if workload.feature == EIGHT_BIT else None)
        elif workload.feature == EIGHT_BIT:
            entries |= {with_precision(name, p): (workload, partial(contender, precision=p)) for p in PRECISIONS}
            entries[name] = baseline, contender
        else:
            entries[name] = workload, contender
            if baseline != workload:
                entries[plain_of(name)] = baseline, contender
    return entries


def _table(
    rows: list[Workload], ours: list[str], peers: dict[str, Contender]
) -> tuple[Table | PrecisionTable | CostTable | GrowthTable, dict[str, Contender]]:
    """The table of a suite with these rows, and the peers that run in it."""
    suite, features = rows[0].suite, {row.feature for row in rows}
    if rows[0].grows:
        return GrowthTable(suite, ours), {}
    if EIGHT_BIT in features:
        return PrecisionTable(suite, ours, list(peers)), peers
    if any(features):
        return CostTable(suite, ours), {}
    peers = {name: peer for name, peer in peers.items() if name != FP8_PEER}
    return Table(suite, ours, list(peers)), peers


def _peers(names: list[str] | None, devices: set[str]) -> dict[str, dict[str, Contender]]:
    installed = {device: installed_peers(device) for device in devices}
    if names is None:
        return installed
    usable = [name for name in PEER_NAMES if any(name in peers for peers in installed.values())]
    if missing := [name for name in names if name not in usable]:
        raise ValueError(f"peer {missing[0]} is not installed for these rows; use some of {', '.join(usable)}")
    return {device: {name: peers[name] for name in names if name in peers} for device, peers in installed.items()}

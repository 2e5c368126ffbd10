"""foveal bench: times the rows of a file of workloads, on Foveal and on each peer, with a table for each suite."""

import argparse
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from foveal import _core
from foveal._runtime import _backend
from foveal._tools.bench import mixed, report, sheet, summary, timing, workloads
from foveal._tools.bench.contenders import (
    FP8_PEER,
    PEER_NAMES,
    Contender,
    foveal_on,
    installed_peers,
    plain_of,
    with_precision,
)
from foveal._tools.bench.features import baseline_of
from foveal._tools.bench.limits import Limits
from foveal._tools.bench.measure import Entry, Result, compile_ahead, measure
from foveal._tools.bench.workloads import EIGHT_BIT, MIXED, Workload
from foveal._tools.flags import DTYPES

DEFAULT_DTYPES = {"cuda": ["bfloat16"], "cpu": ["float32", "bfloat16"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, backends = parser.add_argument, [name for name in _backend.NAMES if name != "reference"]
    add("rows", nargs="*", help="suites, or rows by name or pattern (default: all GPU rows, or with no GPU suite cpu)")
    add("--peers", nargs="*", choices=PEER_NAMES, help="default: all that are installed")
    add("--backends", nargs="+", choices=backends, default=["auto"], help="default: auto")
    add("--dtypes", nargs="+", choices=DTYPES, help="default: bfloat16; on a CPU float32 too")
    add("--workloads", type=Path, default=workloads.BUILT_IN, help="a CSV file of rows to use in place of Foveal's")
    timing.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if Foveal failed or was wrong on any row."""
    sheet.refuse_overwriting([args.csv], [args.workloads], "--csv")
    known = workloads.read(args.workloads)
    chosen = _choose(known, args.rows)
    devices = {workload.device for workload in chosen}
    ours = {device: _our_backends(args.backends, device) for device in devices}
    peers = _peers(args.peers, devices)
    our_entries = {w: _our_entries(w, ours[w.device]) for w in chosen}
    cases = [(w, dtype) for w in chosen for dtype in args.dtypes or DEFAULT_DTYPES[w.device]]
    timer = timing.Timer(args.rounds, args.round_ms)
    limits = Limits(timer)

    @cache
    def measure_curve(curve: Hashable, dtype: torch.dtype) -> dict[Workload, dict[str, Result]]:
        """The lengths of a curve are interleaved, since a GPU's clock falls while a long one runs."""
        lengths = [w for w in chosen if w.curve == curve]
        entries = {f"{name} {w}": entry for w in lengths for name, entry in our_entries[w].items()}
        results = measure(entries, dtype, timer)
        return {w: {name: results[f"{name} {w}"] for name in our_entries[w]} for w in lengths}

    def measure_row(w: Workload, dtype: torch.dtype) -> dict[str, Result]:
        entries = our_entries[w] | _peer_entries(w, known, peers[w.device])
        results = measure_curve(w.curve, dtype)[w] if w.grows else measure(entries, dtype, timer)
        for name, result in results.items():
            if result.microseconds:
                result.rate, result.unit = baseline_of(entries[name][0]).rate(result.microseconds, dtype)
                result.share = result.rate / limits.of(entries[name][0], dtype, result.unit)
        return results

    failures = []
    with report.csv_file(args.csv, summary.COLUMNS) as save:
        print(_core.describe_machine().strip(), f"torch {torch.__version__}", sep="\n", flush=True)
        if "cuda" in devices:
            print(f"cuDNN {torch.backends.cudnn.version()}\nCompiling kernels", flush=True)
            on_gpu = [(w, getattr(torch, dtype)) for w, dtype in cases if w.device == "cuda"]
            compile_ahead(dict.fromkeys((entry, dtype) for w, dtype in on_gpu for entry in our_entries[w].values()))
        for suite, device in dict.fromkeys((w.suite, w.device) for w in chosen):
            rows = []
            for w, dtype in report.with_progress([(w, dtype) for w, dtype in cases if w.suite == suite]):
                rows.append(row := summary.Row(w, dtype, measure_row(w, getattr(torch, dtype))))
                for record in summary.csv_records(*row):
                    save(record)
                failures += [
                    f"{row.label}, {name}: {note}" for name in our_entries[w] if (note := row.results[name].note)
                ]
            summary.print_suite(rows, list(ours[device]))
        print("", limits, *failures, "The CSV file says why a peer has no time.", sep="\n")
    return 1 if failures else 0


def _choose(known: list[Workload], patterns: list[str]) -> list[Workload]:
    has_gpu = torch.cuda.is_available()
    chosen = workloads.matching(known, patterns)
    chosen = chosen or [w for w in known if w.device == ("cuda" if has_gpu else "cpu")] or known
    if not has_gpu and (on_gpu := [w.name for w in chosen if w.device == "cuda"]):
        raise ValueError(f"row {on_gpu[0]} needs a GPU, and torch finds none; use the suite cpu")
    return chosen


def _our_backends(backends: list[str], device: str) -> dict[str, str]:
    """Those that run on the device, by the names of their columns."""
    fitting = [backend for backend in backends if backend == "auto" or backend.startswith(device)]
    if not fitting:
        raise ValueError(f"--backends is {' '.join(backends)}, but some rows run on {device}; add auto")
    return {"foveal" if backend == "auto" else backend: backend for backend in fitting}


def _our_entries(workload: Workload, backends: dict[str, str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    baseline = baseline_of(workload)
    for name, backend in backends.items():
        contender = partial(foveal_on, backend)
        if workload.feature == MIXED:
            entries[name] = workload, partial(mixed.together, backend)
            entries[plain_of(name)] = workload, partial(mixed.apart, backend)
        elif workload.grows:
            entries[name] = workload, partial(contender, precision="int8" if workload.feature == EIGHT_BIT else None)
        elif workload.feature == EIGHT_BIT:
            for precision in "8bit", "int8", "fp8":
                entries[with_precision(name, precision)] = workload, partial(contender, precision=precision)
            entries[name] = baseline, contender
        else:
            entries[name] = workload, contender
            if workload.feature == "nvfp4-cache":  # whoever weighs 4 bits has 8 already
                baseline = replace(workload, feature="fp8-cache")
            if baseline != workload:
                entries[plain_of(name)] = baseline, contender
    return entries


def _peer_entries(workload: Workload, known: list[Workload], peers: dict[str, Contender]) -> dict[str, Entry]:
    """A suite of lengths or of features has no peers, and only an 8-bit one has the FP8 peer."""
    if workload.grows or any(w.suite == workload.suite and w.feature not in ("", EIGHT_BIT) for w in known):
        return {}
    entries: dict[str, Entry] = {name: (baseline_of(workload), peers[name]) for name in peers if name != FP8_PEER}
    if workload.feature == EIGHT_BIT and FP8_PEER in peers:
        entries[FP8_PEER] = workload, peers[FP8_PEER]
    return entries


def _peers(names: list[str] | None, devices: set[str]) -> dict[str, dict[str, Contender]]:
    installed = {device: installed_peers(device) for device in devices}
    if names is None:
        return installed
    usable = [name for name in PEER_NAMES if any(name in peers for peers in installed.values())]
    if missing := [name for name in names if name not in usable]:
        raise ValueError(f"peer {missing[0]} is not installed for these rows; use some of {', '.join(usable)}")
    return {device: {name: peers[name] for name in names if name in peers} for device, peers in installed.items()}

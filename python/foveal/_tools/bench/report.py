"""The table and the CSV file."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import TextIO

import torch

from foveal import _core
from foveal._tools.bench.contenders import FP8_PEER
from foveal._tools.bench.measure import Result
from foveal._tools.bench.sheet import as_text
from foveal._tools.bench.workloads import Workload

BEST = "best peer"
PRECISIONS = "8bit", "fp8"
LABEL_WIDTH = 46
ROW_COLUMNS = "hardware", "suite", "name", "feature", "kv_len", "keys", "dtype"
COLUMNS = (
    *ROW_COLUMNS,
    "contender",
    "status",
    "microseconds",
    "rate",
    "unit",
    "share",
    "workspace_bytes",
    "error",
    "note",
)


class Table:
    """One suite, printed row by row. A speedup is a peer's time over Foveal's."""

    def __init__(self, suite: str, ours: Sequence[str], peers: Sequence[str]) -> None:
        self.ours, self.peers = ours, peers
        self.rows: list[dict[str, float]] = []
        self.columns = [*ours, *peers, *(f"{name} / best" for name in ours)]
        _print_heading(suite, self.columns, ours[0])

    def end_row(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        times, cells = _times(results, self.peers), _time_cells(results, self.ours, self.peers)
        self.rows.append(times)
        cells += [f"{times[BEST] / times[name]:.2f}x" if {BEST, name} <= times.keys() else "-" for name in self.ours]
        print(f"{_line(self.columns, cells)}  {_rate_cell(results[self.ours[0]])}", flush=True)

    def print_means(self) -> None:
        for name in self.ours:
            means = []
            for peer in BEST, *self.peers:
                if speedups := [row[peer] / row[name] for row in self.rows if {peer, name} <= row.keys()]:
                    count = f" ({len(speedups)} of {len(self.rows)} rows)" if len(speedups) < len(self.rows) else ""
                    means.append(f"{statistics.geometric_mean(speedups):.2f}x {peer}{count}")
            if means:
                print(f"geometric mean, {name}: {', '.join(means)}")


class PrecisionTable:
    """A suite of 8-bit rows. The speedups are those of "8bit", and the best peer is one of 16 bits."""

    def __init__(self, suite: str, ours: Sequence[str], peers: Sequence[str]) -> None:
        fp8_peers = [name for name in peers if name == FP8_PEER]
        quantized = [with_precision(name, precision) for name in ours for precision in PRECISIONS]
        self.ours, self.peers = [*quantized, *ours], peers
        self.rounders = [*quantized, *fp8_peers]
        self.speedups: dict[tuple[str, str], list[float]] = {
            (with_precision(name, "8bit"), rival): [] for name in ours for rival in (name, BEST, *fp8_peers)
        }
        self.columns = [*self.ours, *peers, *(f"{name} / {rival}" for name, rival in self.speedups)]
        self.columns += [f"{name} error" for name in self.rounders]
        _print_heading(suite, self.columns, self.ours[0])

    def end_row(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        times = _times(results, [name for name in self.peers if name != FP8_PEER])
        cells = _time_cells(results, self.ours, self.peers)
        for (name, rival), speedups in self.speedups.items():
            if both_ran := {name, rival} <= times.keys():
                speedups.append(times[rival] / times[name])
            cells.append(f"{speedups[-1]:.2f}x" if both_ran else "-")
        cells += ["-" if (error := results[name].error) is None else f"{error:.3f}" for name in self.rounders]
        print(f"{_line(self.columns, cells)}  {_rate_cell(results[self.ours[0]])}", flush=True)

    def print_means(self) -> None:
        for (name, rival), speedups in self.speedups.items():
            if speedups:
                mean = statistics.geometric_mean(speedups)
                print(f"geometric mean, {name}: {mean:.2f}x {rival} over {len(speedups)} rows")


class CostTable:
    """A suite of features. A cost is the time with the feature over that of the plain call, less one."""

    def __init__(self, suite: str, ours: Sequence[str]) -> None:
        self.ours = ours
        self.decode_costs: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.columns = [column for name in ours for column in (name, plain_of(name), "cost")]
        _print_heading(suite, self.columns, ours[0])

    def end_row(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        cells = []
        for name in self.ours:
            result, plain = results[name], results.get(plain_of(name))
            cells += [_time_cell(result), _time_cell(plain) if plain else "-", "-"]
            if result.microseconds and plain and plain.microseconds:
                ratio = result.microseconds / plain.microseconds
                cells[-1] = f"{ratio - 1:+.1%}"
                if workload.decodes:
                    self.decode_costs[name, workload.feature].append(ratio)
        print(f"{_line(self.columns, cells)}  {_rate_cell(results[self.ours[0]])}", flush=True)

    def print_means(self) -> None:
        for (name, feature), ratios in self.decode_costs.items():
            if len(ratios) > 1:
                mean = statistics.geometric_mean(ratios) - 1
                print(f"geometric mean, {name}: {mean:+.1%} for {feature} over {len(ratios)} decode rows")


class GrowthTable:
    """A suite of lengths. Time per unit of work is relative to the first row that differs only in its lengths."""

    def __init__(self, suite: str, ours: Sequence[str]) -> None:
        self.ours = ours
        self.first_rates: dict[object, float] = {}
        self.columns = [column for name in ours for column in (name, "time / work", "workspace B / token")]
        _print_heading(suite, self.columns, ours[0])

    def end_row(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        series = workload.curve, dtype
        cells = []
        for name in self.ours:
            result = results[name]
            cells += [_time_cell(result), "-", "-"]
            if result.microseconds:
                cells[-2] = f"{self.first_rates.setdefault((name, series), result.rate) / result.rate:.3f}x"
            if result.workspace_bytes is not None:
                cells[-1] = f"{result.workspace_bytes / int(workload.lengths().sum()):.1f}"
        print(f"{_line(self.columns, cells)}  {_rate_cell(results[self.ours[0]])}", flush=True)

    def print_means(self) -> None:
        pass


class CsvFile:
    def __init__(self, file: TextIO) -> None:
        self.file, self.writer = file, csv.writer(file)
        self.writer.writerow(COLUMNS)

    def add(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        w = workload
        row = (
            _hardware(w.device),
            as_text(w.suite),
            as_text(w.name),
            w.feature,
            w.kv_len,
            int(w.lengths().sum()),
            name_of(dtype),
        )
        for name, result in results.items():
            figures = ["", "", "", ""]
            if result.microseconds:
                figures = [f"{result.microseconds:.2f}", f"{result.rate:.4g}", result.unit, f"{result.share:.4g}"]
            error = "" if result.error is None else f"{result.error:.2e}"
            note = as_text(result.note.partition("\n")[0])
            self.writer.writerow([*row, name, result.status, *figures, result.workspace_bytes, error, note])
        self.file.flush()


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain_of(name: str) -> str:
    """The name of a contender's call without the row's feature."""
    return "plain" if name == "foveal" else f"{name} plain"


def with_precision(name: str, precision: str) -> str:
    return precision if name == "foveal" else f"{name} {precision}"


def begin_row(label: str) -> None:
    print(f"{label:{LABEL_WIDTH}}", end="", flush=True)


def _print_heading(suite: str, columns: Sequence[str], rated: str) -> None:
    print(f"\n{suite + ', microseconds':{LABEL_WIDTH}}{_line(columns, columns)}  rate of {rated}")


def _line(columns: Sequence[str], cells: Sequence[str]) -> str:
    return "".join(f"{cell:>{max(len(column), 8) + 2}}" for column, cell in zip(columns, cells, strict=True))


def _times(results: dict[str, Result], peers: Sequence[str]) -> dict[str, float]:
    """Of those that ran, and of the best of these peers."""
    times = {name: result.microseconds for name, result in results.items() if result.microseconds}
    peer_times = [times[name] for name in peers if name in times]
    return times | ({BEST: min(peer_times)} if peer_times else {})


def _time_cells(results: dict[str, Result], ours: Sequence[str], peers: Sequence[str]) -> list[str]:
    """A peer may refuse a row."""
    refused = {name for name in peers if results[name].status == "failed"}
    return ["-" if name in refused else _time_cell(results[name]) for name in (*ours, *peers)]


def _time_cell(result: Result) -> str:
    if result.microseconds:
        return f"{result.microseconds:.{2 if result.microseconds < 100 else 0}f}"
    return result.status.upper()


def _rate_cell(result: Result) -> str:
    return f"{result.rate:.0f} {result.unit}, {result.share:.0%} of the limit" if result.microseconds else "-"


@cache
def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return _core.describe_machine().partition("\n")[0].replace("cpu:", "CPU:")

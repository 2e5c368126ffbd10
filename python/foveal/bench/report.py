"""The table and the CSV file."""

import csv
import statistics
from collections.abc import Sequence
from typing import TextIO

import torch

from foveal.bench.measure import Result
from foveal.bench.workloads import Workload

BEST = "best peer"
LABEL_WIDTH = 38
COLUMNS = "suite", "name", "dtype", "contender", "status", "microseconds", "rate", "unit", "error", "note"


class Table:
    """One suite, printed row by row. A speedup is a peer's time over Foveal's."""

    def __init__(self, suite: str, ours: Sequence[str], peers: Sequence[str]) -> None:
        self.ours, self.peers = ours, peers
        self.rows: list[dict[str, float]] = []
        self.columns = [*ours, *peers, *(f"{name} / best" for name in ours)]
        print(f"\n{suite + ', microseconds':{LABEL_WIDTH}}{self._line(self.columns)}  rate of {ours[0]}")

    def _line(self, cells: Sequence[str]) -> str:
        return "".join(f"{cell:>{max(len(column), 8) + 2}}" for column, cell in zip(self.columns, cells, strict=True))

    def begin_row(self, label: str) -> None:
        print(f"{label:{LABEL_WIDTH}}", end="", flush=True)

    def end_row(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        times = {name: result.microseconds for name, result in results.items() if result.microseconds}
        if peer_times := [times[name] for name in self.peers if name in times]:
            times[BEST] = min(peer_times)
        self.rows.append(times)
        cells = [self._time_cell(name, results[name]) for name in (*self.ours, *self.peers)]
        cells += [f"{times[BEST] / times[name]:.2f}x" if {BEST, name} <= times.keys() else "-" for name in self.ours]
        rate = "{:.0f} {}".format(*workload.rate(times[self.ours[0]], dtype)) if self.ours[0] in times else "-"
        print(f"{self._line(cells)}  {rate}", flush=True)

    def _time_cell(self, name: str, result: Result) -> str:
        if result.microseconds:
            return f"{result.microseconds:.{2 if result.microseconds < 100 else 0}f}"
        return "-" if result.status == "failed" and name in self.peers else result.status.upper()

    def print_means(self) -> None:
        for name in self.ours:
            means = []
            for peer in BEST, *self.peers:
                if speedups := [row[peer] / row[name] for row in self.rows if {peer, name} <= row.keys()]:
                    count = f" ({len(speedups)} of {len(self.rows)} rows)" if len(speedups) < len(self.rows) else ""
                    means.append(f"{statistics.geometric_mean(speedups):.2f}x {peer}{count}")
            if means:
                print(f"geometric mean, {name}: {', '.join(means)}")


class CsvFile:
    def __init__(self, file: TextIO) -> None:
        self.file, self.writer = file, csv.writer(file)
        self.writer.writerow(COLUMNS)

    def add(self, workload: Workload, dtype: torch.dtype, results: dict[str, Result]) -> None:
        for name, result in results.items():
            figures = ["", "", ""]
            if result.microseconds:
                rate, unit = workload.rate(result.microseconds, dtype)
                figures = [f"{result.microseconds:.2f}", f"{rate:.4g}", unit]
            error = "" if result.error is None else f"{result.error:.2e}"
            row = workload.suite, workload.name, name_of(dtype), name, result.status
            self.writer.writerow([*row, *figures, error, result.note.partition("\n")[0]])
        self.file.flush()


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

"""A suite's results as records: for its table, and for the CSV file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from statistics import geometric_mean
from typing import NamedTuple

import torch

from foveal import _core
from foveal._tools.bench.contenders import FP8_PEER, PEER_NAMES, plain_of, with_precision
from foveal._tools.bench.measure import Result
from foveal._tools.bench.report import print_table
from foveal._tools.bench.workloads import EIGHT_BIT, Described, Workload

BEST = "best peer"  # of those with 16-bit products
ROW_COLUMNS = "hardware", "suite", "name", "feature", "kv_len", "keys", "dtype"
FIGURES = "microseconds", "rate", "unit", "share", "workspace_bytes", "error"
COLUMNS = *ROW_COLUMNS, "contender", "status", *FIGURES, "note"


class Row(NamedTuple):
    workload: Workload
    dtype: str
    results: dict[str, Result]  # by contender

    @property
    def label(self) -> str:
        return f"{self.workload.name} {self.dtype}"

    def ratio(self, numerator: str, denominator: str) -> float | None:
        """Of two contenders' times, if both ran. Either may be BEST."""
        times = {name: result.microseconds for name, result in self.results.items() if result.microseconds}
        if peer_times := [times[name] for name in times if name in PEER_NAMES and name != FP8_PEER]:
            times[BEST] = min(peer_times)
        return times[numerator] / times[denominator] if {numerator, denominator} <= times.keys() else None


def csv_records(w: Described, dtype: str, results: Mapping[str, Result]) -> Iterator[dict[str, object]]:
    cells = _hardware(w.device), w.suite, w.name, w.feature, w.kv_len, w.keys, dtype
    for name, result in results.items():
        record: dict[str, object] = dict(zip(ROW_COLUMNS, cells, strict=True))
        for figure in FIGURES:
            value = getattr(result, figure)
            record[figure] = f"{value:.6g}" if isinstance(value, float) else value
        yield record | {"contender": name, "status": result.status, "note": result.note.partition("\n")[0]}


def print_suite(rows: Sequence[Row], ours: Sequence[str]) -> None:
    """`ours` names Foveal's backends. Under the table come the geometric means of its ratios."""
    records = [{f"{row.workload.suite}, microseconds": row.label} | time_cells(row.results) for row in rows]
    means: list[str] = []
    for name in ours:
        if rows[0].workload.grows:
            _add_growth(name, rows, records)
        elif any(row.results.keys() & PEER_NAMES or row.workload.feature == EIGHT_BIT for row in rows):
            means += _add_speedups(name, rows, records)
        else:
            means += _add_costs(name, rows, records)
    for row, record in zip(rows, records, strict=True):
        name, first = next(iter(row.results.items()))
        if first.rate:
            record[f"rate of {name}"] = f"{first.rate:.0f} {first.unit}, {first.share:.0%} of the limit"
    print_table(records)
    print(*means, sep="\n", flush=True)


def time_cells(results: Mapping[str, Result]) -> dict[str, str]:
    cells = {}
    for name, result in results.items():
        if time := result.microseconds:
            cells[name] = f"{time:.2f}" if time < 100 else f"{time:.0f}"
        else:  # a peer may refuse a row
            cells[name] = "-" if result.status == "failed" and name in PEER_NAMES else result.status.upper()
    return cells


def _add_speedups(name: str, rows: Sequence[Row], records: list[dict[str, str]]) -> Iterator[str]:
    """A speedup is a rival's time over Foveal's. In 8 bits it is that of "8bit", whose rivals include `name` itself."""
    is_8_bit = rows[0].workload.feature == EIGHT_BIT
    subject = with_precision(name, "8bit") if is_8_bit else name
    means = []
    for rival in (name,) * is_8_bit + (BEST, *PEER_NAMES):
        speedups = {i: speedup for i, row in enumerate(rows) if (speedup := row.ratio(rival, subject))}
        for i in speedups if rival in (name, BEST, FP8_PEER) else ():
            records[i][f"{subject} / {rival}"] = f"{speedups[i]:.2f}x"
        if speedups:
            count = f" ({len(speedups)} of {len(rows)} rows)" if len(speedups) < len(rows) else ""
            means.append(f"{geometric_mean(speedups.values()):.2f}x {rival}{count}")
    for row, record in zip(rows, records, strict=True) if is_8_bit else ():
        for rounded in subject, with_precision(name, "int8"), with_precision(name, "fp8"), FP8_PEER:
            if (result := row.results.get(rounded)) and result.error is not None:
                record[f"{rounded} error"] = f"{result.error:.3f}"
    if means:
        yield f"geometric mean, {subject}: {', '.join(means)}"


def _add_costs(name: str, rows: Sequence[Row], records: list[dict[str, str]]) -> Iterator[str]:
    """A cost is the time with a feature over that of the plain call, less one."""
    in_decode = defaultdict(list)
    for row, record in zip(rows, records, strict=True):
        if ratio := row.ratio(name, plain_of(name)):
            record[f"{name} cost"] = f"{ratio - 1:+.1%}"
            if row.workload.decodes:
                in_decode[row.workload.feature].append(ratio)
    for feature, each in in_decode.items():
        if len(each) > 1:
            yield f"geometric mean, {name}: {geometric_mean(each) - 1:+.1%} for {feature} over {len(each)} decode rows"


def _add_growth(name: str, rows: Sequence[Row], records: list[dict[str, str]]) -> None:
    """Time per unit of work is relative to the first row that differs only in its lengths."""
    first_rates: dict[object, float] = {}
    for (workload, dtype, results), record in zip(rows, records, strict=True):
        if rate := results[name].rate:
            record[f"{name} time / work"] = f"{first_rates.setdefault((workload.curve, dtype), rate) / rate:.3f}x"
        if (size := results[name].workspace_bytes) is not None:
            record[f"{name} workspace B / token"] = f"{size / workload.keys:.1f}"


@cache
def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return _core.describe_machine().partition("\n")[0].replace("cpu:", "CPU:")

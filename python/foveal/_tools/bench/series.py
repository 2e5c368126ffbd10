"""Reads the CSV files of `foveal bench` and `foveal race`, and finds the charts' ratios. No ratio spans two runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from foveal._tools.bench import host, models, sheet
from foveal._tools.bench.contenders import FP8_PEER, PEER_NAMES, plain_of, with_precision
from foveal._tools.bench.summary import COLUMNS
from foveal._tools.bench.workloads import EIGHT_BIT, GROWTH

PORTABLE = "cuda-portable"
USUAL = "cpu", "cuda-hopper", "foveal"  # the names under which Foveal's usual kernels run
_MODEL_COLUMNS = "name", "compiled", "sdpa_ms", "fused_ms", "difference"
_NUMBERS = "kv_len keys microseconds rate share workspace_bytes sdpa_ms fused_ms difference of_sdpa"

Line: TypeAlias = dict[str, str]


class Key(NamedTuple):
    suite: str
    dtype: str
    variant: str = ""  # "portable", "8bit", "8bit-fp8" or "compiled"


class Bar(NamedTuple):
    ratio: float | None  # None if Foveal failed, or no rival ran
    rival: str = ""
    share: float | None = None  # Foveal's, of the hardware's limit


@dataclass
class Series:
    """A speedup is the rival's time over Foveal's, and a cost the reverse."""

    kind: Literal["speedup", "cost"]
    against: str
    hardware: str
    rivals: set[str] = field(default_factory=set)  # all that were timed
    bars: dict[str, Bar] = field(default_factory=dict)


class Point(NamedTuple):
    rate: float
    workspace_per_token: float


@dataclass
class Results:
    series: dict[Key, Series] = field(default_factory=dict)
    curves: dict[str, dict[int, Point]] = field(default_factory=lambda: defaultdict(dict))  # of growth, by tokens

    def add(self, key: Key, new: Series, row: str, bar: Bar) -> None:
        series = self.series.setdefault(key, new)
        series.rivals |= new.rivals
        if bar.ratio or bar.share is None or row not in series.bars:  # a run without peers erases nothing
            series.bars[row] = bar


def read(paths: Sequence[Path]) -> Results:
    """Where files have the same row, the last counts."""
    results = Results()
    for path in paths:
        rows = sheet.rows(path, COLUMNS, _MODEL_COLUMNS, host.COLUMNS, advice="pass a file that foveal bench wrote")
        contenders: dict[tuple[str, ...], dict[str, Line]] = defaultdict(dict)  # of each row
        for line in map(_line, rows):
            if line.keys() >= set(COLUMNS):
                contenders[line["suite"], line["name"], line["dtype"]][line["contender"]] = line
            elif line.keys() >= set(_MODEL_COLUMNS):
                _add_model(results, line)
            else:
                _add_host_call(results, line)
        for each in contenders.values():
            _add_row(results, each)
    return results


def _line(row: sheet.Row) -> Line:
    if row.is_short:
        raise ValueError(f"line {row.line} of {row.path} is cut short; delete it")
    line = {name: cell.removeprefix("'") for name, cell in row.cells.items()}
    for name in filter(line.get, _NUMBERS.split()):
        line[name] = line[name].replace(",", ".") if row.delimiter == ";" else line[name]
        try:
            float(line[name])
        except ValueError:
            raise ValueError(f"{row.place}: {name} is {row.cells[name]!r}; use a plain number") from None
    return line


def _add_row(results: Results, lines: dict[str, Line]) -> None:
    row = next(iter(lines.values()))
    times = {name: float(line["microseconds"]) for name, line in lines.items() if line["microseconds"]}
    peers = [name for name in PEER_NAMES if name != FP8_PEER]

    def add(variant: str, kind: Literal["speedup", "cost"], against: str, ours: str, rivals: Sequence[str]) -> None:
        rival = min((name for name in rivals if name in times), key=times.__getitem__, default="")
        ratio = times[rival] / times[ours] if rival and ours in times else None
        share = float(lines[ours]["share"]) if ours in times else None
        bar = Bar(ratio, rival, share) if kind == "speedup" else Bar(ratio and 1 / ratio, "", share)
        series = Series(kind, against, row["hardware"], times.keys() & rivals)
        results.add(Key(row["suite"], row["dtype"], variant), series, row["name"], bar)

    for ours in filter(lines.__contains__, USUAL):
        if row["suite"].endswith(GROWTH):
            _add_point(results, lines[ours])
        elif row["feature"] == EIGHT_BIT:
            add("8bit", "speedup", "the fastest 16-bit peer", with_precision(ours, "8bit"), peers)
            add("8bit-fp8", "speedup", "FlashAttention-3 in FP8", with_precision(ours, "8bit"), [FP8_PEER])
        elif plain_of(ours) in lines:
            add("", "cost", "the plain call", ours, [plain_of(ours)])
        elif others := [name for name in lines if name not in (*USUAL, PORTABLE, FP8_PEER)]:
            add("", "speedup", "the fastest peer", ours, others)
    if {PORTABLE, "flash"} <= lines.keys() and not row["feature"]:
        add("portable", "speedup", "torch's FlashAttention-2", PORTABLE, ["flash"])


def _add_point(results: Results, line: Line) -> None:
    if line["rate"]:
        name, tokens = line["name"].rpartition("-")[0] or line["name"], float(line["keys"])
        point = Point(float(line["rate"]), float(line["workspace_bytes"] or 0) / tokens)
        results.curves[f"{name}, {line['dtype']}"][int(float(line["kv_len"]))] = point


def _add_model(results: Results, line: Line) -> None:
    key = Key(models.SUITE, "bfloat16", "compiled" if line["compiled"].lower() == "true" else "")
    agrees = float(line["difference"]) <= models.MOST_DIFFERENCE
    bar = Bar(float(line["sdpa_ms"]) / float(line["fused_ms"]) if agrees else None, "sdpa")
    results.add(key, Series("speedup", "SDPA with a static cache", ""), line["name"], bar)


def _add_host_call(results: Results, line: Line) -> None:
    if line["call"] != "sdpa":
        row, bar = f"{line['call']}, {line['shape']}", Bar(float(line["of_sdpa"]))
        results.add(Key(host.SUITE, "bfloat16"), Series("cost", "that of torch's SDPA", ""), row, bar)

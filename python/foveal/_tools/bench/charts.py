"""foveal bench --draw: draws saved results as SVG, in colours that read on a light page and on a dark one."""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from foveal._tools.bench.series import Bar, Key, Point, Results, Series, read
from foveal._tools.bench.sheet import refuse_overwriting
from foveal._tools.bench.workloads import DRAWN

INK, AHEAD, BEHIND = "#767e88", "#2f81e0", "#d9701a"
STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    "font.size": 10,
    "grid.color": INK,
    "grid.alpha": 0.2,
    "axes.axisbelow": True,
    "savefig.transparent": True,
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # and a name with $ is no formula
    "svg.hashsalt": "foveal",  # so that the same results give the same file
}
WIDTH = 8.5  # inches
TICKS = 0.1, 0.25, 0.5, 0.75, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 20, 50
NAMED_STEPS = 10  # the worst of the drawn steps


class Headline(NamedTuple):
    label: str
    suites: tuple[str, ...]
    dtype: str = "bfloat16"
    variant: str = ""


HEADLINES = (
    Headline("Prefill, bf16", ("prefill", "visual")),
    Headline("Prefill, fp16", ("prefill", "visual"), "float16"),
    Headline("Prefill, awkward shapes", ("unlisted",)),
    Headline("Prefill, 8 bits", ("eight-bit",), variant="8bit-fp8"),
    Headline("Prefill, portable kernel", ("prefill", "visual"), variant="portable"),
    Headline("Dense masks", ("masked",)),
    Headline("Decode", ("decode",)),
    Headline("Serving, drawn steps", (DRAWN,)),
    Headline("Serving, listed steps", ("listed",)),
    Headline("Serving, MLA", ("mla",)),
    Headline("Serving, shared prefixes", ("prefix",)),
    Headline("Decode step of a model", ("models",)),
    Headline("CPU, fp32", ("cpu",), "float32"),
    Headline("CPU, bf16", ("cpu",)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="CSV", help="results of foveal bench or foveal race")
    parser.add_argument("--into", type=Path, default=Path(), metavar="FOLDER", help="default: the current folder")


def run(args: argparse.Namespace) -> int:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        # A user's suite names a file, and never a path.
        figures = {args.into / f"{name.replace('/', '%2F')}.svg": each for name, each in _figures(read(args.files))}
        if not figures:
            files = ", ".join(map(str, args.files))
            raise ValueError(f"no row of {files} has a rival's time; run some rows with a peer")
        refuse_overwriting(figures, args.files, "--into")
        args.into.mkdir(parents=True, exist_ok=True)
        for path, figure in figures.items():
            figure.savefig(path, metadata={"Date": None})
            print(f"Wrote {path}.")
    return 0


def _figures(results: Results) -> Iterator[tuple[str, Figure]]:
    drawn = {key: series for key, series in results.series.items() if _ratios(series)}
    groups = {
        line.label: parts
        for line in HEADLINES
        if (parts := [drawn[key] for suite in line.suites if (key := Key(suite, line.dtype, line.variant)) in drawn])
    }
    if groups:
        yield "headline", _headline(groups)
    for key, series in drawn.items():
        yield "-".join(filter(None, key)), (_ranked if key.suite == DRAWN else _rows)(key, series)
    if results.curves:
        yield "growth", _growth(results.curves)


def _ratios(*parts: Series) -> list[float]:
    return [bar.ratio for series in parts for bar in series.bars.values() if bar.ratio]


def _rivals(parts: Sequence[Series], space: str) -> str:
    names = sorted(set().union(*(series.rivals for series in parts)))
    return parts[0].against + (f"{space}({', '.join(names)})" if "peer" in parts[0].against else "")


def _headline(groups: dict[str, list[Series]]) -> Figure:
    hardware = dict.fromkeys(series.hardware for parts in groups.values() for series in parts if series.hardware)
    figure, axes = _canvas(f"Foveal's speedup\n{'; '.join(hardware)}", len(groups), 0.46)
    means = [statistics.geometric_mean(_ratios(*parts)) for parts in groups.values()]
    edge = max(3, 1.1 * max(means))  # one far row would crowd all the others
    shown = []
    for y, (parts, mean) in enumerate(zip(groups.values(), means, strict=True)):
        ratios = [min(ratio, edge) for ratio in _ratios(*parts)]
        shown += ratios
        axes.barh(y, mean - 1, 0.66, left=1, color=_colour(mean), alpha=0.35)
        for number, ratio in enumerate(ratios):
            height = y + 0.11 * ((number + 2) % 5 - 2)
            axes.plot(ratio, height, ">" if ratio == edge else ".", color=_colour(ratio), markersize=6)
        _note(axes, y, f"{mean:.2f}x", 0, fontsize=12, fontweight="bold", color=_colour(mean))
        _note(axes, y, "over " + _rivals(parts, "\n"), 48, fontsize=9)
    _ratio_axes(axes, list(groups), shown)
    axes.set_xlabel("A dot is a row, and a bar their geometric mean. An arrow lies off the scale.")
    return figure


def _rows(key: Key, series: Series) -> Figure:
    is_cost = series.kind == "cost"
    figure, axes = _canvas(_title(key, series), len(series.bars), 0.24)
    for y, bar in enumerate(series.bars.values()):
        if bar.ratio:
            colour = _colour(1 / bar.ratio if is_cost else bar.ratio)
            axes.barh(y, bar.ratio - 1, 0.7, left=1, color=colour)
            _note(axes, y, f"{bar.ratio:.2f}x", 0, fontweight="bold", color=colour)
        _note(axes, y, _details(bar), 48, fontsize=9)
    _ratio_axes(axes, list(series.bars), _ratios(series))
    mean = statistics.geometric_mean(_ratios(series))
    axes.set_xlabel("Less is better." if is_cost else f"Geometric mean: {mean:.2f}x")
    return figure


def _ranked(key: Key, series: Series) -> Figure:
    """For more rows than can be labelled: a thin bar for each, the worst on top."""
    ranked = sorted((bar.ratio, name) for name, bar in series.bars.items() if bar.ratio)
    ratios = [ratio for ratio, _ in ranked]
    figure, axes = _canvas(_title(key, series), 1, 4.5)
    colours = list(map(_colour, ratios))
    axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], 0.8, left=1, color=colours)
    _ratio_axes(axes, [""] * len(ratios), ratios)
    worst = [f"{ratio:.2f}x  {name}" for ratio, name in ranked[:NAMED_STEPS]]
    axes.text(1.02, 1, "\n".join(["The worst", *worst]), transform=axes.transAxes, verticalalignment="top", fontsize=9)
    lost, absent = colours.count(BEHIND), len(series.bars) - len(ratios)
    label = f"A bar is a step. Geometric mean: {statistics.geometric_mean(ratios):.2f}x. Lost: {lost} of {len(ratios)}."
    axes.set_xlabel(label + (f"\nNot shown, since Foveal or every peer has no time: {absent}." if absent else ""))
    return figure


def _title(key: Key, series: Series) -> str:
    what = f"{'Time' if series.kind == 'cost' else 'Speedup'} over {_rivals([series], ' ')}"
    where = ", ".join(filter(None, (key.suite, key.dtype, key.variant.partition("-")[0], series.hardware)))
    return f"{what}\n{where}"


def _details(bar: Bar) -> str:
    if bar.ratio is None:
        return "no rival ran" if bar.share else "Foveal failed"
    share = f"{bar.share:.0%} of the limit" if bar.share else ""
    return ", ".join(filter(None, (share, bar.rival and f"vs {bar.rival}")))


def _growth(curves: dict[str, dict[int, Point]]) -> Figure:
    figure = Figure((WIDTH, 3.6), layout="constrained")
    time, workspace = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for name, curve in curves.items():
        tokens, points = zip(*sorted(curve.items()), strict=True)
        time.plot(tokens, [points[0].rate / point.rate for point in points], marker="o", label=name)
        workspace.plot(tokens, [point.workspace_per_token for point in points], marker="o")
    lengths = sorted({tokens for curve in curves.values() for tokens in curve})
    for axes, title in (time, "Time per unit of work, relative"), (workspace, "Workspace per token, in bytes"):
        axes.set(title=title, xscale="log", xlabel="tokens")
        axes.set_xticks(lengths, [f"{tokens / 1024:.3g}k" for tokens in lengths])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
        axes.grid(axis="y")
    time.legend(loc="lower left", fontsize=9)
    return figure


def _canvas(title: str, lines: int, line_height: float) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, 1.2 + lines * line_height), layout="constrained")
    figure.suptitle(title.strip(), x=0.01, horizontalalignment="left", fontsize=11)
    return figure, figure.add_subplot()


def _colour(speedup: float) -> str:
    return AHEAD if speedup >= 1 else BEHIND


def _note(axes: Axes, y: int, text: str, indent: float, **style: object) -> None:
    """In a column to the right of the bars."""
    place = {"xycoords": ("axes fraction", "data"), "xytext": (6 + indent, 0), "textcoords": "offset points"}
    axes.annotate(text, (1, y), verticalalignment="center", **place, **style)  # type: ignore[arg-type]


def _ratio_axes(axes: Axes, labels: Sequence[str], ratios: Sequence[float]) -> None:
    """Logarithmic, so that twice as fast and twice as slow look alike."""
    low, high = min(*ratios, 0.95) / 1.04, max(*ratios, 1.1) * 1.04
    ticks = [1.0]
    for tick in sorted(TICKS, key=lambda tick: (tick % 1 != 0, tick % 0.5 != 0)):  # round ones first
        if low <= tick <= high and all(max(tick / other, other / tick) > (high / low) ** 0.125 for other in ticks):
            ticks.append(tick)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(low, high), ylim=(len(labels) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    axes.axvline(1, color=INK, linewidth=1)

"""The goals for an H100, and how a race stands against them."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from statistics import geometric_mean
from typing import NamedTuple

from foveal._tools.bench.workloads import DRAWN
from foveal_benchmarks.race import drawn, listed
from foveal_benchmarks.race.measure import Raced
from foveal_benchmarks.race.step import Step


class Group(NamedTuple):
    label: str
    holds: Callable[[Step], bool]
    mean: float | None = None  # the goals
    worst: float | None = None
    steps: int | None = None  # that the goals need; by default the listed steps of the group


def _drawn(holds: Callable[[Step], object]) -> Callable[[Step], bool]:
    return lambda step: step.suite == DRAWN and bool(holds(step))


def _decodes(step: Step) -> set[bool]:
    return {request.decodes for request in step.requests}


GROUPS = (
    Group("drawn", lambda step: step.suite == DRAWN, 1.4, 0.95, drawn.STEPS),
    Group("  decode alone", _drawn(lambda step: _decodes(step) == {True})),
    Group("  prompts alone", _drawn(lambda step: _decodes(step) == {False})),
    Group("  mixed", _drawn(lambda step: _decodes(step) == {True, False})),
    Group("  with drafts", _drawn(lambda step: any(each.decodes and each.tokens > 1 for each in step.requests))),
    Group("  with an FP8 cache", _drawn(lambda step: step.layer.fp8)),
    Group("  with a window", _drawn(lambda step: step.layer.window)),
    Group("listed", lambda step: step.suite == "listed", 1.3, 1.0),
    Group("  prompts-head512", lambda step: step.name == "prompts-head512", 3.0),
    Group("mla", lambda step: step.suite == "mla", 1.1, 1.0),
    Group("sparse", lambda step: step.suite == "sparse"),
    Group("  sparse-decode-b8", lambda step: step.name == "sparse-decode-b8", 2.0),
    Group("  sparse-decode-b64", lambda step: step.name == "sparse-decode-b64", 1.3),
    Group("  sparse-prefill", lambda step: step.name == "sparse-prefill", 1.05),
    Group("  with 8 and 16 heads", lambda step: step.suite == "sparse" and step.layer.q_heads <= 16, 1.0, 1.0),
    Group("prefix", lambda step: step.suite == "prefix", 2.2, 1.5),
)

MOST_COST = {"unshared-*": 0.02, "keys-32k-to-320k": 0.1}  # of each such step


def cost_cells(raced: Raced, is_judged: bool) -> dict[str, str]:
    if raced.cost is None:
        return {"cost": "-"}
    cells = {"cost": f"{raced.cost:+.1%}"}
    if is_judged:
        (most,) = (most for pattern, most in MOST_COST.items() if fnmatchcase(raced.step.name, pattern))
        cells |= {"goal": f"{most:+.0%}", "verdict": "met" if raced.cost <= most else "missed"}
    return cells


def records(races: Sequence[Raced], is_judged: bool) -> Iterator[dict[str, str]]:
    """One for each group that has a step in the race."""
    for group in GROUPS:
        members = [raced for raced in races if group.holds(raced.step)]
        if not members:
            continue
        ratios = {raced.step.name: raced.ratio for raced in members if raced.ratio}
        record = {"best peer / foveal": group.label, "steps": f"{len(ratios)} of {len(members)}"}
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            record["lost"] = str(sum(ratio < 1 for ratio in ratios.values()))
            record["geometric mean"] = f"{geometric_mean(ratios.values()):.3f}x"
            record |= {"worst": f"{ratios[worst]:.3f}x", "worst step": worst}
        if group.mean and is_judged:
            goals = ", ".join(f"{goal:g}x" for goal in (group.mean, group.worst) if goal)
            record |= {"goals": goals, "verdict": verdict(group, members)}
        yield record


def verdict(group: Group, members: Sequence[Raced]) -> str:
    """A step counts only if Foveal and each of the step's own peers have a time."""
    ratios = [raced.ratio for raced in members if raced.ratio and all(map(raced.time, raced.step.peers))]
    needed = max(group.steps or sum(map(group.holds, listed.STEPS)), len(members))
    if len(ratios) < needed:
        return f"incomplete: {len(ratios)} of {needed} count"
    return "met" if geometric_mean(ratios) >= (group.mean or 0) and min(ratios) >= (group.worst or 0) else "missed"

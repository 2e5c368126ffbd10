"""What a race prints at its end. The CSV file has the rest."""

from collections import defaultdict
from collections.abc import Sequence

from foveal._tools.bench.report import print_table
from foveal._tools.bench.summary import time_cells
from foveal._tools.bench.workloads import DRAWN
from foveal_benchmarks.race import goals
from foveal_benchmarks.race.measure import Raced
from foveal_benchmarks.race.ours import FOVEAL

SHOWN_DRAWN_STEPS = 15
NAMED_STEPS = 3  # beside a reason


def print_summary(races: Sequence[Raced], is_judged: bool) -> None:
    drawn = sorted((raced for raced in races if raced.step.suite == DRAWN), key=lambda raced: raced.ratio or 0)
    if worst := drawn[:SHOWN_DRAWN_STEPS]:
        print_table([_record("the worst drawn, microseconds", each) | {"step": each.step.feature} for each in worst])
    if others := [raced for raced in races if raced.step.suite != DRAWN and not raced.step.plain]:
        print_table([_record("microseconds", raced) for raced in others])
    if groups := list(goals.records(races, is_judged)):
        print_table(groups)
    if costs := [raced for raced in races if raced.step.plain]:
        print_table(
            [
                {"microseconds": each.step.name} | time_cells(each.results) | goals.cost_cells(each, is_judged)
                for each in costs
            ]
        )

    steps_of = defaultdict(list)
    for step, results in races:
        for name, result in results.items():
            if result.note:
                steps_of[name, result.status, result.note.partition("\n")[0]].append(step.name)
    for (name, status, note), steps in steps_of.items():
        more = f" and {len(steps) - NAMED_STEPS} more" if len(steps) > NAMED_STEPS else ""
        print(f"{name}, {status} on {', '.join(steps[:NAMED_STEPS])}{more}: {note}")


def _record(title: str, raced: Raced) -> dict[str, str]:
    share = raced.results[FOVEAL].share
    return {
        title: raced.step.name,
        "best peer / foveal": f"{raced.ratio:.2f}x" if raced.ratio else "-",
        "of the limit": f"{share:.0%}" if share else "-",
        **time_cells(raced.results),
    }

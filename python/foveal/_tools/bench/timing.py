"""Times several runners side by side."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from foveal._tools.bench.contenders import Runner

MOST_CALLS = 40  # in a graph, unless there are more copies of the cache
GRAPH_MS = 4  # long enough to hide its launch


@dataclass(frozen=True)
class Lap:
    """The unit that a round repeats."""

    run: Callable[[], object]
    calls: int
    milliseconds: float  # a first estimate


def milliseconds(action: Callable[[], object], device: str, repeats: int = 1) -> float:
    if device == "cpu":
        begin = time.perf_counter()
        for _ in range(repeats):
            action()
        return 1e3 * (time.perf_counter() - begin)
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        action()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop))


def lap_of(runner: Runner, copies: int, device: str) -> Lap:
    """On a GPU it is a CUDA graph, so the current stream must not be the default one."""
    if device == "cpu":
        turn = 0

        def next_call() -> None:
            nonlocal turn
            runner(turn := (turn + 1) % copies)

        return Lap(next_call, 1, milliseconds(next_call, device))

    calls = min(int(GRAPH_MS / milliseconds(lambda: runner(0), device)) + 1, MOST_CALLS)
    calls = max(calls // copies, 1) * copies
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in range(calls):
            runner(call % copies)
    finally:
        graph.capture_end()
    graph.replay()
    return Lap(graph.replay, calls, milliseconds(graph.replay, device))


def race(laps: dict[str, Lap], device: str, rounds: int, round_ms: float) -> dict[str, float]:
    """The median microseconds per call. The order changes every round: at its power limit a GPU favours some places."""
    times: dict[str, list[float]] = {name: [] for name in laps}
    for _ in range(rounds):
        for name, lap in random.sample(list(laps.items()), len(laps)):
            repeats = max(int(round_ms / lap.milliseconds), 1)
            times[name].append(1e3 * milliseconds(lap.run, device, repeats) / repeats / lap.calls)
    return {name: statistics.median(each) for name, each in times.items()}

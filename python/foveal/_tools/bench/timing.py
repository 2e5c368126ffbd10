"""Times several calls in interleaved rounds."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch

from foveal._tools import flags

MOST_CALLS = 40  # in a graph, unless there are more copies of the cache
SPIN_MS = 50  # longer than the threads of OpenMP or ONNX Runtime spin
GRAPH_MS = 4  # long enough to hide a graph's launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that times something."""
    add = parser.add_argument
    add("--rounds", type=flags.positive, default=7, help="of which the median counts (default: %(default)s)")
    add("--round-ms", type=flags.duration, default=25, help="each contender's time in a round (default: %(default)s)")
    add("--csv", type=Path, default=Path("foveal-bench.csv"), help="where results go (default: %(default)s)")


def require_gpu() -> str:
    """Prints the GPU's name, and returns its torch device."""
    if not torch.cuda.is_available():
        raise ValueError("this benchmark needs a GPU, and torch finds none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    return "cuda"


@dataclass(frozen=True)
class Burst:
    """What a round repeats: on a GPU a CUDA graph of several calls, and on a CPU one call."""

    run: Callable[[], object]
    calls: int
    milliseconds: float  # a first estimate


def burst_of(runner: Callable[[int], object], copies: int, device: str) -> Burst:
    """`runner` takes the index of a copy of the cache. On a GPU, call this under `side_stream`."""
    if device == "cpu":
        turns = count(1)

        def next_call() -> None:
            runner(next(turns) % copies)

        return Burst(next_call, 1, _milliseconds(next_call, device))

    calls = min(int(GRAPH_MS / _milliseconds(lambda: runner(0), device)) + 1, MOST_CALLS)
    calls = max(calls // copies, 1) * copies
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in range(calls):
            runner(call % copies)
    finally:
        graph.capture_end()
    graph.replay()
    return Burst(graph.replay, calls, _milliseconds(graph.replay, device))


@dataclass(frozen=True)
class Timer:
    """Its results are the median microseconds of a call."""

    rounds: int
    round_ms: float

    def time_bursts(self, bursts: Mapping[str, Burst], device: str) -> dict[str, float]:
        """Each round has another order, since a GPU at its power limit runs some places in the order faster."""
        times: dict[str, list[float]] = {name: [] for name in bursts}
        for _ in range(self.rounds):
            for name, burst in random.sample(list(bursts.items()), len(bursts)):
                repeats = max(int(self.round_ms / burst.milliseconds), 1)
                if device == "cpu":  # the last contender's idle threads spin for a while, and would take the cores
                    time.sleep(min(2 * self.round_ms, SPIN_MS) / 1e3)
                    burst.run()
                times[name].append(1e3 * _milliseconds(burst.run, device, repeats) / repeats / burst.calls)
        return {name: statistics.median(each) for name, each in times.items()}

    def time_calls(self, calls: Mapping[str, Callable[[], object]], device: str) -> dict[str, float]:
        def warm_burst(call: Callable[[], object]) -> Burst:
            call()
            return burst_of(lambda _: call(), 1, device)

        torch.get_device_module(device).synchronize()  # the calls' inputs were made on another stream
        with side_stream(device):
            return self.time_bursts({name: warm_burst(call) for name, call in calls.items()}, device)


def side_stream(device: str) -> AbstractContextManager[Any]:
    """A graph cannot be captured on the default stream."""
    if device == "cpu":
        return nullcontext()
    torch.cuda.empty_cache()  # the last workload's graphs left pools that nothing else can use
    return torch.cuda.stream(_stream())


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _milliseconds(action: Callable[[], object], device: str, repeats: int = 1) -> float:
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

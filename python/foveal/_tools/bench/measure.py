"""Checks and times the contenders of one row."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foveal._tools.bench import timing
from foveal._tools.bench.contenders import PEER_NAMES, Runner
from foveal._tools.bench.inputs import ROTATED_BYTES, Inputs
from foveal._tools.bench.mixed import MixedInputs
from foveal._tools.bench.workloads import MIXED, Workload

COMPILING_THREADS = 12
PEER_ROUNDING = (
    1e-5  # a peer's long float32 sums may miss Foveal's contract, and must not keep the peer out of the race
)

Entry = tuple[Workload, Callable[[Any], Runner]]  # a contender, and the workload whose inputs it takes


@dataclass
class Result:
    status: Literal["ok", "wrong", "failed", "refused"]
    microseconds: float | None = None
    error: float | None = None
    note: str = ""
    workspace_bytes: int | None = None
    rate: float | None = None
    unit: str = ""
    share: float | None = None  # of the hardware's limit


class Entrant(NamedTuple):
    """A contender, bound to its inputs."""

    prepare: Callable[[], Runner]
    error: Callable[[Tensor], tuple[float, float]]  # of a result, and the most that is allowed
    copies: int  # of the cache


def measure(entries: Mapping[str, Entry], dtype: torch.dtype, timer: timing.Timer) -> dict[str, Result]:
    workloads = {workload for workload, _ in entries.values()}
    (device,) = {workload.device for workload in workloads}
    with timing.side_stream(device):
        inputs_of = {workload: _inputs_of(workload, dtype, ROTATED_BYTES) for workload in workloads}
        entrants = {}
        for name, (workload, contender) in entries.items():
            inputs = inputs_of[workload]
            entrants[name] = Entrant(partial(contender, inputs), inputs.error, inputs.copies)
        return check_and_time(entrants, device, timer)


def check_and_time(entrants: Mapping[str, Entrant], device: str, timer: timing.Timer) -> dict[str, Result]:
    """Times only the entrants whose results are right. Call this under `timing.side_stream`."""
    results, bursts = {}, {}
    runners = []  # they own the memory that their graphs use
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every backend that it passes over
        for name, entrant in entrants.items():
            try:
                runners.append(entrant.prepare())
                error, limit = entrant.error(runners[-1](0))
                if error <= limit or (name in PEER_NAMES and error <= PEER_ROUNDING):
                    workspace_bytes = _workspace_bytes(runners[-1]) if device == "cuda" else None
                    bursts[name] = timing.burst_of(runners[-1], entrant.copies, device)
                    results[name] = Result("ok", error=error, workspace_bytes=workspace_bytes)
                else:
                    results[name] = Result("wrong", error=error, note=f"the error is {error:.1e}, above {limit:.1e}")
            except Exception as failure:  # a peer's refusal can be of any type
                results[name] = Result("failed", note=f"{type(failure).__name__}: {failure}".strip())
        for name, microseconds in timer.time_bursts(bursts, device).items():
            results[name].microseconds = microseconds
        # A peer's traceback may keep this frame alive, and destroying a graph during a later capture breaks that.
        bursts.clear()
    return results


def _inputs_of(workload: Workload, dtype: torch.dtype, rotated_bytes: int) -> Inputs | MixedInputs:
    return (MixedInputs if workload.feature == MIXED else Inputs)(workload, dtype, rotated_bytes)


def _workspace_bytes(runner: Runner) -> int:
    """The most memory that a call takes from torch's allocator, less its result."""
    torch.cuda.reset_peak_memory_stats()
    _result = runner(0)
    requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    return int(requested["peak"] - requested["current"])


def compile_ahead(calls: Iterable[tuple[Entry, torch.dtype]]) -> None:
    def call(entry: Entry, dtype: torch.dtype) -> None:
        workload, contender = entry
        contender(_inputs_of(workload, dtype, rotated_bytes=0))(0)

    call_side_by_side(partial(call, entry, dtype) for entry, dtype in calls)


def call_side_by_side(calls: Iterable[Callable[[], object]]) -> None:
    """In threads, so that the calls' kernels compile together. `check_and_time` meets any failure again."""
    with ThreadPoolExecutor(COMPILING_THREADS) as pool:
        for call in calls:
            pool.submit(call)
    torch.cuda.synchronize()

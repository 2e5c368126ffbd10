"""Checks and times the contenders of one row."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import torch

from foveal._tools.bench import timing
from foveal._tools.bench.contenders import Runner
from foveal._tools.bench.inputs import ROTATED_BYTES, Inputs
from foveal._tools.bench.mixed import MixedInputs
from foveal._tools.bench.workloads import MIXED, Workload

COMPILING_THREADS = 12

Entry = tuple[Workload, Callable[[Any], Runner]]  # a contender, and the workload whose inputs it takes


@dataclass
class Result:
    status: Literal["ok", "wrong", "failed"]
    microseconds: float | None = None
    error: float | None = None
    note: str = ""
    workspace_bytes: int | None = None
    rate: float | None = None
    unit: str = ""
    share: float | None = None  # of the hardware's limit


def measure(entries: Mapping[str, Entry], dtype: torch.dtype, timer: timing.Timer) -> dict[str, Result]:
    results, bursts = {}, {}
    runners = []  # they own the memory that their graphs use
    workloads = {workload for workload, _ in entries.values()}
    (device,) = {workload.device for workload in workloads}
    with timing.side_stream(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every backend that it passes over
        inputs_of = {workload: _inputs_of(workload, dtype, ROTATED_BYTES) for workload in workloads}
        for name, (workload, contender) in entries.items():
            inputs = inputs_of[workload]
            try:
                runners.append(contender(inputs))
                error, limit = inputs.error(runners[-1](0))
                if error <= limit:
                    workspace_bytes = _workspace_bytes(runners[-1]) if device == "cuda" else None
                    bursts[name] = timing.burst_of(runners[-1], inputs.copies, device)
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
    """Makes each call once, in threads, so that kernels compile side by side. `measure` meets any failure again."""

    def call(entry: Entry, dtype: torch.dtype) -> None:
        workload, contender = entry
        contender(_inputs_of(workload, dtype, rotated_bytes=0))(0)

    with ThreadPoolExecutor(COMPILING_THREADS) as pool:
        for entry, dtype in calls:
            pool.submit(call, entry, dtype)
    torch.cuda.synchronize()

"""Checks and times the contenders of one row."""

import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from foveal.bench import timing
from foveal.bench.contenders import Contender
from foveal.bench.inputs import Inputs
from foveal.bench.workloads import Workload

COMPILING_THREADS = 12

Entry = tuple[Workload, Contender]


@dataclass
class Result:
    status: Literal["ok", "wrong", "failed"]
    microseconds: float | None = None
    error: float | None = None
    note: str = ""


def measure(entries: Mapping[str, Entry], dtype: torch.dtype, rounds: int, round_ms: float) -> dict[str, Result]:
    results, laps = {}, {}
    runners = []  # they own the memory that their graphs use
    workloads = {workload for workload, _ in entries.values()}
    (device,) = {workload.device for workload in workloads}
    with side_stream(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every backend that it passes over
        inputs_of = {workload: Inputs(workload, dtype) for workload in workloads}
        for name, (workload, contender) in entries.items():
            inputs = inputs_of[workload]
            try:
                runners.append(contender(inputs))
                error, limit = inputs.error(runners[-1](0))
                if error <= limit:
                    laps[name] = timing.lap_of(runners[-1], inputs.copies, device)
                    results[name] = Result("ok", error=error)
                else:
                    results[name] = Result("wrong", error=error, note=f"the error is {error:.1e}, above {limit:.1e}")
            except Exception as failure:  # peers refuse a workload in every way
                results[name] = Result("failed", note=f"{type(failure).__name__}: {failure}".strip())
        for name, microseconds in timing.race(laps, device, rounds, round_ms).items():
            results[name].microseconds = microseconds
        laps.clear()  # a peer's traceback may keep this frame, and a graph that is collected later breaks a capture
    return results


def compile_ahead(calls: Iterable[tuple[Entry, torch.dtype]]) -> None:
    """Makes each call once, in threads, so that kernels compile side by side. `measure` meets any failure again."""

    def call(workload: Workload, dtype: torch.dtype, contender: Contender) -> None:
        contender(Inputs(workload, dtype, rotated_bytes=0))(0)

    with ThreadPoolExecutor(COMPILING_THREADS) as pool:
        for (workload, contender), dtype in calls:
            pool.submit(call, workload, dtype, contender)
    torch.cuda.synchronize()


def side_stream(device: str) -> AbstractContextManager[Any]:
    if device == "cpu":
        return nullcontext()
    torch.cuda.empty_cache()  # the last workload's graphs left pools that nothing else can use
    return torch.cuda.stream(_stream())


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()

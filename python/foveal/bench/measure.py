"""Checks and times every contender on one workload."""

import warnings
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


@dataclass
class Result:
    status: Literal["ok", "wrong", "failed"]
    microseconds: float | None = None
    error: float | None = None
    note: str = ""


def measure(
    workload: Workload, dtype: torch.dtype, contenders: dict[str, Contender], rounds: int, round_ms: float
) -> dict[str, Result]:
    results, laps = {}, {}
    runners = []  # they own the memory that their graphs use
    with _side_stream(workload.device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every backend that it passes over
        inputs = Inputs(workload, dtype)
        for name, contender in contenders.items():
            try:
                runners.append(contender(inputs))
                error, limit = inputs.error(runners[-1](0))
                if error <= limit:
                    laps[name] = timing.lap_of(runners[-1], inputs.copies, workload.device)
                    results[name] = Result("ok", error=error)
                else:
                    results[name] = Result("wrong", error=error, note=f"the error is {error:.1e}, above {limit:.1e}")
            except Exception as failure:  # peers refuse a workload in every way
                results[name] = Result("failed", note=f"{type(failure).__name__}: {failure}".strip())
        for name, microseconds in timing.race(laps, workload.device, rounds, round_ms).items():
            results[name].microseconds = microseconds
        laps.clear()  # a peer's traceback may keep this frame, and a graph that is collected later breaks a capture
    return results


def compile_ahead(calls: list[tuple[Workload, torch.dtype, Contender]]) -> None:
    """Makes each call once, in threads, so that kernels compile side by side. `measure` meets any failure again."""

    def call(workload: Workload, dtype: torch.dtype, contender: Contender) -> None:
        contender(Inputs(workload, dtype, rotated_bytes=0))(0)

    with ThreadPoolExecutor(COMPILING_THREADS) as pool:
        for each in calls:
            pool.submit(call, *each)
    torch.cuda.synchronize()


def _side_stream(device: str) -> AbstractContextManager[Any]:
    if device == "cpu":
        return nullcontext()
    torch.cuda.empty_cache()  # the last workload's graphs left pools that nothing else can use
    return torch.cuda.stream(_stream())


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()

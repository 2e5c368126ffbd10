"""Compiles kernels in parallel. It uses processes, since NVRTC holds a lock for part of each compile."""

import multiprocessing
import os
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from typing import TypeAlias

from foveal import _core

Job: TypeAlias = tuple[str, str, int]
"""A kernel's name, its source and an architecture."""


def compile_all(jobs: Collection[Job]) -> int:
    """Makes sure that the kernels are in the cache. Returns how many were not."""
    workers = min(len(jobs), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:  # a fork is unsafe with threads
        return sum(pool.map(_compile, jobs))


def _compile(job: Job) -> bool:
    try:
        return _core.precompile(*job)
    except RuntimeError as error:  # no NVRTC, or no room
        raise OSError(str(error)) from error

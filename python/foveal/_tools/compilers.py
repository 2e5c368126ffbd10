"""Compiles kernels side by side. It takes processes, since NVRTC's threads take turns at part of each compile."""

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
    # This process has threads, so it must not fork. A server that has imported only this module does that.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    workers = min(len(jobs), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, context, _set_environment, (dict(os.environ),)) as pool:
        return sum(pool.map(_compile, jobs))


def _set_environment(environment: dict[str, str]) -> None:
    """It names the cache, and a server keeps the one that it started with."""
    os.environ.clear()
    os.environ.update(environment)


def _compile(job: Job) -> bool:
    try:
        return _core.precompile(*job)
    except RuntimeError as error:  # no NVRTC, or no room
        raise OSError(str(error)) from error

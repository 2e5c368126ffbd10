"""Compiles kernels in parallel. It uses processes, since NVRTC holds a lock for part of each compile."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from foveal import _core

Job: TypeAlias = tuple[str, str, int]
"""A kernel's name, its source and an architecture."""

# It imports the extension alone, in milliseconds. A process pool would import torch and the caller's main module in
# each process, and a daemon, such as a worker of vLLM, may not start one.
_COMPILER = """
import os, pickle, sys
package, folders, job = pickle.load(sys.stdin.buffer)
sys.path.append(package)
import _core
for folder in folders:
    _core.add_package_folder(os.fsencode(folder))
try:
    print(_core.precompile(*job))
except RuntimeError as error:  # no NVRTC, or no room
    sys.exit(str(error))
"""


def compile_each(jobs: Iterable[Job]) -> Iterator[bool]:
    """Makes sure that the kernels are in the cache. Yields for each whether that took a compile."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(_compile, jobs)


def _compile(job: Job) -> bool:
    given = pickle.dumps((os.path.dirname(_core.__file__), list(map(os.path.abspath, sys.path)), job))
    done = subprocess.run([sys.executable, "-I", "-c", _COMPILER], input=given, capture_output=True)
    if done.returncode:
        raise OSError(os.fsdecode(done.stderr).strip() or f"the compiler of {job[0]} ended with {done.returncode}")
    return done.stdout.split()[-1] == b"True"

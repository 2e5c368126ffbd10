"""The choice of backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foveal._cross_check import Checker

# The values of foveal::Backend.
AUTO, REFERENCE, CPU, CUDA_PORTABLE, CUDA_HOPPER = range(5)
NAMES = {
    "auto": AUTO,
    "reference": REFERENCE,
    "cpu": CPU,
    "cuda-portable": CUDA_PORTABLE,
    "cuda-hopper": CUDA_HOPPER,
}

chosen = ContextVar("foveal.backend", default=AUTO)
checker: "ContextVar[Checker | None]" = ContextVar("foveal.checker", default=None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls on one backend: "reference", "cpu", "cuda-portable", "cuda-hopper" or "auto".

    A call that the backend cannot take raises ValueError. Only the reference takes tensors of another device.
    """
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}; use one of {', '.join(map(repr, NAMES))}")
    token = chosen.set(NAMES[name])
    try:
        yield
    finally:
        chosen.reset(token)


@contextmanager
def cross_check(*, tolerance: float | None = None) -> Iterator[None]:
    """Runs this thread's calls on the reference too, and raises AssertionError at the first that disagrees.

    The message has the call's shapes, options and kernels. Results and caches are those of the usual backend.

    Args:
        tolerance: of a row's relative error. By default it follows from the call's dtype and the size of its scores.
    """
    from foveal._cross_check import Checker

    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}; pass at least 0, or None for the usual limits")
    token = checker.set(Checker(tolerance))
    try:
        yield
    finally:
        checker.reset(token)


def available() -> list[tuple[str, str]]:
    """The backends that run on this machine, each with the torch device of its tensors."""
    import torch

    found = [("reference", "cpu"), ("cpu", "cpu")]
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    if capability >= (8, 0):
        found.append(("cuda-portable", "cuda"))
    if capability == (9, 0):
        found.append(("cuda-hopper", "cuda"))
    return found

"""The choice of backend, and of whether calls are cross-checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from foveal import _core
from foveal._runtime._arguments import Array, Options

NAMES = {name: index for index, name in enumerate(_core.BACKENDS)}
AUTO, REFERENCE, CUDA_PORTABLE = NAMES["auto"], NAMES["reference"], NAMES["cuda-portable"]


class Checker(Protocol):
    """Runs a call in place of the runtime, once its results are allocated. `cross_check` installs one."""

    def attend(self, q: Array, k: Array, v: Array, out: Array, lse: Array, options: Options) -> None: ...
    def write_cache(self, k: Array, v: Array, slots: Array, options: Options) -> None: ...
    def merge(self, outs: list[Array], lses: list[Array], out: Array, lse: Array) -> None: ...


chosen = ContextVar("foveal.backend", default=AUTO)
checker: ContextVar[Checker | None] = ContextVar("foveal.checker", default=None)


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

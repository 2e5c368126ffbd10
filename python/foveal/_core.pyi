from collections.abc import Callable

from foveal._arguments import Array, Cache, Options

VERSION: str
STATE_BYTES: int
MAX_PARTIALS: int

def attend(
    q: Array,
    k: Array | None,
    v: Array | None,
    out: Array,
    lse: Array | None,
    options: Options,
    cache: Cache | None,
    backend: int,
    stream: int,
    state: Array | None,
    allocate: Callable[[int], Array] | None,
) -> None:
    """Runs attention, or cached attention. Only the CUDA backends need `state`, and `allocate` for their workspace."""

def explain(
    q: Array,
    k: Array | None,
    v: Array | None,
    out: Array,
    lse: Array | None,
    options: Options,
    cache: Cache | None,
    backend: int,
) -> str: ...
def merge(outs: list[Array], lses: list[Array], out: Array, lse: Array | None, backend: int, stream: int) -> None: ...
def describe_machine() -> str: ...
def add_nvrtc_directory(directory: str, /) -> None: ...
def attach_host_gpu(gpu: int, /) -> None:
    """For tests: the cuda::Gpu at this address runs CUDA backends on host tensors. Zero detaches it."""

def open_gpu(index: int, /) -> int:
    """For tests: the address of a real GPU's cuda::Gpu."""

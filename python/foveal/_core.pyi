from collections.abc import Callable

from foveal._arguments import Array, Options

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
    backend: int,
    stream: int,
    allocate: Callable[[int], Array] | None,
) -> None:
    """Runs attention, or cached attention. Only the CUDA backends need the option "state", and `allocate`."""

def explain(
    q: Array,
    k: Array | None,
    v: Array | None,
    out: Array,
    lse: Array | None,
    options: Options,
    backend: int,
) -> str: ...
def merge(outs: list[Array], lses: list[Array], out: Array, lse: Array | None, backend: int, stream: int) -> None: ...
def describe_machine() -> str: ...
def add_nvrtc_directory(directory: str, /) -> None: ...
def attach_host_gpu(gpu: int, /) -> None:
    """For tests: the cuda::Gpu at this address runs CUDA backends on host tensors. Zero detaches it."""

def open_gpu(index: int, /) -> int:
    """For tests: the address of a real GPU's cuda::Gpu."""

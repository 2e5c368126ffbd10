from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from foveal._runtime._arguments import Array, Group, Options

VERSION: str
MAX_PARTIALS: int
PREFIX_LEVELS: int
BACKENDS: tuple[str, ...]

class _Option(NamedTuple):
    """A row of src/core/schema.cpp."""

    kind: Literal["tensor", "integer", "real", "flag", "choice"]
    contents: Literal["other", "like_q", "indices", "weights", "scale"]
    written: Literal["never", "always", "by_append"]
    choices: tuple[str, ...]

SCHEMA: dict[str, _Option]

def attend(
    q: Array, k: Array, v: Array, out: Array, lse: Array, options: Options, backend: int, stream: int, allocate: Any
) -> None:
    """Only the CUDA backends need the option "status", and `allocate`, which makes an array of so many bytes."""

def find_prefixes(table: Array, lengths: Array, page_size: int, prefixes: Array, backend: int, stream: int) -> None: ...
def write_cache(k: Array, v: Array, slots: Array, options: Options, backend: int, stream: int) -> None: ...
def explain(q: Array, k: Array, v: Array, out: Array, lse: Array, options: Options, backend: int) -> str: ...
def merge(outs: list[Array], lses: list[Array], out: Array, lse: Array | None, backend: int, stream: int) -> None: ...
def add_keywords(given: dict[str, Any], /, **keywords: Any) -> None:
    """Adds those that are not None."""

def add_fields(options: Options, value: Any, group: Group, /) -> bool:
    """Adds the fields that are neither None nor False. Gives up on an unknown class or a missing required field."""

def names_to_convert(options: Options, dtypes: dict[str, Any], /) -> list[str]:
    """The options that `dtypes` lists with None, or with another dtype than they have."""

def any_unusual(operands: tuple[Any, ...], options: Options, plain: tuple[type, type], with_gradients: bool, /) -> bool:
    """Whether a tensor is of another subclass than `plain`, Tensor and Parameter, is negated or needs a gradient."""

def result_likeness(q: Array, v: Array | None, /) -> int:
    """2 if a result of the default dtype is like q, 1 if it differs only in its strides, and else 0."""

# These mirror foveal/tables.h.

@dataclass
class LinearScaling:
    factor: float

@dataclass
class DynamicNtkScaling:
    factor: float
    trained_length: int

@dataclass
class Llama3Scaling:
    factor: float
    trained_length: int
    low_freq_factor: float
    high_freq_factor: float

@dataclass
class YarnScaling:
    factor: float
    trained_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    mscale: float
    mscale_all_dim: float
    magnitude: float | None

@dataclass
class LongRopeScaling:
    factor: float
    trained_length: int
    short_factors: Sequence[float]
    long_factors: Sequence[float]
    short_magnitude: float | None
    long_magnitude: float | None

Scaling: TypeAlias = LinearScaling | DynamicNtkScaling | Llama3Scaling | YarnScaling | LongRopeScaling

def max_rope_positions(scaling: Scaling, length: int | None) -> int | None: ...
def fill_rope_table(table: Array, theta: float, scaling: Scaling, length: int | None) -> None: ...
def fill_alibi_slopes(slopes: Array, rank: int, ranks: int) -> None: ...
def fill_logn_table(table: Array, trained_length: int) -> None: ...
def describe_machine() -> str: ...
def describe_kernel_cache() -> str: ...
def kernels_of(
    q: Array, k: Array, v: Array, out: Array, options: Options, gpu: tuple[int, int, int], with_smaller: bool, /
) -> list[tuple[str, str]]:
    """The name and source of each kernel that a call can need on a foveal::GpuSpec. The tensors need no memory."""

def precompile(name: str, source: str, arch: int, /) -> bool:
    """Makes sure that a kernel is in the cache. Returns whether that took a compile."""

def add_package_folder(folder: bytes, /) -> None: ...
def shared_status(device: int, /) -> Array: ...
def attach_host_gpu(gpu: int, /) -> None:
    """For tests: the cuda::Gpu at this address runs CUDA backends on host tensors. Zero detaches it."""

def open_gpu(index: int, /) -> int:
    """For tests: the address of a real GPU's cuda::Gpu."""

"""Describes calls without memory, and asks the core which kernels they and all smaller ones can need."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from foveal import _core
from foveal._api._cache import KVCache
from foveal._api._flatten import flatten
from foveal._runtime import _torch
from foveal._runtime._arguments import out_shape

Kernel: TypeAlias = tuple[str, str]
"""Its name and its source."""


class Gpu(NamedTuple):
    """As foveal::GpuSpec."""

    arch: int
    sms: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device | int) -> "Gpu":
        found = torch.cuda.get_device_properties(device)
        return cls(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


class Sizes(NamedTuple):
    batch: int
    tokens: int  # the queries of the longest sequence
    keys: int  # the bound on a sequence's keys that the host knows


class Call(NamedTuple):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cache: KVCache | None
    keywords: dict[str, Any]


Calls: TypeAlias = Callable[[Sizes], Iterable[Call]]
"""The calls that a way of serving makes at some sizes."""


def largest_sizes(longest: int) -> Sizes:
    """Plans do not change beyond these caps, under which a mask still fits in an address space."""
    return Sizes(1024, min(longest, 2**18), min(2 * longest, 2**27))


def kernels_of(calls: Iterable[Call], gpu: Gpu, *, with_smaller: bool) -> set[Kernel]:
    kernels: set[Kernel] = set()
    for q, k, v, cache, keywords in calls:
        options = flatten(keywords, cache, q, _torch)
        out = blank(q.dtype, *out_shape(q, v, options))
        kernels.update(_core.kernels_of(q, k, v, out, options, gpu, with_smaller))
    return kernels


def blank(dtype: torch.dtype, *shape: int) -> Tensor:
    """A contiguous tensor with a null data pointer. A meta tensor would do, but DLPack cannot describe one."""
    return torch._efficientzerotensor(shape, dtype=dtype)

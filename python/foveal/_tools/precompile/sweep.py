"""Describes calls without memory, and asks the core which kernels they and all smaller ones can need."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from foveal import _core
from foveal._api._cache import KVCache
from foveal._api._flatten import flatten
from foveal._runtime import _torch

Kernel: TypeAlias = tuple[str, str]
"""Its name and its source."""


class Gpu(NamedTuple):
    """As foveal::GpuSpec."""

    arch: int
    sms: int
    shared_bytes: int


class Sizes(NamedTuple):
    batch: int
    tokens: int  # the queries of the longest sequence
    keys: int  # the bound on a sequence's keys that the host knows


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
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
        out = blank(q.dtype, *q.shape[:-1], (cache.v if cache else v).shape[-1])
        kernels.update(_core.kernels_of(q, k, v, out, flatten(keywords, cache, q, _torch), gpu, with_smaller))
    return kernels


def blank(dtype: torch.dtype, *shape: int) -> Tensor:
    """A contiguous tensor with a null data pointer. A meta tensor would do, but DLPack cannot describe one."""
    return torch._efficientzerotensor(shape, dtype=dtype)

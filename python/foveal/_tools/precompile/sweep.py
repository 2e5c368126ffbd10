"""Makes calls of many sizes on a GPU that launches nothing, so that the planners themselves name the kernels."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from foveal import _core
from foveal._api._cache import KVCache
from foveal._api._flatten import flatten
from foveal._runtime import _torch

Kernel: TypeAlias = tuple[str, str]
"""Its name and its source."""

# No GPU has the memory for more queries in one call, and no page table has more slots.
MOST_QUERIES, MOST_SLOTS = 2**22, 2**28


@dataclass(frozen=True)
class Gpu:
    """What the choice of a kernel depends on."""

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


def all_sizes(longest: int) -> Iterator[Sizes]:
    """Every count of tokens that decode may take, and beyond that a few in each octave, where plans change slowly."""
    counts = [
        *range(1, 65),
        *(count for power in range(6, longest.bit_length()) for count in (3 << power - 1, 2 << power)),
    ]
    histories = [0, 32, 64, *(128 << 2 * step for step in range((longest.bit_length() - 7) // 2)), longest]
    for batch, tokens, history in itertools.product([1, 2, 3, 4, 6, 8, 16, 32, 128, 1024], counts, histories):
        if tokens <= longest and batch * tokens <= MOST_QUERIES and batch * (tokens + history) <= MOST_SLOTS:
            yield Sizes(batch, tokens, tokens + history)


def kernels_of(calls: Calls, sizes: Iterable[Sizes], gpu: Gpu) -> set[Kernel]:
    state = blank("state", torch.int32, 1)

    def allocate(size: int) -> Tensor:
        return blank("workspace", torch.bool, size)

    def make_calls(backend: int) -> None:
        for q, k, v, kv_cache, keywords in itertools.chain.from_iterable(map(calls, sizes)):
            out = blank("out", q.dtype, *q.shape[:-1], v.shape[-1])
            options = flatten(keywords, kv_cache, q, _torch) | {"status": state}
            _core.attend(q, k, v, out, None, options, backend, 0, allocate)

    return set(_core.dry_run(make_calls, gpu.arch, gpu.sms, gpu.shared_bytes))


def blank(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
    """A tensor with no memory behind it, so nothing may read it. Those of different names do not overlap."""
    return _addresses(name, dtype)[: math.prod(shape)].view(shape)


_SPAN = 2**48
_starts = itertools.count(_SPAN, _SPAN)


@cache
def _addresses(name: str, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer((ctypes.c_char * _SPAN).from_address(next(_starts)), dtype=dtype)

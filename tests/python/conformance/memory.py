"""Strided tensors between guard bands. Every byte around and between their elements is 0xFF, which is NaN."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

GUARD_BYTES = 1024


def guarded(values: Tensor, order: Sequence[int], gaps: Sequence[int], offset: int = 0) -> Tensor:
    """A copy whose axes are nested in `order`, outermost first, and are each longer in memory by their gap."""
    strides, span = [0] * values.ndim, 1
    for axis in reversed(order):
        strides[axis] = span
        span *= max(values.shape[axis], 1) + gaps[axis]
    size = values.element_size()
    memory = torch.full(((offset + span) * size + 2 * GUARD_BYTES,), 0xFF, dtype=torch.uint8)
    return memory.view(values.dtype).as_strided(values.shape, strides, GUARD_BYTES // size + offset).copy_(values)


def memory_of(tensor: Tensor) -> Tensor:
    """Every byte of the allocation."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def duplicates(tensors: Collection[Tensor], device: str) -> list[Tensor]:
    """Copies with the same strides, gaps and guard bands. One transfer moves all, as a shared GPU is slow to sync."""
    memories = [memory_of(x) for x in tensors]
    if memories[0].device.type != torch.device(device).type:
        memories = list(torch.cat(memories).to(device).split([len(memory) for memory in memories]))
    return [
        memory.clone().view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
        for x, memory in zip(tensors, memories, strict=True)
    ]


def bits(tensor: Tensor) -> Tensor:
    """A view that compares and copies NaN like any other value."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def scattered(values: Tensor, where: tuple[Tensor, ...], axes: tuple[int, ...]) -> Tensor:
    """A tensor that starts with `axes` and holds `values` at `where`. Elsewhere it is NaN, or far out of range."""
    unused = math.nan if values.is_floating_point() else 2**30
    return values.new_full((*axes, *values.shape[1:]), unused).index_put_(where, values)

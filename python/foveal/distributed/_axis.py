"""The collectives along one axis of a mesh."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Arrival: TypeAlias = Callable[[], Tensor]
"""Waits for an asynchronous collective, and returns its result."""


def new_tokens(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A [B, S, ...] tensor stored token by token, so that a collective takes any range of tokens without a copy."""
    batch, tokens, *rest = shape
    return like.new_empty((tokens, batch, *rest), dtype=dtype).transpose(0, 1)


class Axis(ABC):
    """Moves tensors of [B, S, ...] along S. The schemes use only this interface, so one process can simulate them."""

    def __init__(self, size: int, index: int) -> None:
        self.size, self.index = size, index

    @abstractmethod
    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        """All-to-all: sends the next `sent[n]` tokens of x to rank n, and joins the `received[n]` from each rank n."""

    @abstractmethod
    def gather_equal(self, x: Tensor) -> Arrival:
        """All-gather, for ranks with equal counts of tokens."""

    def gather(self, x: Tensor, counts: Sequence[int]) -> Arrival:
        """All-gather, where rank n has `counts[n]` tokens."""
        if min(counts) == max(counts):
            return self.gather_equal(x)
        copies = torch.cat([x.transpose(0, 1)] * self.size).transpose(0, 1)
        return self.exchange(copies, [x.shape[1]] * self.size, counts)

    def pass_on(self, x: Tensor, count: int) -> Arrival:
        """Sends x to the next rank, and takes `count` tokens from the one before."""
        sent, received = [0] * self.size, [0] * self.size
        sent[(self.index + 1) % self.size], received[self.index - 1] = x.shape[1], count
        return self.exchange(x, sent, received)


class Solo(Axis):
    """An axis of one rank."""

    def __init__(self) -> None:
        super().__init__(size=1, index=0)

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        return lambda: x

    def gather_equal(self, x: Tensor) -> Arrival:
        return lambda: x


class GroupAxis(Axis):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.size(), group.rank())
        self._group = group

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        return self._start(dist.all_to_all_single, x, sum(received), list(received), list(sent))

    def gather_equal(self, x: Tensor) -> Arrival:
        return self._start(dist.all_gather_into_tensor, x, self.size * x.shape[1])

    def _start(self, collective: Callable[..., Any], x: Tensor, tokens: int, *splits: list[int]) -> Arrival:
        result = new_tokens(x, (x.shape[0], tokens, *x.shape[2:]))
        work = collective(_as_buffer(result), _as_buffer(x), *splits, group=self._group, async_op=True)

        def arrival() -> Tensor:
            work.wait()
            return result

        return arrival


def _as_buffer(x: Tensor) -> Tensor:
    """Collectives split contiguous tensors along their first axis, and gloo has no 8-bit floats."""
    x = x.transpose(0, 1).contiguous()
    return x.view(torch.uint8) if x.element_size() == 1 else x

"""Runs one rank of foveal.distributed alone, to time its kernels and count what it sends.

A shape is that of a mesh whose last axis is Ulysses': (4,), a ring of (4, 1), or a grid of (2, 2, 1).
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from torch import Tensor

from foveal.distributed import _call
from foveal.distributed._axis import Arrival, Axis, Solo, new_tokens

Shape = tuple[int, ...]


def name_of(shape: Shape) -> str:
    *outer, ulysses = shape
    parts = [f"{('ring', 'attention2d')[len(outer) - 1]} {'x'.join(map(str, outer))}"] if outer else []
    return ", ".join(parts + [f"ulysses {ulysses}"] * (ulysses > 1))


class StandIn(Axis):
    """Counts what a rank sends, and at no cost hands it random tokens in place of those that it would receive."""

    def __init__(self, size: int, index: int) -> None:
        super().__init__(size, index)
        self.sent_bytes: list[int] = []  # to other ranks, in each transfer of the latest call
        self._arrivals: dict[int, Tensor] = {}

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        return self._transfer(x, sum(sent) - sent[self.index], sum(received))

    def gather_equal(self, x: Tensor) -> Arrival:
        return self._transfer(x, (self.size - 1) * x.shape[1], self.size * x.shape[1])

    def _transfer(self, x: Tensor, sent: int, received: int) -> Arrival:
        x.transpose(0, 1).contiguous()  # as a real transfer must
        number = len(self.sent_bytes)
        self.sent_bytes.append(sent * x.shape[0] * math.prod(x.shape[2:]) * x.element_size())
        if number not in self._arrivals:
            self._arrivals[number] = new_tokens(x, (x.shape[0], received, *x.shape[2:])).normal_()
        return lambda: self._arrivals[number]


class LoneRank:
    """One rank's kernels and copies, to be timed."""

    def __init__(self, shape: Shape, rank: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
        place = list(product(*map(range, shape)))[rank]
        self.axes = [StandIn(size, index) for size, index in zip(shape, place, strict=True)]
        shards = [x.tensor_split(math.prod(shape), 1) for x in (q, k, v)]
        self._operands = [shard[rank] for shard in shards]
        self._options: dict[str, Any] = options | {"q_splits": [x.shape[1] for x in shards[0]]}

    def __call__(self) -> Any:
        for axis in self.axes:
            axis.sent_bytes.clear()
        return _call.run([axis if axis.size > 1 else Solo() for axis in self.axes], *self._operands, **self._options)

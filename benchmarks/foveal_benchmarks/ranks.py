"""Runs the ranks of foveal.distributed on one device, with no process group.

A shape is that of a mesh whose last axis is Ulysses': (4,), a ring of (4, 1), or a grid of (2, 2, 1).
"""

import contextvars
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from foveal.distributed import _call
from foveal.distributed._axis import Arrival, Axis, Solo, new_tokens

Shape = tuple[int, ...]


def name_of(shape: Shape) -> str:
    *outer, ulysses = shape
    parts = [f"{('ring', 'attention2d')[len(outer) - 1]} {'x'.join(map(str, outer))}"] if outer else []
    return ", ".join(parts + [f"ulysses {ulysses}"] * (ulysses > 1))


class _Mailboxes:
    """A queue for each pair of ranks. Each rank has a thread, which runs only while it holds the lock `turn`."""

    def __init__(self, shape: Shape) -> None:
        self.places = list(product(*map(range, shape)))
        self.boxes: dict[tuple[Shape, Shape], SimpleQueue[Tensor | None]] = {
            pair: SimpleQueue() for pair in product(self.places, self.places)
        }
        self.turn = threading.Lock()

    def take(self, sender: Shape, receiver: Shape) -> Tensor:
        self.turn.release()
        tokens = self.boxes[sender, receiver].get()
        self.turn.acquire()
        if tokens is None:
            raise threading.BrokenBarrierError(f"the rank at {sender} has stopped")
        return tokens


class _MailboxAxis(Axis):
    def __init__(self, mail: _Mailboxes, shape: Shape, place: Shape, axis: int) -> None:
        super().__init__(shape[axis], place[axis])
        self._mail, self._place = mail, place
        self._peers = [(*place[:axis], index, *place[axis + 1 :]) for index in range(self.size)]

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        return self._send(x.split(list(sent), 1))

    def gather_equal(self, x: Tensor) -> Arrival:
        return self._send([x] * self.size)

    def _send(self, pieces: Sequence[Tensor]) -> Arrival:
        for peer, piece in zip(self._peers, pieces, strict=True):
            self._mail.boxes[self._place, peer].put(piece.transpose(0, 1))
        result = torch.cat([self._mail.take(peer, self._place) for peer in self._peers]).transpose(0, 1)
        return lambda: result


def in_turn(shape: Shape, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Divides the tokens among the ranks, runs every rank with what the others send it, and joins the results."""
    mail = _Mailboxes(shape)

    def run_rank(place: Shape, *operands: Tensor) -> Any:
        axes = [_MailboxAxis(mail, shape, place, axis) for axis in range(len(shape))]
        try:
            with mail.turn:
                return _call.run(axes, *operands, **options)
        finally:
            for other in mail.places:
                mail.boxes[place, other].put(None)

    shards = zip(mail.places, *(x.tensor_split(len(mail.places), 1) for x in (q, k, v)), strict=True)
    with ThreadPoolExecutor(len(mail.places)) as pool:
        ranks = [pool.submit(contextvars.copy_context().run, run_rank, *shard) for shard in shards]
    ranks_that_failed_first = [r for r in ranks if not isinstance(r.exception(), threading.BrokenBarrierError)]
    return torch.cat([rank.result() for rank in ranks_that_failed_first], 1)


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

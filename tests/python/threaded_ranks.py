"""Runs the ranks of foveal.distributed on one device, each in a thread, with no process group.

A shape is that of a mesh whose last axis is Ulysses': (4,), a ring of (4, 1), or a grid of (2, 2, 1).
"""

import contextvars
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from foveal.distributed import _call
from foveal.distributed._axis import Arrival, Axis

Shape = tuple[int, ...]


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

"""Steps of one token as CUDA graphs. A graph holds the addresses of a cache and of the weights, and dies with them."""

import dataclasses
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

from foveal._runtime import _backend
from foveal.transformers import _layers
from foveal.transformers._snapshot import Snapshot
from foveal.transformers._step import Step

_capturing = threading.Lock()  # torch allows one capture at a time
_KEEP_STATE_IN_ATTRIBUTES = ("torch.", "transformers.", "kernels.", "peft.")


def obstacle(snapshot: Snapshot) -> str | None:
    """A replay runs no Python, so all that decides a step must be in the snapshot."""
    for module in snapshot.modules:
        if not type(module).__module__.startswith(_KEEP_STATE_IN_ATTRIBUTES):
            return f"it has a {type(module).__name__}, whose code is unknown"
        if not _layers.is_untouched(module):
            return f"its {type(module).__name__} has a hook or a replaced forward pass"
    return None if snapshot.knows_addresses else "it has weights of a tensor subclass"


class Graphs:
    """One for each form of step that a cache has met since the model last changed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._snapshot: Snapshot | None = None

    def run(self, decoder: Any, snapshot: Snapshot, hidden: Tensor, step: Step, capacity: int) -> Tensor:
        if snapshot is not self._snapshot:
            self._graphs, self._snapshot = {}, snapshot
        with torch.cuda.device(hidden.device), torch.no_grad():
            positions = None if step.positions is None else step.positions.dtype
            form = (step.mask is None, positions, hidden.dtype, _backend.chosen.get(), torch.cuda.current_stream())
            if form not in self._graphs:
                with _capturing:
                    self._graphs[form] = _Graph(decoder, hidden, step, capacity)
            return self._graphs[form].replay(hidden, step)


class _Graph:
    def __init__(self, decoder: Any, hidden: Tensor, step: Step, capacity: int) -> None:
        batch = len(hidden)
        with torch.inference_mode(False):
            self._hidden = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
            self._mask = self._positions = None
            if step.mask is not None:
                self._mask = torch.ones(batch, 1, 1, capacity, dtype=torch.bool, device=hidden.device)
            if step.positions is not None:
                self._positions = torch.empty(batch, 1, dtype=step.positions.dtype, device=hidden.device)
        self._load(hidden, step)
        step = dataclasses.replace(step, mask=self._mask, positions=self._positions)

        # Libraries set themselves up in a first run. It stores what the replay will, since no length has advanced.
        stream = _capture_stream(torch.cuda.current_stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step.run(decoder, self._hidden)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._out = step.run(decoder, self._hidden)

    def _load(self, hidden: Tensor, step: Step) -> None:
        self._hidden.copy_(hidden)
        if self._mask is not None and step.mask is not None:
            self._mask[..., : step.mask.shape[-1]] = step.mask
        if self._positions is not None and step.positions is not None:
            self._positions.copy_(step.positions)

    def replay(self, hidden: Tensor, step: Step) -> Tensor:
        self._load(hidden, step)
        self._graph.replay()
        return self._out.clone()


@cache
def _capture_stream(replays_on: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen. Only graphs that cannot overlap may share one."""
    return torch.cuda.Stream(replays_on.device)

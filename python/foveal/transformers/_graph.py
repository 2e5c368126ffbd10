"""Steps of one token as CUDA graphs. A graph holds the addresses of a cache, and so lives and dies with them."""

import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

from foveal import _backend
from foveal.transformers._step import Step

_capturing = threading.Lock()  # torch allows one capture at a time


class Graphs:
    """One for each form of step that a cache has met."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()  # a copy of a cache has other addresses

    def clear(self) -> None:
        self._graphs.clear()

    def run(self, decoder: Any, hidden: Tensor, step: Step, capacity: int) -> Tensor:
        options = step.options
        form = (decoder, options["rope"], options["mask"] is None, options["positions"] is None, _backend.chosen.get())
        with torch.cuda.device(hidden.device), torch.no_grad():
            if form not in self._graphs:
                with _capturing:
                    self._graphs[form] = _Graph(decoder, hidden, step, capacity)
            return self._graphs[form].replay(hidden, options)


class _Graph:
    def __init__(self, decoder: Any, hidden: Tensor, step: Step, capacity: int) -> None:
        batch, options = len(hidden), step.options
        with torch.inference_mode(False):
            self._hidden = torch.empty(hidden.shape, dtype=hidden.dtype, device=hidden.device)
            self._mask = self._positions = None
            if options["mask"] is not None:
                self._mask = torch.ones(batch, 1, 1, capacity, dtype=torch.bool, device=hidden.device)
            if options["positions"] is not None:
                self._positions = torch.empty(batch, 1, dtype=torch.int32, device=hidden.device)
        self._load(hidden, options)
        step = Step(options | {"mask": self._mask, "positions": self._positions}, step.layers)

        # Libraries set themselves up in a first run. It stores what the replay will, since no length has advanced.
        stream = _capture_stream(hidden.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step.run(decoder, self._hidden)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._out = step.run(decoder, self._hidden)

    def _load(self, hidden: Tensor, options: dict[str, Any]) -> None:
        self._hidden.copy_(hidden)
        if self._mask is not None:
            self._mask[..., : options["mask"].shape[-1]] = options["mask"]
        if self._positions is not None:
            self._positions.copy_(options["positions"])

    def replay(self, hidden: Tensor, options: dict[str, Any]) -> Tensor:
        self._load(hidden, options)
        self._graph.replay()
        return self._out.clone()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)

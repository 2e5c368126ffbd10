"""Decode steps as CUDA graphs. A graph holds the addresses of a cache and the weights, and is dropped if they move."""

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
# The modules of these packages keep all their state in attributes, which a snapshot sees.
_KNOWN_PACKAGES = ("torch.", "transformers.", "kernels.", "peft.")


def unsupported_reason(snapshot: Snapshot) -> str | None:
    """Why steps cannot be replayed. A replay runs no Python, so whatever affects a step must be in the snapshot."""
    for module in snapshot.modules:
        if not type(module).__module__.startswith(_KNOWN_PACKAGES):
            return f"it has a {type(module).__name__}, whose code is unknown"
        if not _layers.is_untouched(module):
            return f"its {type(module).__name__} has a hook or a replaced forward pass"
    return None if snapshot.knows_addresses else "it has weights of a tensor subclass"


class Graph:
    def __init__(self, decoder: Any, snapshot: Snapshot, hidden: Tensor, step: Step, capacity: int) -> None:
        self.snapshot, batch = snapshot, len(hidden)
        with torch.inference_mode(False):
            self._hidden = hidden.new_empty(hidden.shape)
            mask = None if step.mask is None else step.mask.new_ones(batch, 1, 1, capacity)
            positions = None if step.positions is None else hidden.new_empty(batch, 1, dtype=step.positions.dtype)
        self._step = dataclasses.replace(step, mask=mask, positions=positions)
        self._copy_inputs(hidden, step)

        # A warm-up lets libraries initialise. It writes the same cache slots as the replay, since no length advances.
        stream = _capture_stream(torch.cuda.current_stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step.run(decoder, self._hidden)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._out = self._step.run(decoder, self._hidden)

    def _copy_inputs(self, hidden: Tensor, step: Step) -> None:
        self._hidden.copy_(hidden)
        for static, given in (self._step.mask, step.mask), (self._step.positions, step.positions):
            if static is not None and given is not None:
                static[..., : given.shape[-1]] = given

    def replay(self, hidden: Tensor, step: Step) -> Tensor:
        self._copy_inputs(hidden, step)
        self._graph.replay()
        return self._out.clone()


def run(
    graphs: dict[Any, Graph], decoder: Any, snapshot: Snapshot, hidden: Tensor, step: Step, capacity: int
) -> Tensor:
    """Replays the step. `graphs` has one for each kind of step that a cache has met since the model last changed."""
    if any(graph.snapshot is not snapshot for graph in graphs.values()):
        graphs.clear()
    with torch.cuda.device(hidden.device), torch.no_grad():
        positions = None if step.positions is None else step.positions.dtype
        key = (step.mask is None, positions, hidden.dtype, _backend.chosen.get(), torch.cuda.current_stream())
        if key not in graphs:
            with _capturing:
                graphs[key] = Graph(decoder, snapshot, hidden, step, capacity)
        return graphs[key].replay(hidden, step)


@cache
def _capture_stream(replays_on: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen. Only graphs that cannot overlap may share one."""
    return torch.cuda.Stream(replays_on.device)

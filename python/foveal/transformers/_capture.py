"""Captures of CUDA graphs that are cheap, and that no other graph of the process can harm."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch


def capture(step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Returns the replay, and the outputs that it writes. The current stream's other replays may overwrite those.

    `torch.cuda.graph` would empty the allocator's cache each time.
    """
    replays_on = torch.cuda.current_stream()
    lane = _lanes.pop(replays_on, None) or _Lane()  # torch may never again take the pool of a capture that failed
    with torch.cuda.stream(lane.stream):
        try:
            captured = lane.record(step)
        except torch.OutOfMemoryError:  # during a capture the allocator cannot release what it has cached
            torch.cuda.empty_cache()
            captured = lane.record(step)
    _lanes[replays_on] = lane
    return captured


class _Lane:
    """What the graphs that replay on one stream share: a stream that captures them, and a pool of memory.

    cuBLAS has a workspace for each stream, which torch frees under live graphs: Inductor does before a capture, and
    some releases do whenever a graph of that stream ends. This stream only captures, so its workspace lies in the pool,
    where a freed block stays mapped and goes only to these graphs.
    """

    def __init__(self) -> None:
        self.stream, self._pool = _private_stream(), torch.cuda.graph_pool_handle()
        # Graphs that nothing replays. They keep the pool alive, and must not be destroyed during a capture.
        self._retired: list[torch.cuda.CUDAGraph] = []

    def record(self, step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()

        def replay() -> None:
            graph.replay()

        weakref.finalize(replay, self._retired.append, graph)
        # A capture claims the default generator's state, with which other threads may be sampling. It gets a copy.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        try:
            out = step()
        finally:
            graph.capture_end()
        self._retired.clear()
        return replay, out


_lanes: dict[torch.cuda.Stream, _Lane] = {}


def _private_stream() -> torch.cuda.Stream:
    """`torch.cuda.Stream()` hands the same 32 streams to everyone."""
    handle, non_blocking = ctypes.c_void_p(), 1
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking):
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {status}")
    return torch.cuda.ExternalStream(handle.value)

"""Captures of CUDA graphs that are cheap, and that no other graph of the process can harm."""

import ctypes
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


class CaptureError(RuntimeError):
    """CUDA or torch has refused a capture. Nothing of the step has run, and it may still run without a graph."""


def capture(step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Returns the replay, and the outputs that it writes. The current stream's other replays may overwrite those.

    `torch.cuda.graph` would empty the allocator's cache each time.
    """
    replays_on = torch.cuda.current_stream()
    try:
        lane = _lanes.pop(replays_on, None) or _Lane()  # torch may never again take the pool of a capture that failed
        with torch.cuda.stream(lane.stream), _no_collections():
            captured = None
            with suppress(torch.OutOfMemoryError):
                captured = lane.record(step)
            if captured is None:  # during a capture the allocator cannot release what it has cached
                torch.cuda.empty_cache()
                captured = lane.record(step)
    except RuntimeError as error:  # the end of a spoilt capture names no cause, but the step's error before it does
        raise CaptureError(str(error.__context__ or error).partition("\n")[0]) from error
    _lanes[replays_on] = lane
    return captured


@contextmanager
def _no_collections() -> Iterator[None]:
    """Anyone's garbage may hold a graph, and destroying one spoils the capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
        state, copy = generator.graphsafe_get_state(), generator.clone_state()
        copy.set_offset(copy.get_offset() + 2**62)  # or the state would repeat what a thread draws from the copy
        generator.graphsafe_set_state(copy)
        try:
            with torch.inference_mode(False):  # this makes the state's tensors, which a replay in any mode may write
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        try:
            out = step()
        finally:
            self._end(graph)
        self._retired.clear()
        return replay, out

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 leaves its allocator in the capture, where it would never again release cached memory.
            with suppress(RuntimeError):  # which later releases raise, having cleaned up themselves
                torch._C._cuda_endAllocateToPool(self.stream.device_index, self._pool)
                torch._C._cuda_releasePool(self.stream.device_index, self._pool)
                _failed.append(graph)
            raise


_lanes: dict[torch.cuda.Stream, _Lane] = {}
_failed: list[torch.cuda.CUDAGraph] = []  # the allocator of pinned memory may still point to these


def _private_stream() -> torch.cuda.Stream:
    """`torch.cuda.Stream()` hands the same 32 streams to everyone."""
    handle, non_blocking = ctypes.c_void_p(), 1
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking):
        raise RuntimeError(f"cuStreamCreate failed with CUDA error {status}")
    return torch.cuda.ExternalStream(handle.value)

"""The GPU stream of a call on another library's arrays, and its order with the streams of other libraries."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from foveal._runtime._arguments import Array

_LEGACY, _PER_THREAD = 1, 2  # as DLPack and the CUDA array interface number the default streams


def _named_by(array: Array) -> int | None:
    """`__dlpack__` cannot name the producer's stream. The CUDA array interface can, and CuPy's has its current one."""
    stream: int | None = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return stream


class CallersStream:
    """The stream that an array's library names, or else torch's current one."""

    def __init__(self, array: Array, name: str, gpu: int) -> None:
        named = _named_by(array)
        if named == _PER_THREAD:
            raise ValueError(f"{name} is on the per-thread default stream, which torch lacks; use another stream")
        self._gpu = gpu
        self._stream = self._torchs = torch.cuda.current_stream(gpu)
        if named is not None:
            self._stream = torch.cuda.default_stream(gpu) if named == _LEGACY else torch.cuda.ExternalStream(named, gpu)
        self._has_tensors = self._has_other_streams = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes it torch's current stream."""
        self._has_tensors = self._has_other_streams = False
        with torch.cuda.device(self._gpu), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                # DLPack orders a consumer after its producer, and never the reverse. A library on another stream could
                # reuse an input's memory, or read a written array, before the kernels end.
                if self._has_other_streams:
                    self._stream.synchronize()
                elif self._has_tensors:
                    self._torchs.wait_stream(self._stream)

    def admit(self, array: Array) -> int:
        """Notes that the call uses an array on the GPU. Returns the `stream` for its `__dlpack__`."""
        number: int = self._stream.cuda_stream or _LEGACY
        if not isinstance(array, torch.Tensor):
            self._has_other_streams |= _named_by(array) != number
        elif not self._has_tensors and self._stream.cuda_stream != self._torchs.cuda_stream:
            self._has_tensors = True
            self._stream.wait_stream(self._torchs)
        return number

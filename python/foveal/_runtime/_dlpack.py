"""Calls on the arrays of any other library, through DLPack. They run as calls on torch's views of those arrays.

Without torch the views are NumPy's, which has neither a GPU nor bfloat16.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from foveal._runtime import _capsules, _numpy
from foveal._runtime._arguments import CACHE_POOLS, Array, Options, OutAndLse, Scale

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


@contextmanager
def _exporting(name: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, BufferError, RuntimeError) as error:  # JAX's tracers have only half of the protocol
        raise ValueError(f"{name} cannot be read through DLPack: {error}") from error


def _gpu_of(array: Array, name: str) -> int | None:
    with _exporting(name):
        kind, index = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ValueError(f"{name} is on a device of DLPack's type {int(kind)}; move it to the CPU or to a CUDA device")
    return int(index) if kind in (_CUDA, _CUDA_MANAGED) else None


def _importer(array: Array) -> Callable[[Array], Array] | None:
    """The `from_dlpack` of the array's library."""
    if hasattr(array, "__array_namespace__"):
        libraries = [array.__array_namespace__()]
    else:
        libraries = [sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__]
    return next((library.from_dlpack for library in libraries if hasattr(library, "from_dlpack")), None)


class Exchange:
    """Has the functions of _torch.py and _numpy.py, for one call whose first operand is of another library.

    Args:
        host: the one of those two modules that runs the call.
    """

    def __init__(self, first: Array, name: str, host: ModuleType) -> None:
        self.OPTION_DTYPES = host.OPTION_DTYPES
        self._host, self._first, self._name = host, first, name
        self._views: list[Array] = []  # each keeps its array's memory from being reused
        self._stream = None
        if (gpu := _gpu_of(first, name)) is not None:
            if host is _numpy:
                raise ValueError(f"{name} is on a GPU, where Foveal allocates through torch; install torch")
            from foveal._runtime._streams import CallersStream

            self._stream = CallersStream(first, name, gpu)

    def as_int32(self, indices: Array, bounds: tuple[int, int]) -> Array:
        with self._on_stream():
            return self._host_of(indices).as_int32(self._view(indices, "an array of indices"), bounds)

    def as_float32(self, values: Array) -> Array:
        with self._on_stream():
            return self._host_of(values).as_float32(self._view(values, "an array of weights"))

    def as_scale(self, scale: Scale | None, like: Array) -> Array:
        with self._on_stream():
            return self._host.as_scale(self._view(scale, "a scale"), self._view(like, self._name))

    def new_status(self, like: Array) -> Array:
        with self._on_stream():
            return self._host.new_status(self._view(like, self._name))

    def new_accumulator(self, like: Array) -> Array:
        with self._on_stream():
            return self._host.new_accumulator(self._view(like, self._name))

    def move_to_device_of(self, q: Array, options: Options, names: tuple[str, ...], copies: dict[Any, Any]) -> None:
        with self._on_stream():
            options |= {name: self._view(options[name], name) for name in names if name in options}
            self._host.move_to_device_of(self._view(q, "q"), options, names, copies)

    def attend(
        self, q: Array, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array
    ) -> OutAndLse:
        with self._on_stream():
            results = self._host.attend(*self._view_call(q, k, v, options, return_lse, out, lse))
            return self._deliver(results[0], out), self._deliver(results[1], lse)

    def explain(self, q: Array, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> str:
        with self._on_stream():
            return str(self._host.explain(*self._view_call(q, k, v, options, return_lse, out, lse)))

    def write_cache(self, k: Array, v: Array, slots: Array, options: Options) -> None:
        with self._on_stream():
            operands = self._view(k, "k"), self._view(v, "v"), self._view(slots, "slots")
            self._host.write_cache(*operands, self._view_options(options, appends=True))

    def find_prefixes(self, table: Array, lengths: Array, pool: Array, out: Array) -> Array:
        with self._on_stream():
            operands = self._view(table, "cache.page_table"), self._view(lengths, "cache.lengths")
            target = self._view(out, "out", written=True)
            return self._deliver(self._host.find_prefixes(*operands, self._view(pool, "cache.k"), target), out)

    def merge(self, outs: list[Array], lses: list[Array], out: Array, lse: Array) -> OutAndLse:
        with self._on_stream():
            parts = [self._view(x, "one of outs") for x in outs], [self._view(x, "one of lses") for x in lses]
            results = self._host.merge(*parts, *self._view_targets(out, lse))
            return self._deliver(results[0], out), self._deliver(results[1], lse)

    def _host_of(self, array: Array) -> ModuleType:
        return _numpy if isinstance(array, np.ndarray) else self._host

    def _on_stream(self) -> AbstractContextManager[None]:
        return nullcontext() if self._stream is None else self._stream.entered()

    def _view(self, value: Any, name: str, *, written: bool = False) -> Any:
        if not is_array(value) or isinstance(value, np.ndarray):  # which the binding reads among tensors too
            return value
        if self._host is _numpy:
            with _exporting(name):
                return np.from_dlpack(value)  # which is read-only unless the producer says otherwise
        import torch

        stream = None
        if _gpu_of(value, name) is not None:
            if self._stream is None:
                raise ValueError(f"{name} is on a GPU, but {self._name} is not; move them to one device")
            stream = self._stream.admit(value)
        if isinstance(value, torch.Tensor):
            return value
        with _exporting(name):
            self._views.append(torch.utils.dlpack.from_dlpack(_capsules.export(value, name, stream, written=written)))
        return self._views[-1]

    def _view_options(self, options: Options, *, appends: bool) -> Options:
        return {name: self._view(x, name, written=appends and name in CACHE_POOLS) for name, x in options.items()}

    def _view_targets(self, out: Array, lse: Array) -> OutAndLse:
        return self._view(out, "out", written=True), self._view(lse, "lse", written=True)

    def _view_call(
        self, q: Array, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array
    ) -> tuple[Any, ...]:
        operands = self._view(q, "q"), self._view(k, "k"), self._view(v, "v")
        dtype = options.pop("out_dtype", None)
        options = self._view_options(options, appends=k is not None)
        if dtype is not None:
            options["out_dtype"] = dtype if self._host is _numpy else self._torch_dtype(dtype, operands[0])
        return *operands, options, return_lse, *self._view_targets(out, lse)

    def _torch_dtype(self, dtype: Any, like: Array) -> Any:
        """Tries the dtype on the caller's library, whose refusal must come before a cache is written."""
        import torch

        try:
            found = dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)
            self._deliver(like.new_empty(1, dtype=found), None)
        except Exception as error:  # each library raises a class of its own
            raise TypeError(f"out_dtype is {dtype!r}; use a dtype that both torch and q's library have") from error
        return found

    def _deliver(self, result: Any, target: Array) -> Any:
        if target is not None or result is None:
            return target
        if isinstance(result, tuple):  # NVFP4's codes and block scales
            return tuple(self._deliver(part, None) for part in result)
        from_dlpack = _importer(self._first)
        return result if from_dlpack is None else from_dlpack(result)

"""Calls on NumPy arrays. _torch.py has the same functions for tensors."""

from typing import Any

import numpy as np

from foveal import _core
from foveal._runtime import _backend
from foveal._runtime._arguments import (
    Array,
    Options,
    OutAndLse,
    Scale,
    lse_shape,
    option_dtypes,
    out_shape,
    page_size_of,
    prefixes_shape,
)

OPTION_DTYPES = option_dtypes(np.dtype(np.int32), np.dtype(np.float32))


def as_int32(indices: Array | None, bounds: tuple[int, int]) -> Array | None:
    if isinstance(indices, np.ndarray) and indices.dtype == np.int64:
        return indices.clip(*bounds).astype(np.int32)
    return indices


def as_float32(values: Array | None) -> Array | None:
    if isinstance(values, np.ndarray) and values.dtype == np.float16:
        return values.astype(np.float32)
    return values


def as_scale(scale: Scale | None, like: Array) -> Array | None:
    return np.full(1, scale, np.float32) if isinstance(scale, int | float | np.floating) else as_float32(scale)


def new_status(like: Array) -> Array:
    return np.zeros(1, np.int32)


def new_accumulator(like: Array) -> Array:
    return np.empty(like.shape, np.promote_types(like.dtype, np.float32))


def move_to_device_of(q: Array, options: Options, names: tuple[str, ...], copies: dict[Any, Array]) -> None:
    """Arrays are all on the host."""


def _results(q: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> OutAndLse:
    dtype = options.pop("out_dtype", q.dtype)
    if dtype is not q.dtype and dtype != q.dtype:
        raise TypeError(f"out_dtype is {dtype!r}; NumPy has no 8-bit floats, so leave it out, or pass torch tensors")
    if out is None:
        out = np.empty(out_shape(q, v, options), dtype)
    if lse is None and return_lse:
        lse = np.empty(lse_shape(q), np.float32)
    return out, lse


def attend(q: Array, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> OutAndLse:
    out, lse = _results(q, v, options, return_lse, out, lse)
    if checker := _backend.checker.get():
        checker.attend(q, k, v, out, lse, options)
    else:
        _core.attend(q, k, v, out, lse, options, _backend.chosen.get(), 0, None)
    return out, lse


def write_cache(k: Array, v: Array, slots: Array, options: Options) -> None:
    if checker := _backend.checker.get():
        checker.write_cache(k, v, slots, options)
    else:
        _core.write_cache(k, v, slots, options, _backend.chosen.get(), 0)


def find_prefixes(table: Array, lengths: Array, pool: Array, out: Array | None) -> Array:
    page_size = page_size_of(table, pool)
    out = np.empty(prefixes_shape(table), np.int32) if out is None else out
    _core.find_prefixes(table, lengths, page_size, out, _backend.chosen.get(), 0)
    return out


def explain(q: Array, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> str:
    out, lse = _results(q, v, options, return_lse, out, lse)
    return _core.explain(q, k, v, out, lse, options, _backend.chosen.get())


def merge(outs: list[Array], lses: list[Array], out: Array | None, lse: Array | None) -> tuple[Array, Array]:
    out, lse = _results(outs[0], outs[0], {}, True, out, lse)
    if checker := _backend.checker.get():
        checker.merge(outs, lses, out, lse)
    else:
        _core.merge(outs, lses, out, lse, _backend.chosen.get(), 0)
    return out, lse

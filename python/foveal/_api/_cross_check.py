"""Compares each call with the reference. docs/reference/cross-check.md gives the limits."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal import _core
from foveal._api import _formats
from foveal._api._comparison import (
    LEAST_TOLERANCE,
    DisagreementError,
    Floats,
    compare_results,
    compare_rows,
    row_limits,
)
from foveal._runtime import _backend, _launch
from foveal._runtime._arguments import BLOCK_SCALES, CACHE_POOLS, Array, Options, lse_shape, out_shape
from foveal._runtime._results import FP8, NVFP4

# With these a kernel rounds q or k to their dtype once more.
_ROUNDED_INPUTS = frozenset(("qkv_bias.q", "qkv_bias.k", "qk_norm.q", "qk_norm.k", "rope.table", "rope.cos", "logn"))


@contextmanager
def cross_check(*, tolerance: float | None = None) -> Iterator[None]:
    """Runs this thread's calls on the reference too, and raises AssertionError at the first that disagrees.

    The message has the call's shapes, options and kernels. Results and caches are those of the usual backend.

    Args:
        tolerance: of a row's relative error. By default it follows from the call's dtype and the size of its scores.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}; pass at least 0, or None for the usual limits")
    token = _backend.checker.set(Checker(tolerance))
    try:
        yield
    finally:
        _backend.checker.reset(token)


class Checker:
    """Takes over the calls of `_launch` and `_numpy`, once their results are allocated."""

    def __init__(self, tolerance: float | None) -> None:
        self._tolerance = tolerance
        self._calls = 0

    def attend(self, q: Array, k: Array, v: Array, out: Array, lse: Array, options: Options) -> None:
        arguments = _as_tensors([q, k, v, out, lse, options])
        q, k, v, out, lse, options = arguments
        name = "cached_attention" if "cache.k" in options else "attention"
        with self._checking(name, {"q": q, "k": k, "v": v, **options, "out": out}, arguments):
            host_q, host_k, host_v, host_options = _launch.to_host((q, k, v, options), q.device)
            host_options.pop("out_block_scales", None)
            out_scale = host_options.pop("out_scale", 1)
            exact, exact_lse = _exact_results(out_shape(q, v, options), q)
            _core.attend(host_q, host_k, host_v, exact, exact_lse, host_options, _backend.REFERENCE, 0, None)
            _launch.attend(q, k, v, dict(options), False, out, lse)

            limits = self._limits(q.dtype, options, exact_lse, _compare_cache(options, host_options))
            exact *= out_scale
            compare_results(
                _floats(_decode(out, options, exact)), _floats(lse), exact.numpy(), exact_lse.numpy(), limits
            )

    def write_cache(self, k: Array, v: Array, slots: Array, options: Options) -> None:
        k, v, slots, options = _as_tensors([k, v, slots, options])
        with self._checking("write_cache", {"k": k, "v": v, "slots": slots, **options}, None):
            host_k, host_v, host_slots, host_options = _launch.to_host((k, v, slots, options), k.device)
            _core.write_cache(host_k, host_v, host_slots, host_options, _backend.REFERENCE, 0)
            _launch.write_cache(k, v, slots, dict(options))
            _compare_cache(options, host_options)

    def merge(self, outs: list[Array], lses: list[Array], out: Array, lse: Array) -> None:
        outs, lses, out, lse = _as_tensors([outs, lses, out, lse])
        with self._checking("merge", {"parts": len(outs), "outs[0]": outs[0], "out": out}, None):
            exact, exact_lse = _exact_results(outs[0].shape, outs[0])
            host_outs, host_lses = _launch.to_host((outs, lses), outs[0].device)
            _core.merge(host_outs, host_lses, exact, exact_lse, _backend.REFERENCE, 0)
            _launch.merge(outs, lses, out, lse)
            limits = self._limits(out.dtype, {}, exact_lse, 0)
            compare_results(_floats(out), _floats(lse), exact.numpy(), exact_lse.numpy(), limits)

    @contextmanager
    def _checking(self, function: str, shown: Options, arguments: list[Any] | None) -> Iterator[None]:
        out = shown["out" if "out" in shown else "cache.k"]
        if getattr(out, "is_cuda", False) and _launch.is_capturing(out.get_device()):
            raise RuntimeError("cross_check reads every result, which a CUDA graph cannot; capture outside of it")
        self._calls += 1
        token = _backend.checker.set(None)
        try:
            with torch.no_grad():
                yield
        except DisagreementError as disagreement:
            lines = [f"{name}: {_describe(x)}" for name, x in shown.items() if x is not None and name != "status"]
            if arguments is not None:
                q, k, v, out, lse, options = arguments
                lines.append(_core.explain(q, k, v, out, lse, options, _backend.chosen.get()))
            details = textwrap.indent("\n".join(lines), "  ")
            raise AssertionError(
                f"call {self._calls}, {function}, disagrees with the reference: {disagreement}\n{details}"
            ) from None
        finally:
            _backend.checker.reset(token)

    def _limits(self, dtype: torch.dtype, options: Options, lse: Tensor, cache_error: float) -> Floats:
        if self._tolerance is not None:
            return np.full(lse.shape, self._tolerance)
        return row_limits(
            torch.finfo(dtype).eps,
            lse.numpy(),
            rounds_inputs=not _ROUNDED_INPUTS.isdisjoint(options),
            eight_bit=dtype == FP8 or bool(options.get("precision")),
            cache_error=cache_error,
        )


def _floats(x: Tensor | None) -> Any:
    return None if x is None else x.detach().cpu().double().numpy()


def _as_tensors(value: Any) -> Any:
    """Turns arrays into tensors. One that a call can write shares its memory with its tensor."""
    if isinstance(value, dict):
        return {name: _as_tensors(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_tensors(item) for item in value]
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy())
    return value


def _exact_results(shape: tuple[int, ...], q: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = (torch.empty(each, dtype=torch.float64, device="cpu") for each in (shape, lse_shape(q)))
    return out, lse


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    text = f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
    if not value.is_contiguous():
        text += f", strides {list(value.stride())}"
    return f"{text} = {value.tolist()}" if value.dtype == torch.int32 and value.numel() <= 16 else text


def _decode(out: Tensor, options: Options, exact: Tensor) -> Tensor:
    """A code of 8 or 4 bits counts as the number, of all that round to it, that is nearest to the exact one."""
    if out.dtype not in (FP8, NVFP4):
        return out
    codes = out.view(torch.uint8).cpu()
    if out.dtype == FP8:
        return _formats.nearest_to_e4m3(codes, exact)
    blocks = math.prod(exact.shape[-2:]) // _formats.NVFP4_BLOCK
    places, _ = _formats.swizzled(math.prod(exact.shape[:-2]), blocks)
    block_scales = options["out_block_scales"].view(torch.uint8).cpu().flatten()[places]
    values, scale_errors = _formats.nearest_to_nvfp4(codes.contiguous(), block_scales, exact)
    return (values + scale_errors.repeat_interleave(_formats.NVFP4_BLOCK, -1)).view(exact.shape)


def _compare_cache(options: Options, exact: Options) -> float:
    """Returns the largest relative difference of a stored head, whose values may have been rounded the other way."""
    if "cache.k" not in options:
        return 0
    if options["cache.k"].shape[-1] in _formats.RECORD_BYTES:
        return _compare_blocks(["cache.k"], options, exact, _formats.decode_records, torch.finfo(FP8).eps)
    if BLOCK_SCALES[0] in options:
        halves = [[pool, scales] for pool, scales in zip(CACHE_POOLS, BLOCK_SCALES, strict=False) if scales in options]
        return max(_compare_blocks(names, options, exact, _formats.decode_nvfp4, 0.5) for names in halves)
    return max(_compare_pool(name, options[name].cpu(), exact[name]) for name in CACHE_POOLS if name in options)


def _compare_blocks(names: list[str], options: Options, exact: Options, decode: Any, limit: float) -> float:
    ours, theirs = ([each[name].view(torch.uint8).cpu() for name in names] for each in (options, exact))
    pages = torch.stack([(a != b).flatten(1).any(1) for a, b in zip(ours, theirs, strict=True)]).any(0).nonzero()[:, 0]
    if len(pages) == 0:
        return 0
    found, expected = (decode(*(x[pages] for x in each)) for each in (ours, theirs))
    places = (found.nan_to_num() != expected.nan_to_num()).any(-1).nonzero()
    rows = [_floats(x[places.unbind(1)]) for x in (found, expected)]
    places[:, 0] = pages[places[:, 0]]
    return compare_rows(names[0], rows[0], rows[1], _norms(rows[1]), limit, places.numpy()) if len(places) else 0


def _compare_pool(name: str, pool: Tensor, exact: Tensor) -> float:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[pool.element_size()]
    places = (pool.view(bits) != exact.view(bits)).any(-1).nonzero()
    if len(places) == 0:
        return 0
    ours, theirs = (_floats(x.view(bits)[places.unbind(1)].view(x.dtype)) for x in (pool, exact))
    norms = _norms(theirs)
    if pool.dtype == torch.int8:
        limits = math.sqrt(pool.shape[-1]) / norms
    else:
        limits = max(torch.finfo(pool.dtype).eps, LEAST_TOLERANCE)
    return compare_rows(name, ours, theirs, norms, limits, places.numpy())


def _norms(rows: Any) -> Any:
    return np.nan_to_num(np.linalg.norm(rows, axis=-1), nan=1, posinf=1).clip(min=1e-30)

"""Calls on torch tensors. _numpy.py has the same functions for arrays.

A plain eager call goes straight to the binding, since torch's dispatcher would cost more than a short kernel. The
registered ops serve whatever has to see the call: a compiler, a tracer, a tensor subclass or autograd.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from foveal import _core
from foveal._runtime import _launch, _ops, _results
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
from foveal._runtime._results import FP8, NVFP4, deliver
from foveal._runtime._unusual import explain_failure, refuse_unreadable

OPTION_DTYPES = option_dtypes(torch.int32, torch.float32)
_PLAIN_TYPES = Tensor, Parameter
_NO_OPTIONS: Options = {}
explain, new_status = _launch.explain, _launch.new_status


def as_int32(indices: Array | None, bounds: tuple[int, int]) -> Array | None:
    if isinstance(indices, Tensor) and indices.dtype is torch.int64:
        return indices.clamp(*bounds).int()
    return indices


def as_float32(values: Array | None) -> Array | None:
    if isinstance(values, Tensor) and values.dtype in (torch.float16, torch.bfloat16):
        return values.float()
    return values


def as_scale(scale: Scale | None, like: Tensor) -> Array | None:
    if isinstance(scale, (int, float, np.floating)):
        return like.new_full((1,), scale, dtype=torch.float32)  # type: ignore[arg-type]
    return as_float32(scale)


def new_accumulator(like: Tensor) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def move_to_device_of(q: Tensor, options: Options, names: tuple[str, ...], copies: dict[Any, Any]) -> None:
    """A table on the host is copied to q's GPU when first used there, and the copy is kept in `copies`."""
    for name in names:
        table = options.get(name)
        if table is None or (isinstance(table, Tensor) and (table.is_cuda or not q.is_cuda)):
            continue
        if torch.compiler.is_compiling() or not q.is_cuda:
            options[name] = torch.as_tensor(table, device=q.device)
        else:
            options[name] = _current_copy(torch.as_tensor(table), copies, name, q.device)


def _current_copy(table: Tensor, copies: dict[Any, Any], name: str, device: torch.device) -> Array:
    # `_version` counts in-place edits, except in inference mode and in NumPy's memory, which is not resizable.
    is_counted = not table.is_inference() and table.untyped_storage().resizable()
    stamp = (table._version, table.data_ptr()) if is_counted else None
    source, old_stamp, contents, copy = copies.get((device, name), (None,) * 4)
    # It also misses a write to `.data`, so the last 1024 values are always compared. That covers all slopes or axes.
    if stamp and source is table and stamp == old_stamp and table.ravel()[-1024:].equal(contents.ravel()[-1024:]):
        return copy
    if copy is None or (copy.shape, copy.dtype) != (table.shape, table.dtype):
        contents, copy = table.detach().clone(), table.detach().to(device, copy=True)
    elif not table.equal(contents):
        with torch.inference_mode():  # in place, since a captured graph may hold the copy's address
            copy.copy_(table)
            contents.copy_(table)
    copies[device, name] = table, stamp, contents, copy
    return copy


def is_observed(operands: tuple[Any, ...], options: Options = _NO_OPTIONS) -> bool:
    """Whether the call must go through a torch op, for a compiler, a mode, a subclass or autograd to see it."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    ):
        return True
    return _core.any_unusual(operands, options, _PLAIN_TYPES, is_grad_enabled())


def _check_target(target: Tensor | None, name: str, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> None:
    """The ops are functional, so the core never sees a caller's `out`, and copying to it would convert or broadcast."""
    if target is None:
        return
    if target.dtype != dtype:
        raise TypeError(f"{name} has dtype {target.dtype}; it must be {dtype}")
    if target.shape != shape or target.device != like.device:
        raise ValueError(
            f"{name} has shape {list(target.shape)} on {target.device}; "
            f"it must have shape {list(shape)} on {like.device}"
        )


def attend(q: Tensor, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> OutAndLse:
    if "out_dtype" in options or (out is not None and (type(out) is not Tensor or out.dtype is NVFP4)):
        out = _results.take_target(out, options)
    try:
        if is_observed((q, k, v, out, lse), options) or q.is_meta:
            return _run_op(q, k, v, options, return_lse, out, lse)
        out, lse = _launch.attend(q, k, v, options, return_lse, out, lse)
    except RuntimeError:
        explain_failure({"q": q, "k": k, "v": v, "out": out, "lse": lse, **options})
        raise
    return (out, options["out_block_scales"]) if "out_block_scales" in options else out, lse


def _run_op(q: Tensor, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> OutAndLse:
    refuse_unreadable({"q": q, "k": k, "v": v, "out": out, "lse": lse, **options})
    block_scales = options.pop("out_block_scales", None)
    if out is not None:
        if q.dtype == FP8 or out.dtype in (FP8, NVFP4):
            options["out_dtype"] = out.dtype
        shape, dtype = out_shape(q, v, options), options.get("out_dtype", q.dtype)
        _check_target(out, "out", _results.codes_shape(shape, dtype), dtype, q)
        _check_target(block_scales, "out_block_scales", _results.block_scales_shape(shape), FP8, q)
    _check_target(lse, "lse", lse_shape(q), torch.float32, q)
    results = _ops.attend(q, k, v, options, return_lse)
    out, lse = deliver(results[0], out), deliver(results[1], lse) if return_lse else None
    return (out, deliver(results[2], block_scales)) if out.dtype == NVFP4 else out, lse


def write_cache(k: Tensor, v: Tensor | None, slots: Tensor, options: Options) -> None:
    try:
        if is_observed((k, v, slots), options) or k.is_meta:
            refuse_unreadable({"k": k, "v": v, "slots": slots, **options})
            _ops.write(k, v, slots, options)
        else:
            _launch.write_cache(k, v, slots, options)
    except RuntimeError:
        explain_failure({"k": k, "v": v, "slots": slots, **options})
        raise


def find_prefixes(table: Tensor, lengths: Tensor, pool: Tensor, out: Tensor | None) -> Array:
    page_size = page_size_of(table, pool)
    if not (is_observed((table, lengths, out)) or table.is_meta):
        return _launch.find_prefixes(table, lengths, page_size, out)
    refuse_unreadable({"cache.page_table": table, "cache.lengths": lengths, "out": out})
    _check_target(out, "out", prefixes_shape(table), torch.int32, table)
    return deliver(_ops.find_prefixes(table, lengths, page_size), out)


def merge(outs: list[Tensor], lses: list[Tensor], out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    try:
        if is_observed((*outs, *lses, out, lse)) or outs[0].is_meta:
            return _run_merge_op(outs, lses, out, lse)
        return _launch.merge(outs, lses, out, lse)
    except RuntimeError:
        explain_failure(_parts_by_name(outs, lses, out, lse))
        raise


def _parts_by_name(outs: list[Tensor], lses: list[Tensor], out: Tensor | None, lse: Tensor | None) -> Options:
    parts = {f"{name}[{n}]": x for name, each in (("outs", outs), ("lses", lses)) for n, x in enumerate(each)}
    return {**parts, "out": out, "lse": lse}


def _run_merge_op(outs: list[Tensor], lses: list[Tensor], out: Tensor | None, lse: Tensor | None) -> OutAndLse:
    refuse_unreadable(_parts_by_name(outs, lses, out, lse))
    first = outs[0]
    dtype = first.dtype if out is None else out.dtype
    _check_target(out, "out", first.shape, dtype, first)
    _check_target(lse, "lse", lse_shape(first), torch.float32, first)
    results = _ops.merge(outs, lses, dtype)
    return deliver(results[0], out), deliver(results[1], lse)

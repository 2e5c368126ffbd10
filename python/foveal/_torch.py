"""Calls on torch tensors. _numpy.py has the same functions for arrays.

A plain eager call goes straight to the binding, since torch's dispatcher would cost more than a short kernel. The
registered ops serve whatever has to see the call: a compiler, a tracer, a tensor subclass or autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from foveal import _launch, _ops
from foveal._arguments import INDEX_BOUNDS, Array, Options, lse_shape, out_shape
from foveal._launch import explain, new_state

__all__ = ["as_float32", "as_int32", "attend", "explain", "merge", "move_beside", "new_accumulator", "new_state"]


def as_int32(indices: Array | None) -> Array | None:
    if isinstance(indices, Tensor) and indices.dtype == torch.int64:
        return indices.clamp(*INDEX_BOUNDS).int()
    return indices


def as_float32(values: Array | None) -> Array | None:
    if isinstance(values, Tensor) and values.dtype in (torch.float16, torch.bfloat16):
        return values.float()
    return values


def new_accumulator(like: Tensor) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def move_beside(q: Tensor, options: Options, names: tuple[str, ...], copies: dict[Any, Array]) -> None:
    """A table on the host is copied to q's GPU when first used there, and the copy is kept in `copies`."""
    for name in names:
        table = options.get(name)
        if table is None or (isinstance(table, Tensor) and (table.is_cuda or not q.is_cuda)):
            continue
        if torch.compiler.is_compiling():
            options[name] = torch.as_tensor(table, device=q.device)
            continue
        if (name, q.device) not in copies:
            copies[name, q.device] = torch.as_tensor(table, device=q.device)
        options[name] = copies[name, q.device]


def _is_observed(operands: Sequence[Any]) -> bool:
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    records_gradients = torch.is_grad_enabled()
    for operand in operands:
        kind = type(operand)
        if kind is Tensor or kind is Parameter:
            if records_gradients and operand.requires_grad:
                return True
        elif kind is not int and issubclass(kind, Tensor):
            return True
    return False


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


def _deliver(result: Tensor, target: Tensor | None) -> Tensor:
    return result if target is None else target.copy_(result)


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    options: Options,
    return_lse: bool,
    out: Tensor | None,
    lse: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if not (_is_observed((q, k, v, *options.values())) or q.is_meta):
        return _launch.attend(q, k, v, options, return_lse, out, lse, keep_state=True)
    _check_target(out, "out", out_shape(q, v, options), q.dtype, q)
    _check_target(lse, "lse", lse_shape(q), torch.float32, q)
    results = _ops.attend(q, k, v, options, return_lse)
    return _deliver(results[0], out), _deliver(results[1], lse) if return_lse else None


def merge(outs: list[Tensor], lses: list[Tensor], out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    if not (_is_observed(outs + lses) or outs[0].is_meta):
        return _launch.merge(outs, lses, out, lse)
    first = outs[0]
    dtype = first.dtype if out is None else out.dtype
    _check_target(out, "out", first.shape, dtype, first)
    _check_target(lse, "lse", lse_shape(first), torch.float32, first)
    results = _ops.merge(outs, lses, dtype)
    return _deliver(results[0], out), _deliver(results[1], lse)

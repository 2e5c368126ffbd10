"""Refuses tensors whose values are not their strided memory.

A plain eager call cannot afford these questions. It comes here only after torch has failed to lend its memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter


def overrides_functions(x: Any) -> bool:
    """Whether x is a tensor whose class may give it a meaning of its own, as torch's CausalBias does."""
    kind = type(x)
    if kind is Tensor or kind is Parameter or not isinstance(x, Tensor):
        return False
    is_plain = getattr(kind.__torch_function__, "__module__", None) in ("torch._tensor", "torch._C", None)
    return not is_plain and torch._C._is_torch_function_enabled()


def refuse_unreadable(operands: dict[str, Any]) -> None:
    """The first operand's subclass is allowed, and sees the op. Operands that are no tensors may be symbolic."""
    first = next(iter(operands.values()))
    for name, x in operands.items():
        if not isinstance(x, Tensor):
            continue
        if x.is_nested:
            raise TypeError(f"{name} is nested; pass its values and q_offsets, or nest all three operands of SDPA")
        if overrides_functions(x) and type(x) is not type(first):
            raise TypeError(
                f"{name} is a {type(x).__name__}, whose memory may not hold its values; pass a plain tensor, "
                "or in place of a CausalBias causal='top_left' or 'bottom_right'"
            )
        if x.layout != torch.strided:
            raise TypeError(f"{name} has the layout {x.layout}; pass its to_dense()")
        if x.is_quantized:
            raise TypeError(f"{name} has dtype {x.dtype}; pass its dequantize()")
        if torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Negative):  # is_neg(), which Dynamo cannot trace
            raise ValueError(f"{name} is a lazily negated view; pass its resolve_neg()")
        if x.is_meta and not first.is_meta:  # torch would run the op's fake, whose result is uninitialised
            raise ValueError(f"{name} is on the meta device, and has no values; move it to {first.device}")


def explain_failure(operands: dict[str, Any]) -> None:
    """Names the operand, if there is one, for which torch has raised a RuntimeError about its own internals."""
    refuse_unreadable(operands)
    for name, x in operands.items():
        if hasattr(x, "__tensor_flatten__"):  # it wraps other tensors
            raise TypeError(
                f"{name} is a {type(x).__name__}, which cannot run Foveal's op; "
                "pass a plain tensor, such as a DTensor's to_local()"
            )

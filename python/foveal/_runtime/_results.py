"""The tensors that a call on torch tensors returns.

Among a call's options, "out_dtype" is the dtype of `out` and "out_block_scales" holds those of an NVFP4 result.
"""

import math
from typing import Any

import torch
from torch import Tensor

from foveal._runtime._arguments import Options, lse_shape, out_shape

FP8, NVFP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
OUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, FP8, NVFP4)


def take_target(out: Any, options: Options) -> Any:
    """Checks "out_dtype" against a caller's `out`, and moves an NVFP4 pair's block scales to the options."""
    if isinstance(out, (tuple, list)) and len(out) == 2 and getattr(out[0], "dtype", None) == NVFP4:
        out, options["out_block_scales"] = out
    elif getattr(out, "dtype", None) == NVFP4:
        raise TypeError(f"out has dtype {NVFP4}, but no block scales; pass a pair (codes, block_scales)")
    if "out_dtype" in options:
        dtype = options["out_dtype"]
        if dtype not in OUT_DTYPES:
            raise TypeError(f"out_dtype is {dtype!r}; use q's dtype, {FP8}, {NVFP4}, or a 16-bit one if q has 8 bits")
        if getattr(out, "dtype", dtype) != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {dtype}; leave out_dtype out")
    return out


def plain_dtype(q: Tensor) -> torch.dtype:
    dtype = q.dtype
    return torch.bfloat16 if dtype == FP8 else dtype


def codes_shape(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2) if dtype == NVFP4 and shape else shape


def block_scales_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """One for each 16 channels of a token, in whole tiles of 128 by 4."""
    return (math.prod(shape[:-2]) + 127) // 128 * 128, (math.prod(shape[-2:]) + 63) // 64 * 4


def allocate(
    q: Tensor, v: Tensor | None, options: Options, return_lse: bool, out: Tensor | None, lse: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Makes the results that the caller has not given. It takes "out_dtype" out of the options."""
    dtype = options.pop("out_dtype", None) or plain_dtype(q)
    if out is None:
        shape = out_shape(q, v, options)
        if dtype is NVFP4:  # a matrix product reads whole tiles, so their padding must not be NaN
            options["out_block_scales"] = q.new_zeros(block_scales_shape(shape), dtype=FP8)
            shape = codes_shape(shape, dtype)
        out = q.new_empty(size=shape, dtype=dtype)  # torch parses a keyword faster
    if lse is None and return_lse:
        lse = q.new_empty(size=lse_shape(q), dtype=torch.float32)
    return out, lse


def deliver(result: Tensor, target: Tensor | None) -> Tensor:
    if target is None:
        return result
    if target.dtype == NVFP4:  # which torch cannot copy on every device
        target.view(torch.uint8).copy_(result.view(torch.uint8))
        return target
    return target.copy_(result)

"""The conventions of flash_attn that no option expresses: its descales, its RoPE positions and its LSE."""

import math
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._api._attention import attend
from foveal._api._cache import KVCache
from foveal._runtime._results import FP8

Keywords: TypeAlias = dict[str, Any]  # of `attention` or `cached_attention`
Descales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]
_Results: TypeAlias = tuple[Tensor, Tensor | None]  # out, and the LSE if the keywords ask for it


def without_cache(q: Tensor, k: Tensor, v: Tensor, descales: Descales, options: Keywords) -> _Results:
    q_descale, k_descale, v_descale = descales
    if q_descale is not None or k_descale is not None or v_descale is not None:
        _check_descales(descales, q, k, _batch(q, options))
        if q_descale is not None:
            q_descale = q_descale.repeat_interleave(q.shape[-2] // k.shape[-2], 1)
        options["qkv_scales"] = q_descale, k_descale, v_descale
    return _call(q, k, v, None, options)


def with_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, descales: Descales, options: Keywords
) -> _Results:
    q_descale, k_descale, v_descale = descales
    if q.dtype != FP8 and q_descale is None and k_descale is None and v_descale is None:
        return _append_and_attend(q, k, v, cache, options)

    # A descale belongs to a sequence, and a KVCache's scale to all of them. So the cache is read unscaled: K's
    # descale moves to q, and V's to the result.
    _check_descales(descales, q, cache.k, _batch(q, options))
    dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    offsets = options.get("q_offsets")

    def scaled(x: Tensor, *factors: Tensor | None) -> Tensor:
        for factor in factors:
            if factor is not None:
                x = (x.float().unflatten(-2, (factor.shape[1], -1)) * _by_token(factor, x, offsets)).flatten(-3, -2)
        return x.to(dtype)

    def as_stored(x: Tensor | None, descale: Tensor | None) -> Tensor | None:
        return None if x is None else scaled(x, None if descale is None or x.dtype == FP8 else 1 / descale)

    q, k, v = scaled(q, q_descale, k_descale), as_stored(k, k_descale), as_stored(v, v_descale)
    out, lse = _append_and_attend(q, k, v, cache, options)
    return scaled(out, v_descale), lse


def _append_and_attend(q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, options: Keywords) -> _Results:
    if k is not None and "rope" in options:
        # flash_attn's queries count their positions from the first new key; with no mask, all have that key's position.
        # If that differs from Foveal's rule, a first call only appends k and v: with chunk=1 a query sees one key.
        tokens, is_masked = q.shape[1], options["causal"] or "window" in options
        if k.shape[1] != tokens or (tokens > 1 and not is_masked):
            attend(q, k, v, cache, options | {"chunk": 1})
            del options["position_offsets"]
            steps = torch.arange(tokens, dtype=torch.int32, device=q.device)
            options["positions"] = cache.lengths[:, None] + (steps if is_masked else torch.zeros_like(steps))
            cache, k, v = replace(cache, lengths=cache.lengths + k.shape[1]), None, None
    return _call(q, k, v, cache, options)


def _call(q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache | None, options: Keywords) -> _Results:
    if "return_lse" not in options:
        return attend(q, k, v, cache, options), None
    out, lse = attend(q, k, v, cache, options)
    return out, lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _check_descales(descales: Descales, q: Tensor, k: Tensor, batch: int) -> None:
    for name, descale in zip("qkv", descales, strict=True):
        if descale is None:
            continue
        dtype = q.dtype if name == "q" else k.dtype
        if dtype != FP8:
            raise ValueError(f"{name}_descale is given, but {name} has dtype {dtype}; leave it out, or pass {FP8}")
        if descale.ndim != 2 or descale.shape[0] != batch or descale.shape[1] != k.shape[-2]:
            raise ValueError(
                f"{name}_descale has shape {list(descale.shape)}; it must be [B = {batch}, Hkv = {k.shape[-2]}]"
            )


def _batch(q: Tensor, options: Keywords) -> int:
    return options["q_offsets"].shape[0] - 1 if "q_offsets" in options else q.shape[0]


def _by_token(factors: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    """Makes [B, Hkv] factors broadcast to x as [..., tokens, Hkv, heads of a group, channels]."""
    if offsets is None:
        return factors[:, None, :, None, None]
    sequences = torch.bucketize(torch.arange(x.shape[0], device=x.device), offsets[1:-1], right=True)
    return factors[sequences, :, None, None]

"""The functions of flash_attn 2.8, with its signatures and conventions. docs/flash-attn.md lists the differences.

`causal` lines up the last query with the last key, both sides of `window_size` are inclusive and a negative one is
open, and the LSE of a row that sees no key is +inf. `deterministic` concerns the backward pass, and changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._attention import attend
from foveal._cache import CacheOfOneCall, KVCache
from foveal._options import Alibi
from foveal._results import FP8
from foveal._rope import Rope
from foveal._sdpa import refuse_dropout

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Keywords: TypeAlias = dict[str, Any]
_Descales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Attention on [B, S, heads, channels]. With `return_attn_probs` it returns (out, lse, an empty tensor)."""
    refuse_dropout("dropout_p", dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _with_probs(*_attend(q, k, v, (q_descale, k_descale, v_descale), options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Attention on packed sequences, [T, heads, channels]. With a table of pages, k and v are the pages."""
    refuse_dropout("dropout_p", dropout_p)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    options |= {"q_offsets": cu_seqlens_q, "max_q_len": _on_host(max_seqlen_q), "max_kv_len": _on_host(max_seqlen_k)}
    descales = q_descale, k_descale, v_descale
    table = _either_table(block_table, page_table)
    if table is None:
        return _with_probs(*_attend(q, k, v, descales, options | {"kv_offsets": cu_seqlens_k}))
    cache = CacheOfOneCall(k, v, cu_seqlens_k.diff(), page_table=table)
    return _with_probs(*_attend_to_cache(q, None, None, cache, descales, options))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Writes k and v to the cache from `cache_seqlens` on, and attends to all that it then holds."""
    batch, tokens, _, _ = _four_axes("q", q, "B, S, H, D")
    pages, page_size, _, _ = _four_axes("k_cache", k_cache, "pages, page size, Hkv, D")
    table = _either_table(block_table, page_table)
    if cache_batch_idx is not None:
        table = cache_batch_idx[:, None] if table is None else table[cache_batch_idx]
    elif table is None and pages > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    capacity = page_size * (1 if table is None else table.shape[-1])
    if cache_seqlens is None and k is not None:
        raise ValueError("cache_seqlens is None, so the cache is full; pass the lengths at which k and v are written")
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = q.new_full((batch,), capacity if cache_seqlens is None else cache_seqlens, dtype=torch.int32)
    cache = CacheOfOneCall(k_cache, v_cache, cache_seqlens, page_table=table, left_padding=cache_leftpad)

    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    if num_splits == 1:  # which is how flash_attn's callers ask for bits that do not depend on the batch
        options["batch_invariant"] = True
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("k is None, but rotary_cos and rotary_sin turn new tokens; pass k and v, or neither table")
        options["rope"] = _rope(rotary_cos, rotary_sin, rotary_interleaved, capacity + tokens)
        options["position_offsets"] = cache_leftpad  # flash_attn turns a token by its slot
    if q_descale is k_descale is v_descale is rotary_cos is None and not return_softmax_lse and q.dtype is not FP8:
        return attend(q, k, v, cache, options)  # nothing is left to translate
    out, lse = _attend_to_cache(q, k, v, cache, (q_descale, k_descale, v_descale), options)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [B, S, 3, H, D]."""
    q, k, v = _unstack("qkv", qkv, 3)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with k and v as [B, Sk, 2, Hkv, D]."""
    k, v = _unstack("kv", kv, 2)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on [T, 3, H, D]."""
    q, k, v = _unstack("qkv", qkv, 3)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with k and v as [Tk, 2, Hkv, D]."""
    k, v = _unstack("kv", kv, 2)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


# Arguments and results.


def _options(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, slopes: Tensor | None, return_lse: bool
) -> _Keywords:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}; pass a pair (left, right), with -1 for an open side")
    left, right = window
    options: _Keywords = {"causal": causal}
    if scale is not None:
        options["scale"] = scale
    if return_lse:
        options["return_lse"] = True
    if left >= 0 or right >= 0:
        options["window"] = left if left >= 0 else None, right if right >= 0 else None
    if softcap > 0:
        options["softcap"] = softcap
    if slopes is not None:
        options["alibi"] = Alibi(slopes, symmetric=not causal)
    return options


def _four_axes(name: str, tensor: Tensor, axes: str) -> torch.Size:
    shape = tensor.shape
    if len(shape) != 4:
        raise ValueError(f"{name} has shape {list(shape)}; it must be [{axes}]")
    return shape


def _unstack(name: str, stacked: Tensor, count: int) -> tuple[Tensor, ...]:
    if stacked.ndim < 4 or stacked.shape[-3] != count:
        raise ValueError(f"{name} has shape {list(stacked.shape)}; it must be [..., tokens, {count}, heads, channels]")
    return stacked.unbind(-3)


def _on_host(length: Tensor | int) -> int:
    """Callers often pass `lengths.max()` as it is."""
    return int(length) if isinstance(length, Tensor) else length


def _either_table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table are both given; they are two names of one table, so pass one")
    return page_table if block_table is None else block_table


def _rope(cos: Tensor | None, sin: Tensor | None, interleaved: bool, rows: int) -> Rope:
    if cos is None or sin is None or cos.ndim != 2 or cos.shape != sin.shape:
        shapes = " and ".join("None" if x is None else str(list(x.shape)) for x in (cos, sin))
        raise ValueError(f"rotary_cos and rotary_sin are {shapes}; both must be [positions, pairs]")
    return Rope(torch.stack([cos[:rows], sin[:rows]], -1).float(), style="gptj" if interleaved else "neox")


def _with_probs(out: Tensor, lse: Tensor | None) -> Any:
    """Without dropout, flash_attn returns no probabilities either."""
    return out if lse is None else (out, lse, out.new_empty(0))


def _check_descales(descales: _Descales, q: Tensor, k: Tensor, batch: int) -> None:
    for half, descale in zip("qkv", descales, strict=True):
        if descale is None:
            continue
        dtype = q.dtype if half == "q" else k.dtype
        if dtype != FP8:
            raise ValueError(f"{half}_descale is given, but {half} has dtype {dtype}; leave it out, or pass {FP8}")
        if descale.ndim != 2 or descale.shape[0] != batch or descale.shape[1] != k.shape[-2]:
            raise ValueError(
                f"{half}_descale has shape {list(descale.shape)}; it must be [B = {batch}, Hkv = {k.shape[-2]}]"
            )


def _batch(q: Tensor, options: _Keywords) -> int:
    return options["q_offsets"].shape[0] - 1 if "q_offsets" in options else q.shape[0]


# The calls.


def _call(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache | None, options: _Keywords
) -> tuple[Tensor, Tensor | None]:
    if "return_lse" not in options:
        return attend(q, k, v, cache, options), None
    out, lse = attend(q, k, v, cache, options)
    return out, lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _attend(q: Tensor, k: Tensor, v: Tensor, descales: _Descales, options: _Keywords) -> tuple[Tensor, Tensor | None]:
    q_descale, k_descale, v_descale = descales
    if q_descale is not None or k_descale is not None or v_descale is not None:
        _check_descales(descales, q, k, _batch(q, options))
        if q_descale is not None:
            q_descale = q_descale.repeat_interleave(q.shape[-2] // k.shape[-2], 1)
        options["qkv_scales"] = q_descale, k_descale, v_descale
    return _call(q, k, v, None, options)


def _attend_to_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, descales: _Descales, options: _Keywords
) -> tuple[Tensor, Tensor | None]:
    q_descale, k_descale, v_descale = descales
    if q.dtype != FP8 and q_descale is None and k_descale is None and v_descale is None:
        return _append_and_attend(q, k, v, cache, options)

    # A descale belongs to a sequence, and a KVCache's scale to all of them. So the cache is used as bare codes: K's
    # descale moves to q, and V's to the result.
    _check_descales(descales, q, cache.k, _batch(q, options))
    dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    offsets = options.get("q_offsets")

    def times(x: Tensor, *factors: Tensor | None) -> Tensor:
        for factor in factors:
            if factor is not None:
                x = (x.float().unflatten(-2, (factor.shape[1], -1)) * _by_token(factor, x, offsets)).flatten(-3, -2)
        return x.to(dtype)

    def codes(x: Tensor | None, descale: Tensor | None) -> Tensor | None:
        return None if x is None else times(x, None if descale is None or x.dtype == FP8 else 1 / descale)

    q, k, v = times(q, q_descale, k_descale), codes(k, k_descale), codes(v, v_descale)
    out, lse = _append_and_attend(q, k, v, cache, options)
    return times(out, v_descale), lse


def _by_token(factors: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    """[B, Hkv], so that it broadcasts to x's tokens, its KV heads, the heads of each, and their channels."""
    if offsets is None:
        return factors[:, None, :, None, None]
    sequences = torch.bucketize(torch.arange(x.shape[0], device=x.device), offsets[1:-1], right=True)
    return factors[sequences, :, None, None]


def _append_and_attend(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, options: _Keywords
) -> tuple[Tensor, Tensor | None]:
    if k is not None and "rope" in options:
        # flash_attn turns the queries as if they began at the first new key, and without a mask as if all stood there.
        # Where that is not their own tokens' place, k is appended by a call of its own, whose queries see one key.
        tokens, is_masked = q.shape[1], options["causal"] or "window" in options
        if k.shape[1] != tokens or (tokens > 1 and not is_masked):
            attend(q, k, v, cache, options | {"chunk": 1})
            del options["position_offsets"]
            steps = torch.arange(tokens, dtype=torch.int32, device=q.device)
            options["positions"] = cache.lengths[:, None] + (steps if is_masked else torch.zeros_like(steps))
            cache, k, v = replace(cache, lengths=cache.lengths + k.shape[1]), None, None
    return _call(q, k, v, cache, options)

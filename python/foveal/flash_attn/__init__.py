"""The functions of flash_attn 2.8, with its signatures and conventions.

`causal` lines up the last query with the last key, both sides of `window_size` are inclusive and a negative one is
open, and the LSE of a row that sees no key is +inf. `deterministic` concerns the backward pass, and changes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._api._attention import attend
from foveal._api._cache import CacheOfOneCall
from foveal._api._options import Alibi
from foveal._api._rope import Rope
from foveal._api._sdpa import refuse_dropout
from foveal._runtime._results import FP8
from foveal.flash_attn import _calls

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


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
    return _with_probs(*_calls.without_cache(q, k, v, (q_descale, k_descale, v_descale), options))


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
        return _with_probs(*_calls.without_cache(q, k, v, descales, options | {"kv_offsets": cu_seqlens_k}))
    cache = CacheOfOneCall(k, v, cu_seqlens_k.diff(), page_table=table)
    return _with_probs(*_calls.with_cache(q, None, None, cache, descales, options))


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
            raise ValueError(
                "k is None, but rotary_cos and rotary_sin rotate new tokens; pass k and v, or neither table"
            )
        options["rope"] = _rope(rotary_cos, rotary_sin, rotary_interleaved, capacity + tokens)
        options["position_offsets"] = cache_leftpad  # flash_attn's position is the slot, left padding included
    if q_descale is k_descale is v_descale is rotary_cos is None and not return_softmax_lse and q.dtype is not FP8:
        return attend(q, k, v, cache, options)  # nothing is left to translate
    out, lse = _calls.with_cache(q, k, v, cache, (q_descale, k_descale, v_descale), options)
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


def _options(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, slopes: Tensor | None, return_lse: bool
) -> _calls.Keywords:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}; pass a pair (left, right), with -1 for an open side")
    left, right = window
    options: _calls.Keywords = {"causal": causal}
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

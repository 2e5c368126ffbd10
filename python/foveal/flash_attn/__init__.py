"""The functions of flash_attn 2.8, with its signatures and conventions.

`causal` lines up the last query with the last key, both sides of `window_size` are inclusive and a negative one is
open, and the LSE of a row that sees no key is +inf. `deterministic` concerns the backward pass, and changes nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foveal._api._attention import attend
from foveal._api._cache import CacheOfOneCall
from foveal._api._sdpa import refuse_dropout
from foveal._runtime._results import FP8
from foveal.flash_attn import _calls
from foveal.flash_attn._install import install

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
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
    options = _calls.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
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
    options = _calls.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    options |= _calls.packing(cu_seqlens_q, max_seqlen_q, max_seqlen_k)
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
    table = _either_table(block_table, page_table)
    cache = _calls.cache_of(q, k, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, table)
    options = _calls.options_of(softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    if num_splits == 1:  # which is how flash_attn's callers ask for bits that do not depend on the batch
        options["batch_invariant"] = True
    if rotary_cos is not None or rotary_sin is not None:
        options |= _calls.rope(q, k, cache, rotary_cos, rotary_sin, rotary_interleaved)
    if q_descale is k_descale is v_descale is rotary_cos is None and not return_softmax_lse and q.dtype is not FP8:
        return attend(q, k, v, cache, options)  # nothing is left to translate
    out, lse = _calls.with_cache(q, k, v, cache, (q_descale, k_descale, v_descale), options)
    return out if lse is None else (out, _with_positive_infinity(lse))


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
    q, k, v = _calls.unstack("qkv", qkv, 3)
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
    k, v = _calls.unstack("kv", kv, 2)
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
    q, k, v = _calls.unstack("qkv", qkv, 3)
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
    k, v = _calls.unstack("kv", kv, 2)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def _either_table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table are both given; they are two names of one table, so pass one")
    return page_table if block_table is None else block_table


def _with_probs(out: Tensor, lse: Tensor | None) -> Any:
    """Without dropout, flash_attn returns no probabilities either."""
    return out if lse is None else (out, _with_positive_infinity(lse), out.new_empty(0))


def _with_positive_infinity(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)

"""`flash_attn_interface`: the functions of FlashAttention-3, with its signatures and conventions.

Unlike in FlashAttention-2, the LSE of a row that sees no key is -inf. `num_splits`, `pack_gqa`, `sm_margin`,
`scheduler_metadata` and `deterministic` tune its kernels or its backward pass, and change no result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._api._attention import merge
from foveal._api._cache import CacheOfOneCall
from foveal.flash_attn import _calls

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(qv=qv)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, return_attn_probs)
    out, lse = _calls.without_cache(q, k, v, (q_descale, k_descale, v_descale), options)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = _calls.split_heads(qkv, num_heads_q)
    rest = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *rest, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(qv=qv, seqused_q=seqused_q)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, return_attn_probs)
    options |= _calls.packing(cu_seqlens_q, max_seqlen_q, max_seqlen_k)
    descales = q_descale, k_descale, v_descale
    if seqused_k is None:
        out, lse = _calls.without_cache(q, k, v, descales, options | {"kv_offsets": cu_seqlens_k})
    else:  # offsets allow no gaps, so each sequence reads all tokens as a cache, with those before it as left padding
        starts = cu_seqlens_k[:-1]
        k, v = (x.expand(len(starts), *x.shape) for x in (k, v))
        cache = CacheOfOneCall(k, v, starts + seqused_k, left_padding=starts)
        del options["max_kv_len"]  # which would have to count that padding
        out, lse = _calls.with_cache(q, None, None, cache, descales, options)
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """With `return_softmax_lse` it returns (out, lse) and two empty tensors, in place of the split-KV buffers."""
    _refuse(qv=qv, rotary_seqlens=rotary_seqlens)
    indices = cache_seqlens, cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q
    cache = _calls.cache_of(q, k, k_cache, v_cache, *indices)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, return_softmax_lse)
    has_rope = rotary_cos is not None or rotary_sin is not None
    if num_splits == 1:
        options["batch_invariant"] = True
    if has_rope:
        options |= _calls.rope(q, k, cache, rotary_cos, rotary_sin, rotary_interleaved)
    if cu_seqlens_q is not None:
        options |= _calls.packing(cu_seqlens_q, max_seqlen_q, None)
    if k is not None and cu_seqlens_k_new is not cu_seqlens_q:
        if has_rope or k_descale is not None or v_descale is not None:
            raise ValueError("with RoPE or descales each query needs its own new key; pass cu_seqlens_q for both")
        options["kv_offsets"] = cu_seqlens_k_new
    if has_rope and cu_seqlens_q is not None and not causal:
        raise ValueError("causal is False, but packed queries with RoPE are rotated as in a causal call; pass True")
    out, lse = _calls.with_cache(q, k, v, cache, (q_descale, k_descale, v_descale), options)
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges [splits, B, S, H, D] results by their [splits, B, S, H] LSEs."""
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    lse = lse_partial.new_empty(lse_partial.shape[1:])
    merge(out_partial.unbind(), lse_partial.mT.unbind(), out=(out, lse.mT))
    return out, lse


def get_scheduler_metadata(*_: Any, **__: Any) -> None:
    """Foveal schedules inside the call, so there is nothing to prepare."""


def _options(
    scale: float | None, causal: bool, window: Sequence[int], chunk: int, softcap: float, return_lse: bool
) -> _calls.Keywords:
    options = _calls.options_of(scale, causal, window, softcap, None, return_lse)
    if chunk > 0 and not causal:
        raise ValueError("attention_chunk is given, but Foveal's chunks are causal; pass causal=True")
    return options | {"chunk": chunk} if chunk > 0 else options


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given, which Foveal's flash_attn_interface does not take; pass None")

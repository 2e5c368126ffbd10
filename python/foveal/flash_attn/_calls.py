"""Translates what FlashAttention-2 and -3 share: their options, caches, RoPE positions and descales."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._api._attention import attend
from foveal._api._cache import CacheOfOneCall, KVCache
from foveal._api._options import Alibi
from foveal._api._rope import Rope, Style
from foveal._runtime._results import FP8

Keywords: TypeAlias = dict[str, Any]  # of `attention` or `cached_attention`
Descales: TypeAlias = tuple[Tensor | None, Tensor | None, Tensor | None]
_Results: TypeAlias = tuple[Tensor, Tensor | None]  # out, and the LSE if the keywords ask for it


def options_of(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, slopes: Tensor | None, return_lse: bool
) -> Keywords:
    if isinstance(window, Tensor):
        window = window.tolist()
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}; pass a pair (left, right), with -1 for an open side")
    left, right = _on_host(window[0]), _on_host(window[1])
    options: Keywords = {"causal": causal}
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


def unstack(name: str, stacked: Tensor, count: int) -> tuple[Tensor, ...]:
    if stacked.ndim < 4 or stacked.shape[-3] != count:
        raise ValueError(f"{name} has shape {list(stacked.shape)}; it must be [..., tokens, {count}, heads, channels]")
    return stacked.unbind(-3)


def split_heads(qkv: Tensor, q_heads: int | None) -> Sequence[Tensor]:
    """Views of [B, S, 3, H, D], or of [B, S, H + 2 Hkv, D]."""
    if qkv.ndim == 5:
        return unstack("qkv", qkv, 3)
    if qkv.ndim != 4 or q_heads is None or (qkv.shape[2] - q_heads) % 2:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}; pass [B, S, 3, H, D], or [B, S, H + 2 Hkv, D] and num_heads_q"
        )
    k_end = (qkv.shape[2] + q_heads) // 2
    return qkv[:, :, :q_heads], qkv[:, :, q_heads:k_end], qkv[:, :, k_end:]


def _on_host(length: Any) -> Any:
    """Callers often pass `lengths.max()` as it is."""
    return int(length) if isinstance(length, Tensor) else length


def packing(offsets: Tensor, max_q_len: Any, max_kv_len: Any) -> Keywords:
    return {"q_offsets": offsets, "max_q_len": _on_host(max_q_len), "max_kv_len": _on_host(max_kv_len)}


def cache_of(
    q: Tensor,
    k: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int | None,
    rows: Tensor | None,
    left_padding: Tensor | None,
    table: Tensor | None,
    q_offsets: Tensor | None = None,
) -> KVCache:
    """From the arguments of `flash_attn_with_kvcache`. `rows` picks each sequence's row of the cache or the table."""
    batch = _four_axes("q", q, "B, S, H, D")[0] if q_offsets is None else len(q_offsets) - 1
    pages = _four_axes("k_cache", k_cache, "pages, page size, Hkv, D")[0]
    if rows is not None:
        table = rows[:, None] if table is None else table[rows]
    elif table is None and pages > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if lengths is None and k is not None:
        raise ValueError("cache_seqlens is None, so the cache is full; pass the lengths at which k and v are written")
    if not isinstance(lengths, Tensor):
        lengths = q.new_full((batch,), _capacity(k_cache, table) if lengths is None else lengths, dtype=torch.int32)
    return CacheOfOneCall(k_cache, v_cache, lengths, page_table=table, left_padding=left_padding)


def _four_axes(name: str, tensor: Tensor, axes: str) -> torch.Size:
    shape = tensor.shape
    if len(shape) != 4:
        raise ValueError(f"{name} has shape {list(shape)}; it must be [{axes}]")
    return shape


def _capacity(pages: Tensor, table: Tensor | None) -> int:
    return pages.shape[1] * (1 if table is None else table.shape[-1])


def rope(
    q: Tensor, k: Tensor | None, cache: KVCache, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> Keywords:
    if k is None:
        raise ValueError("k is None, but rotary_cos and rotary_sin rotate new tokens; pass k and v, or neither table")
    if cos is None or sin is None or cos.ndim != 2 or cos.shape != sin.shape:
        shapes = " and ".join("None" if x is None else str(list(x.shape)) for x in (cos, sin))
        raise ValueError(f"rotary_cos and rotary_sin are {shapes}; both must be [positions, pairs]")
    dtypes = torch.float32, torch.bfloat16 if q.dtype == FP8 else q.dtype
    # The core would read strided pairs too, but not with its fastest kernels.
    if cos.dtype != sin.dtype or cos.dtype not in dtypes or cos.stride(1) != 1 or sin.stride(1) != 1:
        rows = _capacity(cache.k, cache.page_table) + q.shape[-3]
        cos, sin = cos[:rows].float().contiguous(), sin[:rows].float().contiguous()
    style: Style = "gptj" if interleaved else "neox"
    # flash_attn's position is the slot, left padding included.
    return {"rope": Rope(cos=cos, sin=sin, style=style), "position_offsets": cache.left_padding}


def without_cache(q: Tensor, k: Tensor, v: Tensor, descales: Descales, options: Keywords) -> _Results:
    q_descale, k_descale, v_descale = descales
    if q_descale is not None or k_descale is not None or v_descale is not None:
        _check_descales(descales, q, k, _batch(q, options))
        options["qkv_scales"] = descales
    return _call(q, k, v, None, options)


def with_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, descales: Descales, options: Keywords
) -> _Results:
    q_descale, k_descale, v_descale = descales
    if q.dtype != FP8 and q_descale is None and k_descale is None and v_descale is None:
        return _append_and_attend(q, k, v, cache, options)

    # A descale belongs to a sequence, and a KVCache's scale to all of them. Where they may differ, the cache is read
    # unscaled: K's descale moves to q, and V's to the result.
    _check_descales(descales, q, cache.k, _batch(q, options))
    if _takes_scales(cache, k):
        k_scale, v_scale = _common_row(k_descale), _common_row(v_descale)
        cache = replace(cache, k_scale=k_scale, v_scale=v_scale)
        k_descale, v_descale = k_descale if k_scale is None else None, v_descale if v_scale is None else None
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


def _takes_scales(cache: KVCache, k: Tensor | None) -> bool:
    """New FP8 tokens are codes already, and a latent cache has only one scale. A trace cannot recognise one."""
    if (k is not None and k.dtype == FP8) or torch.compiler.is_compiling() or type(cache.k) is not Tensor:
        return False
    return bool(cache.k.data_ptr() != cache.v.data_ptr())


def _common_row(descale: Tensor | None) -> Tensor | None:
    """[Hkv], if the layout shows that all sequences have the same descales."""
    if descale is None or descale.dtype != torch.float32 or len(descale) == 0:
        return None
    return descale[0] if len(descale) == 1 or descale.stride(0) == 0 else None


def _append_and_attend(q: Tensor, k: Tensor | None, v: Tensor | None, cache: KVCache, options: Keywords) -> _Results:
    if k is not None and "rope" in options and "q_offsets" not in options:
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
    return tuple(attend(q, k, v, cache, options))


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

"""foveal::engine_cached_attention, the torch op that stands for the plugin FovealCachedAttention."""

from typing import Any

import torch
from torch import Tensor

from foveal._api import _attention
from foveal._api._cache import CacheOfOneCall
from foveal._api._rope import Rope
from foveal._runtime._arguments import check_positive

_INDICES = torch.int32, torch.int64


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    lengths: Tensor,
    *,
    q_lengths: Tensor | None = None,
    rope: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    scale: float | None = None,
    donate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotates, appends and attends causally, in a form that an engine can hold. Returns the output and the new cache.

    Args:
        q, k, v: [B, S, heads, D].
        cache: [pages, 2, Hkv, page size, D], keys and then values, in q's dtype or float8_e4m3fn.
        lengths: [B], the tokens already stored.
        q_lengths: [B], the new tokens, if some rows are padding.
        rope: the table of a NeoX `foveal.Rope`: float32 [positions, R / 2, 2], or with B first.
        page_table: [B, pages per sequence]. Without it, sequence b owns page b.
        k_scale, v_scale: float32 [1] or [Hkv]. An FP8 cache needs both.
        donate: the caller will not read `cache` again, so the new cache may be the same memory, and need not be a copy.
    """
    arguments = q, k, v, cache, lengths, q_lengths, rope, page_table, k_scale, v_scale, scale
    if donate and not torch.compiler.is_compiling():
        _check(*arguments)
        return _attend_in_place(*arguments), cache
    results: tuple[Tensor, Tensor] = OP(*arguments, donate)
    return results


# A graph must be functional, so here the op copies. Only an engine can make use of `donate`.
@torch.library.custom_op("foveal::engine_cached_attention", mutates_args=())
def _attend_to_copy(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    lengths: Tensor,
    q_lengths: Tensor | None,
    rope: Tensor | None,
    page_table: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    scale: float | None,
    donate: bool,
) -> tuple[Tensor, Tensor]:
    rest = lengths, q_lengths, rope, page_table, k_scale, v_scale, scale
    _check(q, k, v, cache, *rest)
    present = cache.clone(memory_format=torch.contiguous_format)
    return _attend_in_place(q, k, v, present, *rest), present


@_attend_to_copy.register_fake
def _allocate(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """It checks the arguments, so that an export fails here and not when an engine is built."""
    _check(q, k, v, cache, *rest[:-1])
    return q.new_empty(q.shape), cache.new_empty(cache.shape)


OP = torch.ops.foveal.engine_cached_attention.default


def _attend_in_place(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    lengths: Tensor,
    q_lengths: Tensor | None,
    rope: Tensor | None,
    page_table: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    scale: float | None,
) -> Tensor:
    keys, values = (cache[:, half].transpose(1, 2) for half in (0, 1))
    pages = CacheOfOneCall(keys, values, lengths, page_table=page_table, k_scale=k_scale, v_scale=v_scale)
    rotation = None if rope is None else Rope(rope.contiguous())
    out: Tensor = _attention.cached_attention(
        q, k, v, pages, q_lengths=q_lengths, kv_lengths=q_lengths, rope=rotation, scale=scale
    )
    return out.contiguous()


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    lengths: Tensor,
    q_lengths: Tensor | None,
    rope: Tensor | None,
    page_table: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    scale: float | None,
) -> None:
    """What the plugin needs of shapes and dtypes."""
    _require("q", q, q.ndim == 4, "[B, S, H, D]", torch.float16, torch.bfloat16, torch.float32)
    batch, tokens, heads, dim = q.shape
    is_k = k.ndim == 4 and k.shape == (batch, tokens, k.shape[2], dim) and k.shape[2] > 0 and heads % k.shape[2] == 0
    _require("k", k, is_k, f"[{batch}, {tokens}, a divisor of {heads}, {dim}]", q.dtype)
    _require("v", v, v.shape == k.shape, str(list(k.shape)), q.dtype)
    kv_heads, pages = k.shape[2], batch if page_table is None else "pages"
    is_cache = cache.ndim == 5 and cache.shape[1:] == (2, kv_heads, cache.shape[3], dim)
    is_cache = is_cache and (page_table is not None or cache.shape[0] == batch)
    _require("cache", cache, is_cache, f"[{pages}, 2, {kv_heads}, page size, {dim}]", q.dtype, torch.float8_e4m3fn)
    for name, x in ("lengths", lengths), ("q_lengths", q_lengths):
        if x is not None:
            _require(name, x, x.shape == (batch,), f"[{batch}]", *_INDICES)
    if rope is not None:
        is_table = rope.ndim in (3, 4) and rope.shape[-1] == 2 and 1 <= rope.shape[-2] <= dim // 2
        is_table = is_table and (rope.ndim == 3 or rope.shape[0] == batch)
        _require("rope", rope, is_table, f"[positions, at most {dim // 2}, 2], or with {batch} first", torch.float32)
    if page_table is not None:
        is_table = page_table.ndim == 2 and page_table.shape[0] == batch
        _require("page_table", page_table, is_table, f"[{batch}, pages per sequence]", *_INDICES)
    for name, x in ("k_scale", k_scale), ("v_scale", v_scale):
        if (x is None) == (cache.dtype == torch.float8_e4m3fn):
            raise ValueError(f"{name} must be given for a float8_e4m3fn cache, and only then; it is {cache.dtype}")
        if x is not None:
            _require(name, x, x.shape in ((1,), (kv_heads,)), f"[1] or [{kv_heads}]", torch.float32)


def _require(name: str, x: Tensor, has_shape: bool, shape: str, *dtypes: torch.dtype) -> None:
    if not has_shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be {shape}")
    if dtypes and x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {' or '.join(map(str, dtypes))}")


def xqa_attn(
    qkv: Tensor, kv: Tensor, ctx_len: Tensor, rope: Tensor, kv_cache_start_idx: Tensor, nq: int, nkv: int, d: int
) -> tuple[Tensor, Tensor]:
    """`cached_attention` with the tensors and modes of Edge-LLM 0.4's AttentionPlugin. It changes no input."""
    for name, size in ("nq", nq), ("nkv", nkv), ("d", d):
        check_positive(name, size)
    if nq % nkv != 0:
        raise ValueError(f"nq is {nq}; it must be a multiple of nkv, which is {nkv}")
    width = (nq + 2 * nkv) * d
    _require("qkv", qkv, qkv.ndim == 3 and qkv.shape[2] == width, f"[B, S, (nq + 2 nkv) d = {width}]")
    batch, starts = qkv.shape[0], kv_cache_start_idx
    _require("rope", rope, rope.ndim == 3 and rope.shape[2] % 2 == 0, "[1 or B, positions, R], with R even")
    _require("ctx_len", ctx_len, ctx_len.shape in ((batch,), (batch, 1)), f"[{batch}] or [{batch}, 1]", *_INDICES)
    is_start = starts.shape in ((0,), (0, 1), (batch,), (batch, 1))
    _require("kv_cache_start_idx", starts, is_start, f"[{batch}], [{batch}, 1] or [0]", *_INDICES)

    counts = ctx_len.flatten()
    lengths = torch.zeros_like(counts)
    if starts.numel() > 0:
        # If S is 1, ctx_len counts the stored tokens too. Tensors make that choice, so one program serves every S.
        is_decode = torch.ones_like(qkv[:, :, 0], dtype=torch.int32).sum(1) == 1
        lengths, counts = torch.where(is_decode, counts - 1, starts.flatten()), torch.where(is_decode, 1, counts)
    q, k, v = torch.unflatten(qkv, 2, (-1, d)).split([nq, nkv, nkv], 2)
    table = torch.unflatten(rope, 2, (2, -1)).mT.squeeze(0)
    return cached_attention(q, k, v, kv, lengths, q_lengths=counts, rope=table)

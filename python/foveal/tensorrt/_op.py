"""tensorrt_edge_llm::xqa_attn, the torch op that stands for Edge-LLM's AttentionPlugin."""

import torch
from torch import Tensor

from foveal._api._attention import cached_attention, split_qkv
from foveal._api._cache import CacheOfOneCall
from foveal._api._rope import Rope
from foveal._runtime._arguments import check_positive


@torch.library.custom_op("tensorrt_edge_llm::xqa_attn", mutates_args=())
def _attend(
    qkv: Tensor, kv: Tensor, ctx_len: Tensor, rope: Tensor, kv_cache_start_idx: Tensor, nq: int, nkv: int, d: int
) -> tuple[Tensor, Tensor]:
    out, kv_out = _allocate(qkv, kv, ctx_len, rope, kv_cache_start_idx, nq, nkv, d)
    keys, values = kv_out.copy_(kv).transpose(2, 3).unbind(1)
    ctx_len, starts = ctx_len.flatten(), kv_cache_start_idx.flatten()
    if len(starts) > 0 and qkv.shape[1] == 1:
        cache, counts = CacheOfOneCall(keys, values, ctx_len, lengths_include_new=True), None
    else:
        cache, counts = CacheOfOneCall(keys, values, starts if len(starts) > 0 else torch.zeros_like(ctx_len)), ctx_len
    table = torch.unflatten(rope, 2, (2, -1)).mT.squeeze(0).contiguous()
    cached_attention(*split_qkv(qkv, nq, nkv), cache, q_lengths=counts, kv_lengths=counts, rope=Rope(table), out=out)
    return out, kv_out


@_attend.register_fake
def _allocate(
    qkv: Tensor, kv: Tensor, ctx_len: Tensor, rope: Tensor, kv_cache_start_idx: Tensor, nq: int, nkv: int, d: int
) -> tuple[Tensor, Tensor]:
    """It checks the arguments, so that an export fails here and not when an engine is built."""
    for name, size in ("nq", nq), ("nkv", nkv), ("d", d):
        check_positive(name, size)
    if nq % nkv != 0:
        raise ValueError(f"nq is {nq}; it must be a multiple of nkv, which is {nkv}")
    width = (nq + 2 * nkv) * d
    _require("qkv", qkv, qkv.ndim == 3 and qkv.shape[2] == width, f"[B, S, (nq + 2 nkv) d = {width}]")
    batch, tokens, _ = qkv.shape
    is_cache = kv.ndim == 5 and kv.shape == (batch, 2, nkv, kv.shape[3], d)
    _require("kv", kv, is_cache, f"[{batch}, 2, {nkv}, capacity, {d}]")
    is_table = rope.ndim == 3 and rope.shape[0] in (1, batch) and rope.shape[2] in range(2, d + 1, 2)
    _require("rope", rope, is_table, f"[1 or {batch}, positions, R], with R even and at most {d}")
    _require("ctx_len", ctx_len, _is_column(ctx_len, batch), f"[{batch}] or [{batch}, 1]")
    is_start = _is_column(kv_cache_start_idx, 0) or _is_column(kv_cache_start_idx, batch)
    _require("kv_cache_start_idx", kv_cache_start_idx, is_start, f"[{batch}], [{batch}, 1] or [0]")

    _require_dtype("kv", kv, qkv.dtype)
    _require_dtype("rope", rope, torch.float32)
    _require_dtype("ctx_len", ctx_len, torch.int32, torch.int64)
    _require_dtype("kv_cache_start_idx", kv_cache_start_idx, torch.int32, torch.int64)
    return qkv.new_empty(batch, tokens, nq, d), kv.new_empty(kv.shape)


def _is_column(x: Tensor, rows: int) -> bool:
    return x.ndim > 0 and x.shape[1:] in ((), (1,)) and x.shape[0] == rows


def _require(name: str, x: Tensor, holds: bool, shape: str) -> None:
    if not holds:
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be {shape}")


def _require_dtype(name: str, x: Tensor, *dtypes: torch.dtype) -> None:
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {' or '.join(map(str, dtypes))}")


xqa_attn = torch.ops.tensorrt_edge_llm.xqa_attn
"""Rotates, appends and attends causally. It returns [B, S, nq, d] and the whole updated cache, and changes no input."""

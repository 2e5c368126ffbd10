"""`flash_attn.layers.rotary`, in plain torch: Foveal's kernels rotate only inside an attention call."""

from typing import Any

import torch
from torch import Tensor

from foveal.flash_attn._calls import split_heads, unstack

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates every pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = torch.unflatten(x, -1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is [..., S, H, D], and the tables are [..., S, pairs]. Channels beyond the pairs stay as they are."""
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2)[..., None, :] for t in (cos, sin))
    rotated, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat([rotated * cos + rotate_half(rotated, interleaved) * sin, rest], -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """x is [B, S, H, D], or [T, H, D] with `cu_seqlens`. A sequence's positions start at its offset."""
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + (seqlen_offsets.view(-1, 1) if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    else:
        sequences = torch.bucketize(positions, cu_seqlens[1:-1], right=True)
        positions = (positions + (seqlen_offsets - cu_seqlens[:-1])[sequences]) * (positions < cu_seqlens[-1])
    cos, sin = (torch.embedding(table, positions).float() for table in (cos, sin))
    out = apply_rotary_emb_torch(x.float(), cos, -sin if conjugate else sin, interleaved)
    return x.copy_(out) if inplace else out.to(x.dtype)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place. qkv is [B, S, 3, H, D], or [B, S, H + 2 Hkv, D] with `num_heads_q`."""
    q, k, _ = split_heads(qkv, num_heads_q)
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(k, cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place. kv is [B, S, 2, Hkv, D]."""
    apply_rotary_emb(unstack("kv", kv, 2)[0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables. `scale_base` selects xPos. Models subclass it, so its private names are flash_attn's."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        if old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype):
            return
        # A cast of the module rounds `inv_freq`, which is then too coarse for far positions.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        tables = torch.stack([(positions * frequencies).cos(), (positions * frequencies).sin()])
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / gain).to(dtype)
            tables = tables * gain
        self._seq_len_cached = seqlen
        self._cos_cached, self._sin_cached = tables.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates in place. With `kv`, the first argument is q alone, and the result is the pair."""
        if max_seqlen is not None or not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(max_seqlen or qkv.shape[1] + int(seqlen_offset), qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the length of the tables is unknown; pass max_seqlen")
        q_tables = self._cos_cached, self._sin_cached
        k_tables = q_tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *q_tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *q_tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)

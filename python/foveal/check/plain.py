"""Attention in plain PyTorch operations, and how far from it rounding alone can take a kernel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal.check.data import Data

EPS32 = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Plain:
    q: Tensor  # [B, Sq, H, D], rotated
    k: Tensor  # [B, Sk, Hkv, D], with the new tokens rotated
    logits: Tensor  # [B, H, Sq, Sk], before any mask
    weights: Tensor
    out: Tensor  # [B, Sq, H, Dv]
    lse: Tensor  # [B, Sq, H]


def attend(data: Data, dtype: torch.dtype) -> Plain:
    """Every step rounds to `dtype`."""
    case = data.case
    q, k, v = data.q.to(dtype), data.k.to(dtype), data.v.to(dtype)
    if data.rope_table is not None:
        q = _rotated(q, data.rope_table[data.q_positions], case.rope)
        k = torch.where(data.is_new[:, :, None, None], _rotated(k, data.rope_table[data.k_positions], case.rope), k)

    logits = _dots(q, k) * case.effective_scale
    if case.softcap:
        logits = case.softcap * torch.tanh(logits / case.softcap)
    masked = logits
    if data.mask is not None:
        masked = logits + data.mask if data.mask.is_floating_point() else logits.masked_fill(~data.mask, -math.inf)
    masked = masked.masked_fill(~data.band[:, None], -math.inf)

    sinks = masked.new_full((case.heads,), -math.inf) if data.sinks is None else data.sinks.to(masked.dtype)
    masked = torch.cat([masked, sinks[:, None, None].expand(*masked.shape[:3], 1)], -1)
    weights = masked.softmax(-1)[..., :-1].nan_to_num(0).to(dtype)  # NaN where a row sees nothing
    return Plain(q, k, logits, weights, _weighted(weights, v), masked.logsumexp(-1).transpose(1, 2))


def row_limits(data: Data, exact: Plain) -> tuple[Tensor, Tensor]:
    """Bounds on the L2 error of each row of the output, and on the error of its LSE. Both are [B, Sq, H].

    They suit a kernel that computes in float32, and rounds the rotated q and k, the weights and the output to the
    case's dtype. That makes them much tighter than the contract, whose yardstick rounds its scores too.
    """
    case, info = data.case, torch.finfo(data.q.dtype)
    scale = abs(case.effective_scale)

    # How wrong each logit may be.
    q2, k2 = exact.q.square(), exact.k.square()
    size = scale * _dots(q2, k2).sqrt() + exact.logits.abs() + (case.softcap or 0)
    noise = EPS32 * (4 + 2 * math.sqrt(case.dim)) * size
    if case.rope:
        dq2, dk2 = ((x - x.to(data.q.dtype)).square() for x in (exact.q, exact.k))
        noise += 5 * scale * (_dots(dq2, k2) + _dots(q2, dk2)).sqrt()  # five standard deviations
    if case.softcap and info.bits == 16:
        noise += 2**-11 * exact.logits.abs()  # a GPU's tanh instruction
    if data.mask is not None and data.mask.is_floating_point():
        bias = data.mask.double().abs()
        noise += torch.where(bias < 1e30, EPS32 * bias, 0)  # a larger one swallows the score in float64 as well

    row_noise = (exact.weights * noise.square()).sum(-1).sqrt().transpose(1, 2)
    row_noise += EPS32 * (8 + math.sqrt(case.kv_extent))
    # The length that the output has when the values do not cancel by luck.
    spread = _weighted(exact.weights.square(), data.v.double().square().sum(-1, keepdim=True))[..., 0].sqrt()
    out_limit = (exact.out.norm(dim=-1) + spread) * (info.eps + row_noise)
    return out_limit, row_noise + EPS32 * (64 + 4 * exact.lse.abs())


def _rotated(x: Tensor, turns: Tensor, style: str | None) -> Tensor:
    cos, sin = turns[:, :, None].to(x.dtype).unbind(-1)
    pairs = turns.shape[-2]
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if style == "gptj":
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def _dots(q: Tensor, k: Tensor) -> Tensor:
    """[B, Sq, H, D] and [B, Sk, Hkv, D] give [B, H, Sq, Sk]."""
    return _grouped_product(q.transpose(1, 2), k.permute(0, 2, 3, 1))


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    return _grouped_product(weights, v.transpose(1, 2)).transpose(1, 2)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """Consecutive heads of `a` share one of `b`. Sums are float32 at least, as in torch, but fast on any CPU."""
    (batch, heads, rows, inner), kv_heads = a.shape, b.shape[1]
    wide = torch.promote_types(a.dtype, torch.float32)
    product = a.reshape(batch, kv_heads, heads // kv_heads * rows, inner).to(wide) @ b.to(wide)
    return product.view(batch, heads, rows, b.shape[-1]).to(a.dtype)

"""Attention in plain PyTorch operations, and the contract's accuracy rule. It shares nothing with any backend.

It takes few of Foveal's options: a caller states any other as masks and biases, or uses the C++ reference.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Steps(NamedTuple):
    logits: Tensor  # [B, H, Sq, Sk], before any bias or mask
    scores: Tensor  # after them
    weights: Tensor
    out: Tensor  # [B, Sq, H, Dv]
    lse: Tensor  # [B, Sq, H]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *masks: Tensor | None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Steps:
    """Attends over [B, S, H, D] tensors. Both products and the weights round to q's dtype; the softmax is wider.

    Each mask broadcasts to [B, H, Sq, Sk]. True keeps a key, and a float is added to the key's score.
    """
    logits = _widened(dots(q, k)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    scores = logits
    for mask in masks:
        if mask is not None:
            scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask

    with_sinks = scores
    if sinks is not None:
        with_sinks = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = with_sinks.softmax(-1)[..., : k.shape[1]].nan_to_num(0).to(q.dtype)  # NaN where a row sees no key
    return Steps(logits, scores, weights, weighted(weights, v), with_sinks.logsumexp(-1).transpose(1, 2))


def allowed_error(plain: Tensor, exact: Tensor) -> float:
    """The L2 error that the contract allows, given the results of `attend` in the call's dtype and in float64."""
    return float(2 * (plain.double() - exact).norm() + torch.finfo(plain.dtype).eps * exact.norm())


def dots(q: Tensor, k: Tensor) -> Tensor:
    """[B, Sq, H, D] and [B, Sk, Hkv, D] give [B, H, Sq, Sk]."""
    return _grouped_product(q.transpose(1, 2), k.permute(0, 2, 3, 1))


def weighted(weights: Tensor, v: Tensor) -> Tensor:
    """[B, H, Sq, Sk] and [B, Sk, Hkv, Dv] give [B, Sq, H, Dv]."""
    return _grouped_product(weights, v.transpose(1, 2)).transpose(1, 2)


def t5_bucket(key_minus_query: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    buckets //= 1 + bidirectional
    distance, exact = key_minus_query.abs() if bidirectional else (-key_minus_query).clamp(min=0), buckets // 2
    share = (distance.clamp(min=exact).double() / exact).log() / math.log(max_distance / exact)
    coarse = (exact + (buckets - exact) * share + 1e-9).long().clamp(max=buckets - 1)  # a bucket may start exactly
    return torch.where(distance < exact, distance, coarse) + buckets * bidirectional * (key_minus_query > 0)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """Consecutive heads of `a` share one of `b`. Sums are float32 at least, as in torch, but fast on any CPU."""
    (batch, heads, rows, inner), kv_heads = a.shape, b.shape[1]
    product = _widened(a.reshape(batch, kv_heads, heads // kv_heads * rows, inner)) @ _widened(b)
    return product.view(batch, heads, rows, b.shape[-1]).to(a.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))

"""torch.nn.functional.scaled_dot_product_attention, computed by Foveal."""

import math

import torch
from torch import Tensor

from foveal import _backend, _launch
from foveal._arguments import Options
from foveal._attention import Precision, attention
from foveal._flatten import TOP_LEFT
from foveal._torch import is_observed


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the signature and the conventions of torch's function, but refuses dropout.

    Tensors are [..., H, S, D], their leading axes broadcast, `is_causal` lines up the first query with the first key,
    and autocast applies. Unlike in torch, a mask may be combined with `is_causal`.
    """
    return sdpa_with(None, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def sdpa_with(
    precision: Precision | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(x).__name__ for x in (query, key, value))
        raise TypeError(f"query, key and value have the types {kinds}; pass torch tensors")
    refuse_dropout("dropout_p", dropout_p)
    query, key, value = autocast(query, key, value)
    if _is_usual(query.shape, key.shape, value.shape, enable_gqa):
        return _attend(query, key, value, attn_mask, is_causal, scale, precision)

    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = _broadcast(query, key, value, enable_gqa)
    if rank <= 4:
        out = _attend(query, key, value, attn_mask, is_causal, scale, precision)
        return out[(0,) * (4 - rank)]

    batch = query.shape[:-3]
    if attn_mask is not None and attn_mask.ndim > 3:
        attn_mask = attn_mask.expand(*batch, -1, -1, -1).flatten(0, -4)
    out = _attend(
        query.flatten(0, -4), key.flatten(0, -4), value.flatten(0, -4), attn_mask, is_causal, scale, precision
    )
    return torch.unflatten(out, 0, batch)


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ValueError(f"{name} is {probability}; Foveal is for inference, so pass 0 or put the model in eval mode")


def autocast(*operands: Tensor) -> tuple[Tensor, ...]:
    if not torch._C._is_any_autocast_enabled():
        return operands
    device = operands[0].device.type
    if not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands)


def _is_usual(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    """Whether operands of these shapes are [B, H, S, D] already, with nothing to broadcast."""
    if not len(q) == len(k) == len(v) == 4:
        return False
    return q[0] == k[0] == v[0] and k[1] == v[1] and (q[1] == k[1] or (enable_gqa and q[1] != 1))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    precision: Precision | None,
) -> Tensor:
    """As in torch, a contiguous query gives a contiguous result, on which models call view()."""
    if precision or is_observed((q, k, v, mask, scale)) or q.is_meta or _backend.checker.get():
        return _attend_on_views(q, k, v, mask, is_causal, scale, precision)

    # Five transposed views would cost more than all the rest of the call, so the binding swaps the axes.
    (batch, heads, tokens, _), channels = q.shape, v.shape[3]
    if q.is_contiguous():
        out = q.new_empty(size=(batch, heads, tokens, channels))
    else:
        token = heads * channels
        out = q.new_empty_strided((batch, heads, tokens, channels), (tokens * token, channels, token, 1))
    options: Options = {"heads_first": True}
    if mask is not None:
        options["mask"] = mask
    if is_causal:
        options["causal"] = TOP_LEFT
    if scale is not None:
        options["scale"] = scale
    return _launch.attend(q, k, v, options, False, out, None)[0]


def _attend_on_views(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    precision: Precision | None,
) -> Tensor:
    target = q.new_empty((*q.shape[:-1], v.shape[-1])).transpose(1, 2) if q.is_contiguous() else None
    out: Tensor = attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        mask=mask,
        causal="top_left" if is_causal else False,
        scale=scale,
        precision=precision,
        out=target,
    )
    return out.transpose(1, 2)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the operands the same batch axes, at least one, and gives k and v the same heads."""
    for name, x in ("query", q), ("key", k), ("value", v):
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [..., tokens, channels]")
    q, k, v = (x if x.ndim >= 4 else x[(None,) * (4 - x.ndim)] for x in (q, k, v))

    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    if k.shape[-3] != v.shape[-3] and enable_gqa:
        kv_heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if not enable_gqa and not all(x.shape[-3] == 1 or x.shape[-3] == heads for x in (k, v)):
        raise ValueError(
            f"query, key and value have {q.shape[-3]}, {k.shape[-3]} and {v.shape[-3]} heads; "
            "pass enable_gqa=True to share a key among several query heads"
        )
    return q.expand(*batch, heads, -1, -1), k.expand(*batch, kv_heads, -1, -1), v.expand(*batch, kv_heads, -1, -1)

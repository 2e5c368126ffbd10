"""The values of a case, with every sequence padded to one length. Where they lie in memory is call.py's business."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from foveal.check.case import Case


@dataclass(frozen=True)
class Data:
    case: Case
    q: Tensor  # [B, Sq, H, D]
    k: Tensor  # [B, Sk, Hkv, D]. New tokens are in their slots, and not yet rotated.
    v: Tensor
    mask: Tensor | None  # broadcasts to [B, H, Sq, Sk]
    sinks: Tensor | None
    rope_table: Tensor | None

    is_query: Tensor  # [B, Sq]
    is_key: Tensor  # [B, Sk]: below the length, in the left padding or not
    is_new: Tensor  # [B, Sk]: appended by the call
    band: Tensor  # [B, Sq, Sk]: visible but for the dense mask
    q_positions: Tensor  # [B, Sq], for RoPE
    k_positions: Tensor

    def to(self, device: str) -> "Data":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: x.to(device) if isinstance(x, Tensor) else x for name, x in values.items()})


def generate(case: Case, random: torch.Generator) -> Data:
    q = torch.randn(case.batch, case.q_extent, case.heads, case.dim, generator=random)
    k = torch.randn(case.batch, case.kv_extent, case.kv_heads, case.dim, generator=random)
    v = torch.randn(case.batch, case.kv_extent, case.kv_heads, case.v_dim, generator=random)
    _shape_scores(case, q, k, random)

    q_lens, kv_lens, padding = (
        torch.tensor(each)[:, None] for each in (case.q_lens, case.kv_lens, case.left_padding or [0] * case.batch)
    )
    rows, keys = torch.arange(case.q_extent), torch.arange(case.kv_extent)
    is_query, is_key = rows < q_lens, keys < kv_lens
    q_slots = kv_lens - q_lens + rows
    band = _within_reach(case, rows[None] if case.causal == "top_left" else q_slots, keys)
    dtype = getattr(torch, case.dtype)
    return Data(
        case=case,
        q=q.to(dtype),
        k=k.to(dtype),
        v=v.to(dtype),
        mask=_mask(case, random) if case.mask else None,
        sinks=2 * torch.randn(case.heads, generator=random) if case.sinks else None,
        rope_table=_rope_table(case, max(int((kv_lens - padding).max()), 1), random) if case.rope else None,
        is_query=is_query,
        is_key=is_key,
        is_new=is_key & (keys >= kv_lens - q_lens) & case.appends,
        band=band & is_query[:, :, None] & (is_key & (keys >= padding))[:, None],
        q_positions=(q_slots - padding).clamp(min=0) * is_query,
        k_positions=(keys - padding).clamp(min=0) * is_key,
    )


def _within_reach(case: Case, own_keys: Tensor, keys: Tensor) -> Tensor:
    left, right = case.window or (None, None)
    ahead = keys - own_keys[:, :, None]
    within = ahead <= 0 if case.causal else torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        within &= ahead >= -left
    if right is not None:
        within &= ahead <= right
    return within


def _shape_scores(case: Case, q: Tensor, k: Tensor, random: torch.Generator) -> None:
    """Channel 0 adds a chosen amount to the logit of each key, far beyond what exp can take."""
    if case.scores == "peaked":
        q *= 4
    if case.scores in ("normal", "peaked"):
        return
    keys, lengths = torch.arange(case.kv_extent), torch.tensor(case.kv_lens)[:, None].clamp(min=1)
    ramp = (keys / lengths).clamp(max=1)
    spike = keys == (torch.rand(case.batch, 1, generator=random) * lengths).long()
    added = {"falling": -600 * ramp, "spike": 300.0 * spike, "low": 0 * ramp - 2000}.get(case.scores, 600 * ramp)
    share_of_rows = 0.03 if case.scores == "rising_rows" else 1
    q[..., 0] = 16 * (torch.rand(q.shape[:3], generator=random) < share_of_rows)
    k[..., 0] = added[:, :, None] / (16 * (abs(case.effective_scale) or 1))


def _rope_table(case: Case, positions: int, random: torch.Generator) -> Tensor:
    """Random angles, so that a position off by one is wrong in every pair."""
    angles = 2 * math.pi * torch.rand(positions, case.rope_dim // 2, generator=random)
    if case.scores not in ("normal", "peaked"):
        angles[:, 0] = 0  # rounding a rotated channel 0 would drown all the others
    return torch.stack([angles.cos(), angles.sin()], -1)


def _mask(case: Case, random: torch.Generator) -> Tensor:
    extents = case.batch, case.heads, case.q_extent, case.kv_extent
    shape = [extent if axis in case.mask_axes else 1 for axis, extent in zip("bhqk", extents, strict=True)]
    batch, heads, rows, keys = shape

    def chance(*size: int) -> Tensor:
        return torch.rand(size, generator=random)

    keeps, biased = chance(*shape) < 0.7, torch.tensor(case.mask_pattern in ("random", "bias", "rows"))
    match case.mask_pattern:
        case "bias":
            keeps |= True
        case "blocks":  # hidden, shown and mixed ones, in sizes that tiles divide and sizes that they do not
            height, width = ((48, 64, 128, 256)[i] for i in torch.randint(4, (2,), generator=random).tolist())
            kinds = chance(batch, heads, rows // height + 1, keys // width + 1)
            kinds = kinds[:, :, torch.arange(rows) // height][..., torch.arange(keys) // width]
            biased = kinds > 0.8
            keeps = torch.where(biased, keeps, kinds > 0.4)
        case "first_keys":
            keeps = (torch.arange(keys) >= (chance(batch, 1, 1, 1) * keys).long()).expand(shape)
        case "last_keys":
            keeps = (torch.arange(keys) <= chance(batch, 1, 1, 1) * keys).expand(shape)
        case "rows":
            keeps &= chance(batch, heads, rows, 1) < 0.7
    if case.mask == "bool":
        return keeps
    dtype = getattr(torch, str(case.mask))
    bias = (torch.randn(shape, generator=random) * biased).to(dtype)
    return bias.masked_fill(~keeps, torch.finfo(dtype).min if case.mask_lowest else -math.inf)

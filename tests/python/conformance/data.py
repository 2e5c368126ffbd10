"""The values of a case, with every sequence padded to one length. layout.py places them in memory."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conformance.case import Case
from conformance.codes import LARGEST, decode, encode
from conformance.geometry import Geometry

NORM_EPSILON = 0.1  # large enough to show
POSITION_AXES = 3
MOST_OFFSET = 9
HUGE = 300  # would ruin any scale that counted it, and still gives scores that fit float16

# What the first axes of a tensor count: sequences (b), queries (q), keys (k) or heads (h).
_AXES = {"q": "bq", "k": "bk", "v": "bk", "beams": "bk", "positions": "bq", "tree": "bqq", "depths": "bq"}
_AXES |= {"mask": "bhqk", "bits": "bhqk", "block_map": "b", "rope_table": "b", "position_offsets": "b", "slopes": "b"}
_AXES |= {"q_scale": "b", "k_scale": "b", "v_scale": "b", "entries": "b", "counts": "b", "gate": "bq"}


@dataclass(frozen=True)
class Data:
    case: Case
    q: Tensor  # [B, Sq, H, D]
    k: Tensor  # [B, Sk, Hkv, D], as each sequence reads them. New tokens are as the call passes them.
    v: Tensor
    beams: Tensor | None = None  # the beam that holds each token

    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    v_norm: Tensor | None = None
    logn: Tensor | None = None
    rope_table: Tensor | None = None
    rope_axes: Tensor | None = None
    positions: Tensor | None = None  # [B, Sq, axes]
    position_offsets: Tensor | None = None

    mask: Tensor | None = None
    bits: Tensor | None = None
    block_map: Tensor | None = None
    entries: Tensor | None = None  # of a key list. None repeats, so that a mask can stand for them.
    counts: Tensor | None = None
    tree: Tensor | None = None
    depths: Tensor | None = None

    sinks: Tensor | None = None
    slopes: Tensor | None = None
    relative_bias: Tensor | None = None
    gate: Tensor | None = None

    # They broadcast to [B, heads]. q, k and v above are not yet rounded to their 8 bits.
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    out_scale: Tensor | None = None

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.case, self.q.device)

    @cached_property
    def is_padding(self) -> Tensor:
        """[B, Sk, Hkv, 1]: whether a dense mask that broadcasts over the queries hides a key from its whole group."""
        case, mask = self.case, self.mask
        if mask is None or "q" in case.mask_axes:
            return torch.zeros_like(self.k[..., :1], dtype=torch.bool)
        hidden = (mask == -math.inf if mask.is_floating_point() else ~mask).expand(case.batch, case.heads, 1, -1)
        return torch.unflatten(hidden, 1, (-1, case.group)).all(2).permute(0, 3, 1, 2).expand_as(self.k[..., :1])

    def codes(self, name: str, x: Tensor) -> Tensor:
        """Rounds values of "q", "k" or "v" to the case's dtype, and then to the numbers that 8-bit tensors hold."""
        dtype = getattr(torch, str(self.case.stored))
        return encode(x.to(self.k.dtype), getattr(self, f"{name}_scale"), dtype)

    def as_stored(self, name: str, x: Tensor) -> Tensor:
        """What those numbers stand for."""
        return decode(self.codes(name, x), getattr(self, f"{name}_scale")).to(x.dtype)

    def to(self, device: str) -> "Data":
        if self.q.device == torch.device(device):
            return self
        tensors = {field.name: x for field in fields(self) if isinstance(x := getattr(self, field.name), Tensor)}
        moved: dict[str, Any] = {name: x.to(device, non_blocking=True) for name, x in tensors.items()}
        return replace(self, **moved)

    def part(self, sequences: slice, **changes: Any) -> "Data":
        """The same values, for a call on only these sequences."""
        case = replace(self.case.part(sequences), **changes)
        cuts = {"b": sequences, "q": slice(case.q_extent), "k": slice(case.kv_extent)}
        parts = {}
        for name, axes in _AXES.items():
            if (x := getattr(self, name)) is not None:
                extents = zip(axes, x.shape, strict=False)
                parts[name] = x[tuple(cuts[axis] if axis in cuts and n > 1 else slice(None) for axis, n in extents)]
        return replace(self, case=case, **parts)


class _Random:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def below(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self.generator)


def generate(case: Case) -> Data:
    random, geometry = _Random(case.seed), Geometry(case)
    values = _tokens(case, geometry, random) | _biases_and_norms(case, random) | _positions(case, geometry, random)
    values |= _masks(case, geometry, random) | _score_terms(case, geometry, random) | _scales(case, values, random)
    data = Data(case, **values)
    if case.precision and not case.beam_width:  # another beam may see the key
        return replace(data, k=data.k.masked_fill(data.is_padding, HUGE), v=data.v.masked_fill(data.is_padding, HUGE))
    return data


def _tokens(case: Case, geometry: Geometry, random: _Random) -> dict[str, Tensor]:
    q = random.normal(case.batch, case.q_extent, case.heads, case.dim)
    k = random.normal(case.batch, case.kv_extent, case.kv_heads, case.dim)
    v = random.normal(case.batch, case.kv_extent, case.kv_heads, case.v_dim)
    _shape_scores(case, q, k, random)
    if case.latent:
        v = k[..., : case.v_dim]
    values = {name: x.to(getattr(torch, case.dtype)) for name, x in (("q", q), ("k", k), ("v", v))}
    if case.beam_width:
        sequences = torch.arange(case.batch)[:, None]
        own = sequences % case.beam_width
        beams = random.below(case.beam_width, case.batch, case.kv_extent) * (geometry.keys >= geometry.prompt_end)
        values["beams"] = beams = torch.where(geometry.is_new, own, beams)
        values |= {name: values[name][sequences - own + beams, geometry.keys] for name in "kv"}
    return values


def _shape_scores(case: Case, q: Tensor, k: Tensor, random: _Random) -> None:
    """Channel 0 adds a chosen amount to the logit of each key, far beyond what exp can take."""
    if case.scores == "peaked":
        q *= 4
    if case.scores == "offset":
        k += 8 * random.normal(case.batch, 1, case.kv_heads, case.dim)
    if not case.has_huge_scores:
        return
    keys, lengths = torch.arange(case.kv_extent), torch.tensor(case.kv_lens)[:, None].clamp(min=1)
    ramp = (keys / lengths).clamp(max=1)
    spike = keys == (random.uniform(case.batch, 1) * lengths).long()
    added = {"falling": -600 * ramp, "spike": 300.0 * spike, "low": 0 * ramp - 2000}.get(case.scores, 600 * ramp)
    q[..., 0] = 16 * (random.uniform(*q.shape[:3]) < case.share_of_hard_rows)
    k[..., 0] = added[:, :, None] / (16 * (abs(case.effective_scale) or 1))


def _biases_and_norms(case: Case, random: _Random) -> dict[str, Tensor]:
    shapes = {"q": (case.heads, case.dim), "k": (case.kv_heads, case.dim), "v": (case.kv_heads, case.v_dim)}
    biases = {f"{name}_bias": random.normal(*shapes[name]).to(getattr(torch, case.dtype)) for name in case.qkv_bias}
    if case.has_huge_scores:
        for bias in biases.values():
            bias[:, 0] = 0  # the rounding error of a changed channel 0 would exceed all the other channels
    axes = slice(0 if case.across_heads else 1, None)
    return biases | {f"{name}_norm": 0.5 + random.uniform(*shapes[name][axes]) for name in case.qk_norm}


def _positions(case: Case, geometry: Geometry, random: _Random) -> dict[str, Tensor]:
    """Tables are random and no longer than they must be, so that a position off by one is wrong in every pair."""
    count = geometry.count_positions()
    values = {"logn": 0.5 + random.uniform(count)} if case.logn else {}
    if case.positions:
        axes = POSITION_AXES if case.positions == "axes" else 1
        values["positions"] = random.below(count, case.batch, case.q_extent, axes)
    if case.positions == "axes":
        values["rope_axes"] = random.below(POSITION_AXES, case.rope_dim // 2)
    if case.position_offsets:
        values["position_offsets"] = random.below(MOST_OFFSET + 1, case.batch)
        count += MOST_OFFSET
    if case.rope:
        angles = math.tau * random.uniform(case.batch if case.rope_tables else 1, count, case.rope_dim // 2)
        if case.has_huge_scores:
            angles[..., 0] = 0  # so that channel 0 stays exact
        table = torch.stack([angles.cos(), angles.sin()], -1)
        values["rope_table"] = table.to(getattr(torch, case.dtype)).float() if case.cos_and_sin == "like_q" else table
    return values


def _score_terms(case: Case, geometry: Geometry, random: _Random) -> dict[str, Tensor]:
    values = {"sinks": 2 * random.normal(case.heads)} if case.sinks else {}
    if case.alibi:
        values["slopes"] = 2 ** (-1 - 9 * random.uniform(case.batch if "b" in case.alibi else 1, case.heads))
    if case.relative_bias:
        count = geometry.count_positions()
        shape = case.buckets[:1] if case.buckets else (count, count)
        values["relative_bias"] = random.normal(case.heads, *shape).to(getattr(torch, case.relative_bias))
    if case.gate:
        gate = 2 * random.normal(case.batch, case.q_extent, case.heads, 1 if case.gate_per_head else case.v_dim)
        values["gate"] = gate.to(getattr(torch, case.gate))
    return values


def _scales(case: Case, tokens: dict[str, Tensor], random: _Random) -> dict[str, Tensor]:
    """Some are small enough that the largest values saturate."""
    if case.scale_axes is None:
        return {}
    values = {"out_scale": 2 ** (10 * random.uniform(1) - 1)} if case.output else {}
    for name in "" if not case.stored else "k" if case.latent else "kv" if case.cache else "qkv":
        largest = tokens[name].abs().amax((1, 3)).float()
        largest = largest if "b" in case.scale_axes and not case.cache else largest.amax(0, keepdim=True)
        largest = largest if "h" in case.scale_axes else largest.amax(1, keepdim=True)
        scale = largest * (0.7 + 2 * random.uniform(*largest.shape)) / LARGEST[getattr(torch, str(case.stored))]
        values[f"{name}_scale"] = (
            2 ** scale.log2().round() if case.has_huge_scores else scale
        )  # so that channel 0 stays exact
    if case.grouped_q_scale and "q_scale" in values:
        values["q_scale"] = values["q_scale"][:, :: case.group].repeat_interleave(case.group, 1)[
            :, : case.heads if "h" in case.scale_axes else 1
        ]
    return values


def _masks(case: Case, geometry: Geometry, random: _Random) -> dict[str, Tensor]:
    def shape(axes: str, rows: int = 1, keys: int = 1) -> list[int]:
        extents = case.batch, case.heads, math.ceil(case.q_extent / rows), math.ceil(case.kv_extent / keys)
        return [extent if axis in axes else 1 for axis, extent in zip("bhqk", extents, strict=True)]

    values = {"mask": _dense_mask(case, shape(case.mask_axes), random)} if case.mask else {}
    if case.bit_mask:
        axes = "bqk" if case.bit_mask == "tensorrt_llm" else case.mask_axes + "k"
        values["bits"] = _pattern(case, shape(axes), random)[0]
    if case.block_map:
        values["block_map"] = random.uniform(*shape(case.mask_axes, *case.block_map)) < 0.7
    if case.key_list:
        values |= _key_list(case, *shape(case.mask_axes + "k", *case.key_list), random)
    if case.tree:  # any bits and any depths are valid, and expose more than a real tree's would
        values["tree"] = random.uniform(case.batch, case.q_extent, case.q_extent) < 0.6
    if case.tree == "depths":
        values["depths"] = (random.uniform(case.batch, case.q_extent) * geometry.q_lens).long()
    return values


def _key_list(case: Case, batch: int, _: int, blocks: int, entries: int, random: _Random) -> dict[str, Tensor]:
    lists = batch, {"one": 1, "kv_heads": case.kv_heads, "heads": case.heads}[case.list_heads], blocks
    width = math.ceil(0.7 * entries)
    chosen = random.uniform(*lists, entries).argsort(-1)[..., :width]
    values = {"entries": chosen.masked_fill(random.uniform(*chosen.shape) < 0.1, -1)}
    return values | ({"counts": random.below(width + 1, *lists)} if case.list_counts else {})


def _dense_mask(case: Case, shape: list[int], random: _Random) -> Tensor:
    keeps, biased = _pattern(case, shape, random)
    if case.mask == "bool":
        return keeps
    dtype = getattr(torch, str(case.mask))
    bias = (random.normal(*shape) * biased).to(dtype)
    return bias.masked_fill(~keeps, torch.finfo(dtype).min if case.mask_lowest else -math.inf)


def _pattern(case: Case, shape: list[int], random: _Random) -> tuple[Tensor, Tensor]:
    """Which entries of a mask keep their key, and which of those are not 0 if it is a float mask."""
    batch, heads, rows, keys = shape
    keeps, biased = random.uniform(*shape) < 0.7, torch.tensor(case.mask_pattern in ("random", "bias", "rows"))
    match case.mask_pattern:
        case "bias":
            keeps |= True
        case "blocks":  # hidden, shown and mixed ones, in sizes that tiles divide and sizes that they do not
            height, width = ((48, 64, 128, 256)[i] for i in random.below(4, 2).tolist())
            kinds = random.uniform(batch, heads, rows // height + 1, keys // width + 1)
            kinds = kinds[:, :, torch.arange(rows) // height][..., torch.arange(keys) // width]
            biased = kinds > 0.8
            keeps = torch.where(biased, keeps, kinds > 0.4)
        case "first_keys":
            keeps = (torch.arange(keys) >= (random.uniform(batch, 1, 1, 1) * keys).long()).expand(shape)
        case "last_keys":
            keeps = (torch.arange(keys) <= random.uniform(batch, 1, 1, 1) * keys).expand(shape)
        case "rows":
            keeps &= random.uniform(batch, heads, rows, 1) < 0.7
    return keeps, biased

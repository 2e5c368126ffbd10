"""States a case's options as the plain inputs, biases and mask that the torch oracle takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.data import NORM_EPSILON, Data
from foveal._tools import oracle


@dataclass(frozen=True)
class Inputs:
    """What the scores and the output are made from."""

    q: Tensor  # [B, Sq, H, D]
    k: Tensor  # [B, Sk, Hkv, D]
    v: Tensor
    to_store: dict[str, Tensor]  # "k" and "v" as an append gets them: before any 8 bits, and any position shift


@dataclass(frozen=True)
class Plain:
    inputs: Inputs
    biases: list[Tensor]
    logits: Tensor  # [B, H, Sq, Sk], before any bias or mask
    scores: Tensor  # after them
    weights: Tensor
    ungated: Tensor  # [B, Sq, H, Dv]
    lse: Tensor  # [B, Sq, H]
    gate: Tensor | None  # after its sigmoid

    @property
    def out(self) -> Tensor:
        return self.ungated if self.gate is None else self.ungated * self.gate


def attend(data: Data, dtype: torch.dtype) -> Plain:
    case, inputs, biases = data.case, inputs_of(data, dtype), _biases(data, torch.promote_types(dtype, torch.float32))
    options = {"scale": case.effective_scale, "softcap": case.softcap, "sinks": data.sinks}
    results = oracle.attend(inputs.q, inputs.k, inputs.v, *biases, _visible(data), **options)
    return Plain(inputs, biases, *results, None if data.gate is None else data.gate.to(dtype).sigmoid())


def inputs_of(data: Data, dtype: torch.dtype, rounded: Callable[[Tensor], Tensor] = lambda x: x) -> Inputs:
    """Applies bias, norm, RoPE and logn. `rounded` is called wherever a kernel may round to the case's dtype."""
    case, g = data.case, data.geometry
    q, k, v = data.q.to(dtype), data.k.to(dtype), data.v.to(dtype)
    if case.has_e4m3_inputs:
        q, k, v = data.as_stored("q", q), data.as_stored("k", k), data.as_stored("v", v)
    q_positions = g.position_of((g.first_query if case.cache else g.diagonal) + _depths(data)).clamp(min=0)

    def where_new(changed: Tensor, stored: Tensor) -> Tensor:
        return torch.where(g.is_new[:, :, None, None], rounded(changed), stored) if case.cache else rounded(changed)

    def rotated_keys(x: Tensor) -> Tensor:
        return _rotated(data, x, _key_positions(data), tokens=g.keys - g.first_query)

    q = _rotated(data, _biased_and_normed(q, data.q_bias, data.q_norm), q_positions, tokens=g.rows[None])
    if data.logn is not None:
        q = q * _entries(data.logn, q_positions).to(dtype)[:, :, None, None]
    new_k = _biased_and_normed(k, data.k_bias, data.k_norm)
    k = where_new(new_k if case.position_shift else rotated_keys(new_k), k)
    v = where_new(_biased_and_normed(v, data.v_bias, data.v_norm), v)
    to_store = {"k": k, "v": v}
    if case.stored and case.cache:
        k, v = rounded(data.as_stored("k", k)), rounded(data.as_stored("v", v))
    v = k[..., : case.v_dim] if case.latent else v
    return Inputs(rounded(q), rounded(rotated_keys(k)) if case.position_shift else k, v, to_store)


def _biased_and_normed(x: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
    if bias is not None:
        x = x + bias
    if weight is not None:
        axes = (-2, -1) if weight.ndim == 2 else -1
        x = weight.to(x.dtype) * x / (x.square().mean(axes, keepdim=True) + NORM_EPSILON).sqrt()
    return x


def _rotated(data: Data, x: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """`tokens` says which of the call's tokens each row of x is, for positions that the caller gives."""
    case, table = data.case, data.rope_table
    if table is None:
        return x
    sequences, pairs = (torch.arange(n, device=x.device) for n in (case.batch, case.rope_dim // 2))
    rows = positions[:, :, None]
    if data.positions is not None:
        rows = data.positions[sequences[:, None], tokens.clamp(0, case.q_extent - 1)]
    if data.rope_axes is not None:
        rows = rows[:, :, data.rope_axes]
    if data.position_offsets is not None:
        rows = rows + data.position_offsets[:, None, None]
    turns = table[sequences[:, None, None] % len(table), rows.clamp(max=table.shape[1] - 1), pairs]
    cos, sin = turns[:, :, None].to(x.dtype).unbind(-1)

    first = case.rope_first + (2 * pairs if case.rope == "gptj" else pairs)
    second = first + (1 if case.rope == "gptj" else len(pairs))
    a, b, rotated = x[..., first], x[..., second], x.clone()
    rotated[..., first], rotated[..., second] = a * cos - b * sin, b * cos + a * sin
    return rotated


def _entries(table: Tensor, positions: Tensor) -> Tensor:
    """Rows that hold no token may stand past a table's end."""
    return table[positions.clamp(0, len(table) - 1)]


def _depths(data: Data) -> Tensor:
    """[B, Sq]: how far each query stands from the first."""
    return data.geometry.rows.expand(data.case.batch, -1) if data.depths is None else data.depths


def _as_queries(data: Data, of_queries: Tensor) -> Tensor:
    """Moves the last axis from counting queries to counting the keys that they are."""
    g = data.geometry
    rows = (g.keys - g.first_query).clamp(0, data.case.q_extent - 1)
    return of_queries.take_along_dim(rows if of_queries.ndim == 2 else rows[:, None], -1)


def _key_positions(data: Data) -> Tensor:
    g = data.geometry
    indices = g.keys.expand(data.case.batch, -1)
    if data.depths is not None:
        indices = torch.where(indices < g.first_query, indices, g.first_query + _as_queries(data, data.depths))
    return g.position_of(indices).clamp(min=0)


def _visible(data: Data) -> Tensor:
    """Broadcasts to [B, H, Sq, Sk]."""
    case, g = data.case, data.geometry
    queries = g.diagonal + _depths(data)
    shown = g.within_left_bounds(queries)[:, None]
    if case.block_sparse:
        size, local_blocks, vertical_stride, head_step = case.block_sparse
        own, blocks = ((indices - g.padding).clamp(min=0) // size for indices in (queries, g.keys))
        own, blocks, heads = own[:, None, :, None], blocks[:, None, None], torch.arange(case.heads).to(own)
        vertical = (blocks + heads[:, None, None] * head_step + 1) % vertical_stride == 0
        shown = shown & ((own - blocks < local_blocks) | vertical)
    if data.tree is not None:
        shown = torch.where((g.keys < g.first_query)[:, None, None], shown, _as_queries(data, data.tree)[:, None])

    shown = shown & g.within_right_bounds()[:, None]
    if case.block_map and data.block_map is not None:
        by_key = _entries(data.block_map.permute(3, 2, 0, 1), g.keys // case.block_map[1])
        shown = shown & _entries(by_key.transpose(0, 1), g.rows // case.block_map[0]).permute(2, 3, 0, 1)
    for mask in data.bits, data.mask, _listed(data):
        if mask is not None and mask.dtype == torch.bool:
            shown = shown & mask
    return shown


def _listed(data: Data) -> Tensor | None:
    case, g, entries = data.case, data.geometry, data.entries
    if not case.key_list or entries is None:
        return None
    if data.counts is not None:
        entries = entries.masked_fill(torch.arange(entries.shape[-1]).to(entries) >= data.counts[..., None], -1)
    rows, keys = case.key_list
    spare = math.ceil(case.kv_extent / keys)  # takes the entries that show no key
    listed = entries.new_zeros(*entries.shape[:-1], spare + 1, dtype=torch.bool)
    listed.scatter_(-1, entries.masked_fill((entries < 0) | (entries > spare), spare), True)
    listed = listed[:, :, (g.rows // rows).clamp(max=listed.shape[2] - 1)][..., g.keys // keys]
    return listed.repeat_interleave(case.group, 1) if case.list_heads == "kv_heads" else listed


def _biases(data: Data, dtype: torch.dtype) -> list[Tensor]:
    """Each broadcasts to [B, H, Sq, Sk]."""
    case, g = data.case, data.geometry
    biases = [data.mask] if data.mask is not None and data.mask.is_floating_point() else []
    queries, keys = g.position_of(g.diagonal + _depths(data))[:, :, None], _key_positions(data)[:, None]
    if data.slopes is not None:
        slopes = data.slopes.to(dtype) * (case.effective_scale if case.alibi_scaled else 1)
        ahead = -(keys - queries).abs() if case.alibi_symmetric else keys - queries
        biases.append(slopes[:, :, None, None] * ahead[:, None])
    if (table := data.relative_bias) is not None:
        if case.buckets:
            entries = table[:, oracle.t5_bucket(keys - queries, *case.buckets, case.bidirectional)]
        else:
            entries = table[:, queries.clamp(0, table.shape[1] - 1), keys.clamp(max=table.shape[2] - 1)]
        biases.append(entries.transpose(0, 1))
    return biases

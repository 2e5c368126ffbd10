"""Lays the values of a case out in memory, with NaN and nonsense wherever the contract allows them."""

import math
from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from conformance import words
from conformance.call import Call
from conformance.case import Case
from conformance.data import Data
from conformance.memory import guarded, scattered
from conformance.storage import Writes, lay_out_cache
from foveal._api import _formats

_TRANSFORMS = "q_bias", "k_bias", "v_bias", "q_norm", "k_norm", "v_norm", "logn", "rope_axes", "position_offsets"


@dataclass(frozen=True)
class _Rows:
    """Where the tokens of q, or of k and v, lie in the call's tensors."""

    where: tuple[Tensor, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, case: Case, lengths: tuple[int, ...], extent: int) -> "_Rows":
        if case.rows == "packed":
            return cls((torch.arange(sum(lengths)) + case.spare,), (sum(lengths) + 2 * case.spare,))
        return cls((torch.arange(extent) < torch.tensor(lengths)[:, None]).nonzero(as_tuple=True), (case.batch, extent))

    def holding(self, tokens: Tensor) -> Tensor:
        return scattered(tokens, self.where, self.axes)


def lay_out(data: Data) -> Call:
    case = data.case
    if case.has_e4m3_inputs:
        data = replace(data, q=data.codes("q", data.q), k=data.codes("k", data.k), v=data.codes("v", data.v))
    queries = _Rows.of(case, case.q_lens, case.q_extent)
    t = _queries(data, queries) | _keys(data, queries) | _tables(data, queries) | _masks(data, queries)
    t |= _outputs(case, queries) | _scales(data)
    if case.fused:
        t["qkv"] = torch.cat([t.pop(name).flatten(-2) for name in "qkv"], -1)
    writes: dict[str, Writes] = {}
    if case.cache:
        cache, writes = lay_out_cache(data, Random(case.seed))
        t |= cache
    for name in t.keys() & (writes or ("q", "k", "v", "qkv")) if case.stored and not case.has_nvfp4_cache else ():
        t[name] = (t[name].nan_to_num(127) if case.stored == "int8" else t[name]).to(getattr(torch, str(case.stored)))
    return Call(case, {name: _placed(case, name, x) for name, x in t.items()}, queries.where, writes)


def _queries(data: Data, rows: _Rows) -> dict[str, Tensor]:
    case = data.case
    t = {"q": rows.holding(data.q[data.geometry.is_query])}
    if data.gate is not None:
        t["gate"] = rows.holding(data.gate[data.geometry.is_query])
    if case.rows == "packed":
        t["q_offsets"] = _offsets(case.q_lens, case.spare)
    if case.rows == "padded":
        t["q_lengths"] = torch.tensor(case.q_lens)
    return t


def _outputs(case: Case, rows: _Rows) -> dict[str, Tensor]:
    """Those of 8 and 4 bits are kept as bytes, on which torch has every operation."""
    t = {"lse": torch.full((*rows.axes[:-1], case.heads, rows.axes[-1]), math.nan)} if case.lse else {}
    shape = *rows.axes, case.heads, case.v_dim // (2 if case.output == "nvfp4" else 1)
    if not case.output:
        return t | {"out": torch.full(shape, math.nan, dtype=getattr(torch, case.dtype))}
    if case.output == "nvfp4":
        _, extents = _formats.swizzled(math.prod(rows.axes), case.heads * case.v_dim // _formats.NVFP4_BLOCK)
        t["block_scales"] = torch.full(extents, 0xFF, dtype=torch.uint8)
    return t | {"out": torch.full(shape, 0xFF, dtype=torch.uint8)}


def _scales(data: Data) -> dict[str, Tensor]:
    t = {} if data.out_scale is None else {"out_scale": data.out_scale}
    for name in "q_scale", "k_scale", "v_scale":
        if (scale := getattr(data, name)) is not None:
            scale = scale[:, :: data.case.group] if name == "q_scale" and data.case.grouped_q_scale else scale
            t[name] = scale[0] if len(scale) == 1 else scale
    return t


def _keys(data: Data, queries: _Rows) -> dict[str, Tensor]:
    case, g = data.case, data.geometry
    if case.cache and not case.append:
        return {}
    passed, lengths = (g.is_new, case.appended_lens) if case.cache else (g.is_key, case.kv_lens)
    rows, t = queries, {}
    if case.new_lens or not case.cache:
        padded = case.padded_keys or len(set(lengths)) > 1 or (case.cache and case.rows == "padded")
        rows = _Rows.of(case, lengths, max(*lengths, 1) + case.spare if padded else lengths[0])
        if case.rows == "packed" and (case.new_lens or lengths != case.q_lens):
            t["kv_offsets"] = _offsets(lengths, case.spare)
        if case.rows != "packed" and padded:
            t["kv_lengths"] = torch.tensor(lengths)
    elif case.rows == "padded" and not case.causal and not case.tree:
        t["kv_lengths"] = torch.tensor(lengths)
    return t | {half: rows.holding(getattr(data, half)[passed]) for half in ("k" if case.latent else "kv")}


def _offsets(lengths: tuple[int, ...], first: int) -> Tensor:
    return torch.tensor([first, *lengths]).cumsum(0)


def _tables(data: Data, queries: _Rows) -> dict[str, Tensor]:
    case = data.case
    t = {name: x for name in (*_TRANSFORMS, "sinks", "relative_bias") if (x := getattr(data, name)) is not None}
    if data.rope_table is not None:
        t["rope_table"] = data.rope_table if case.rope_tables else data.rope_table[0]
        if case.cos_and_sin:
            dtype = getattr(torch, case.dtype if case.cos_and_sin == "like_q" else "float32")
            t["cos"], t["sin"] = t.pop("rope_table").to(dtype).unbind(-1)
    if data.positions is not None:
        positions = queries.holding(data.positions[data.geometry.is_query]).movedim(-1, 0)
        t["positions"] = positions if case.positions == "axes" else positions[0]
    if data.slopes is not None:
        t["slopes"] = data.slopes if case.alibi == "bh" else data.slopes[0]
    return t


def _masks(data: Data, queries: _Rows) -> dict[str, Tensor]:
    case, g = data.case, data.geometry
    t = {}
    if data.mask is not None:
        t["mask"] = data.mask
        if data.mask.is_floating_point() and data.mask.numel():
            in_a_sequence = (g.is_query[:, :, None] & g.is_key[:, None])[:, None]
            read = in_a_sequence.sum_to_size(data.mask.shape[0], 1, *data.mask.shape[2:]) > 0
            t["mask"] = data.mask.masked_fill(~read, math.nan)
    if case.block_map and data.block_map is not None:
        rows, keys = case.block_map
        t["block_map"] = data.block_map[:, :, : math.ceil(case.q_extent / rows), : math.ceil(case.kv_extent / keys)]
    if case.key_list and data.entries is not None:
        blocks = slice(math.ceil(case.q_extent / case.key_list[0]))
        t["entries"] = data.entries.masked_fill(data.entries * case.key_list[1] >= max(case.kv_lens), -7)[:, :, blocks]
        if data.counts is not None:
            t["counts"] = data.counts[:, :, blocks]
            t["entries"].masked_fill_(torch.arange(data.entries.shape[-1]) >= t["counts"][..., None], 2**31 - 1)
    if data.bits is not None and case.bit_mask == "rows":
        t["bits"] = _formats.pack_bits(data.bits)
    for name in t:
        while case.layout == "contiguous" and t[name].ndim > 2 and len(t[name]) == 1:
            t[name] = t[name][0]

    if data.bits is not None and case.bit_mask == "tensorrt_llm":
        lengths = case.q_lens if case.rows == "packed" else (case.q_extent,) * case.batch
        t["bits"], first_rows = words.in_fragments([x[0, :n] for x, n in zip(data.bits, lengths, strict=True)])
        if case.rows == "packed":
            t["first_rows"] = first_rows
    if data.tree is not None:
        t["tree"] = queries.holding(_formats.pack_bits(data.tree)[g.is_query])
    if data.depths is not None:
        t["depths"] = queries.holding(data.depths[g.is_query])
    if case.prefix_lens:
        t["prefix_lengths"] = torch.tensor(case.prefix_lens)
    return t


def _placed(case: Case, name: str, values: Tensor) -> Tensor:
    """Gaps differ from tensor to tensor, so that no stride can stand in for another. Two pools share theirs."""
    values = values.int() if values.dtype == torch.int64 else values
    order, gaps = list(range(values.ndim)), [0] * values.ndim
    if name in ("rope_table", "qkv", "block_scales") or (name == "bits" and case.bit_mask == "tensorrt_llm"):
        return guarded(values, order, gaps)

    if case.has_nvfp4_cache and name.endswith("_cache"):  # whose rows must be aligned
        case = replace(case, misaligned=(), transposed=())
    name = name.replace("_second", "_cache")
    random, name = Random(f"{case.seed} {name}"), name.removesuffix("_cache").removesuffix("_blocks")
    layout = random.choice(["contiguous", "heads_first", "sliced"]) if case.layout == "mixed" else case.layout
    has_rows = name in ("q", "k", "v", "out", "gate", "mask", "cos", "sin") or name.endswith(("_bias", "_norm"))
    if name in ("cos", "sin") and layout == "heads_first":  # a stride between pairs is for `transposed` to choose
        layout = "sliced"
    if layout == "heads_first" and values.ndim >= 2 + name.endswith(("_bias", "_norm")):
        axis = -3 if has_rows and values.ndim >= 3 else -2
        order[axis], order[axis + 1] = order[axis + 1], order[axis]
    if layout == "sliced":
        gaps = [random.randrange(3) for _ in order]
        gaps[-1] *= 16 if has_rows else 1
    if name in case.transposed:
        order.insert(-1, order.pop())
        gaps[order[-1]] += 1  # or an axis of one token would leave the channels contiguous
    if name in case.misaligned:
        gaps[-1] += random.randrange(2)
    if layout == "sliced" and values.ndim == 1 and not name.endswith("_norm"):
        return guarded(values[:, None], [0, 1], [0, gaps[0]])[:, 0]
    return guarded(values, order, gaps, offset=random.choice([1, 3, 5]) if name in case.misaligned else 0)

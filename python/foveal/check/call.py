"""The arguments of a case, with NaN and stale page ids wherever the contract allows them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal.check.case import Case
from foveal.check.data import Data
from foveal.check.memory import duplicate, guarded


@dataclass(frozen=True)
class Call:
    case: Case
    tensors: dict[str, Tensor]
    query_rows: tuple[Tensor, ...]  # indexes `out` with the row of each query, in order
    new_slots: tuple[Tensor, ...]  # indexes the cache with the slot of each new token

    def copy_to(self, device: str) -> "Call":
        return replace(self, tensors={name: duplicate(x, device) for name, x in self.tensors.items()})

    def in_float64(self) -> "Call":
        wide = {name: x.double() for name, x in self.tensors.items() if name.split("_")[0] in ("k", "v", "out")}
        return replace(self, tensors=self.copy_to("cpu").tensors | wide | {"q": self.tensors["q"].double()})

    @cached_property
    def cache(self) -> foveal.KVCache:
        t = self.tensors
        return foveal.KVCache(
            t["k_cache"],
            t["v_cache"],
            t["lengths"],
            page_table=t.get("page_table"),
            left_padding=t.get("left_padding"),
            lengths_include_new=self.case.lengths_include_new,
        )

    def run(self) -> None:
        if self.case.cache:
            foveal.cached_attention(*self._arguments(), **self._options())
        else:
            foveal.attention(*self._arguments(), **self._options())

    def explain(self) -> str:
        return foveal.explain(*self._arguments(), **self._options())

    def _arguments(self) -> list[Any]:
        return [*map(self.tensors.get, "qkv"), *([self.cache] if self.case.cache else [])]

    def _options(self) -> dict[str, Any]:
        case, t = self.case, self.tensors
        options: dict[str, Any] = {name: getattr(case, name) for name in ("scale", "causal", "window", "softcap")}
        options |= {name: t[name] for name in ("mask", "sinks", "q_offsets", "kv_offsets", "q_lengths") if name in t}
        options |= {"return_lse": case.lse, "out": (t["out"], t["lse"]) if case.lse else t["out"]}
        if case.rope:
            options["rope"] = foveal.Rope(t["rope_table"], style=case.rope)
        if case.bounds and case.rows != "dense":
            options["max_q_len"] = max(case.q_lens)
        if case.bounds and case.keys_are_ragged:
            options["max_kv_len"] = max(case.kv_lens)
        return options


def lay_out(data: Data) -> Call:
    case, random = data.case, Random(data.case.seed)
    sequences, rows = data.is_query.nonzero(as_tuple=True)
    query_rows = (torch.arange(len(rows)) + case.spare,) if case.rows == "packed" else (sequences, rows)
    row_axes = (len(rows) + 2 * case.spare,) if case.rows == "packed" else data.is_query.shape

    def like_q(tokens: Tensor) -> Tensor:
        return _scattered(tokens, query_rows, row_axes)

    t = {"q": like_q(data.q[data.is_query]), "out": _nans(data.q.dtype, *row_axes, case.heads, case.v_dim)}
    if case.lse:
        t["lse"] = _nans(torch.float32, *row_axes[:-1], case.heads, row_axes[-1])
    if case.rows == "packed":
        t["q_offsets"] = _offsets(case.q_lens, case.spare)
    if case.rows == "padded":
        t["q_lengths"] = torch.tensor(case.q_lens)

    new_slots: tuple[Tensor, ...] = ()
    if case.cache:
        cache, new_slots = _cache(data, random)
        t |= cache
        if case.append:
            t |= {"k": like_q(data.k[data.is_new]), "v": like_q(data.v[data.is_new])}
    elif case.rows == "packed":
        count = sum(case.kv_lens)
        for name, x in ("k", data.k), ("v", data.v):
            t[name] = _scattered(x[data.is_key], (torch.arange(count) + case.spare,), (count + 2 * case.spare,))
        if case.kv_lens != case.q_lens:
            t["kv_offsets"] = _offsets(case.kv_lens, case.spare)
    else:
        t |= {"k": data.k, "v": data.v}

    if data.mask is not None:
        t["mask"] = _mask(data, data.mask)
    if data.sinks is not None:
        t["sinks"] = data.sinks
    if data.rope_table is not None:
        t["rope_table"] = data.rope_table
    return Call(case, {name: _placed(case, name, x, random) for name, x in t.items()}, query_rows, new_slots)


def _nans(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.full(shape, math.nan, dtype=dtype)


def _scattered(tokens: Tensor, where: tuple[Tensor, ...], axes: tuple[int, ...]) -> Tensor:
    return _nans(tokens.dtype, *axes, *tokens.shape[1:]).index_put_(where, tokens)


def _offsets(lengths: tuple[int, ...], first: int) -> Tensor:
    return torch.tensor([first, *lengths]).cumsum(0)


def _cache(data: Data, random: Random) -> tuple[dict[str, Tensor], tuple[Tensor, ...]]:
    """The cache's tensors, and the slots of the new tokens. Only the keys that some query sees are stored."""
    case = data.case
    lengths = torch.tensor(case.kv_lens)
    if case.append and not case.lengths_include_new:
        lengths -= torch.tensor(case.q_lens)
    t = {"lengths": lengths}
    if case.left_padding:
        t["left_padding"] = torch.tensor(case.left_padding)

    stored = data.band.any(1) & ~data.is_new
    page_size, pages, table = case.kv_extent, case.batch, torch.arange(case.batch)[:, None]
    if case.cache == "paged":
        page_size = case.page_size
        in_use = torch.nn.functional.pad(stored | data.is_new, (0, -case.kv_extent % page_size))
        in_use = in_use.unflatten(1, (-1, page_size)).any(2)
        pages = int(in_use.sum()) + 1
        free, *taken = random.sample(range(pages), pages)
        stale = random.choices([free, -1, pages, 2**31 - 1], k=in_use.numel())
        table = t["page_table"] = torch.tensor(stale).view(in_use.shape)
        table[in_use] = torch.tensor(taken, dtype=table.dtype)

    def slots_of(chosen: Tensor) -> tuple[Tensor, ...]:
        sequences, keys = chosen.nonzero(as_tuple=True)
        return table[sequences, keys // page_size], keys % page_size

    for name, x in ("k_cache", data.k), ("v_cache", data.v):
        t[name] = _scattered(x[stored], slots_of(stored), (pages, page_size))
    return t, slots_of(data.is_new)


def _mask(data: Data, mask: Tensor) -> Tensor:
    if mask.is_floating_point() and mask.numel():
        in_a_sequence = (data.is_query[:, :, None] & data.is_key[:, None])[:, None]
        read = in_a_sequence.sum_to_size(mask.shape[0], 1, *mask.shape[2:]) > 0
        mask = mask.masked_fill(~read, math.nan)
    while data.case.layout == "contiguous" and mask.ndim > 2 and len(mask) == 1:
        mask = mask[0]
    return mask


def _placed(case: Case, name: str, values: Tensor, random: Random) -> Tensor:
    """Gaps differ from tensor to tensor, so that no stride can stand in for another."""
    values = values.int() if values.dtype == torch.int64 else values
    order, gaps = list(range(values.ndim)), [0] * values.ndim
    if name == "rope_table":
        return guarded(values, order, gaps)
    layout = random.choice(["contiguous", "heads_first", "sliced"]) if case.layout == "mixed" else case.layout
    has_rows, name = (values.ndim >= 3 and name != "lse") or name == "mask", name.removesuffix("_cache")
    if layout == "heads_first" and values.ndim >= 2:
        axis = -3 if has_rows and values.ndim >= 3 else -2
        order[axis], order[axis + 1] = order[axis + 1], order[axis]
    if layout == "sliced":
        gaps = [random.randrange(3) for _ in order]
        gaps[-1] *= 16 if has_rows else 1
    if name in case.transposed:
        order.insert(-1, order.pop())
    if name in case.misaligned:
        gaps[-1] += random.randrange(2)
    if layout == "sliced" and values.ndim == 1:
        return guarded(values[:, None], [0, 1], [0, gaps[0]])[:, 0]
    return guarded(values, order, gaps, offset=random.choice([1, 3, 5]) if name in case.misaligned else 0)

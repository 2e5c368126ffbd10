"""The cache of a case. It holds only the keys that some query may read; all else is NaN, stale or out of range."""

import math
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from conformance.case import Case
from conformance.codes import to_nvfp4, unscaled
from conformance.data import Data
from conformance.memory import scattered

SECOND_POOL = -(2**31)


@dataclass(frozen=True)
class Writes:
    """The new tokens that go to one pool."""

    tokens: tuple[Tensor, Tensor]  # sequences and indices
    slots: tuple[Tensor, Tensor]  # pages, and rows of those


def lay_out_cache(data: Data, random: Random) -> tuple[dict[str, Tensor], dict[str, Writes]]:
    """The cache's tensors, and what the call must write to each of "k_cache", "k_second" and V's like."""
    case, g = data.case, data.geometry
    t = {"lengths": (g.kv_lens if case.lengths_include_new else g.first_new)[:, 0]}
    if case.left_padding:
        t["left_padding"] = g.padding[:, 0]

    places, is_written = _places(data)
    is_read = g.band.any(1) & ~g.is_new
    holders = torch.arange(case.batch)[:, None].expand_as(places)
    if case.beam_width and data.beams is not None:
        is_asked = is_read & (g.keys >= g.prompt_end)
        indirection = scattered(data.beams[is_asked], (holders[is_asked], places[is_asked]), (case.batch, slots(case)))
        t["indirection"] = indirection.unflatten(0, (-1, case.beam_width))
        holders = holders - holders % case.beam_width + data.beams
    if case.prompt_lens:
        t["prompt_lengths"] = torch.tensor(case.prompt_lens)

    page_size = case.page_size if case.cache == "paged" else slots(case)
    entries, rows = (places // page_size).clamp(max=slots(case) // page_size - 1), places % page_size
    in_use = torch.zeros(case.batch, slots(case) // page_size, dtype=torch.bool)
    in_use[holders[is_read | is_written], entries[is_read | is_written]] = True
    table, pools = torch.arange(case.batch)[:, None], {"cache": case.batch}
    if case.cache == "paged":
        count = int(in_use.sum())
        pools = {"cache": count // 2 + 2, "second": count - count // 2} if case.second_pool else {"cache": count + 1}
        table = t["page_table"] = _page_table(in_use, pools, random)

    writes = {}
    for half in "k" if case.latent else "kv":
        if half == "v" and case.v_table:
            table = t["v_page_table"] = _page_table(in_use, pools, random)
        ids, tokens = table[holders, entries], getattr(data, half)
        if case.has_nvfp4_cache:  # the whole pool is encoded below
            tokens = unscaled(tokens, getattr(data, f"{half}_scale"))
        elif case.stored:
            tokens = data.codes(half, tokens)
        for pool, count in pools.items():
            pages, in_pool = ids % 2**31, (ids < 0) == (pool == "second")
            old, new = is_read & in_pool, is_written & in_pool
            t[f"{half}_{pool}"] = scattered(tokens[old], (pages[old], rows[old]), (count, page_size))
            sequences, indices = new.nonzero(as_tuple=True)
            writes[f"{half}_{pool}"] = Writes((sequences, indices), (pages[new], rows[new]))
        if case.has_nvfp4_cache:
            t[f"{half}_cache"], t[f"{half}_blocks"] = to_nvfp4(t[f"{half}_cache"])
            writes[f"{half}_blocks"] = writes[f"{half}_cache"]
    return t, writes


def slots(case: Case) -> int:
    """The capacity of one sequence."""
    count = sum(case.ring) + case.spare if case.ring else case.kv_extent
    return math.ceil(count / case.page_size) * case.page_size if case.cache == "paged" else count


def _places(data: Data) -> tuple[Tensor, Tensor]:
    """[B, Sk] each: the slot of a token within its sequence, and whether the call leaves the token there."""
    case, g = data.case, data.geometry
    if not case.ring:
        return g.keys.expand(case.batch, -1), g.is_new
    size, start = case.ring
    is_sink = g.keys < g.sink_end
    places = torch.where(is_sink, (g.keys - g.padding).clamp(min=0), start + (g.keys - g.sink_end) % size)
    return places, g.is_new & (g.keys >= g.padding) & (is_sink | (g.keys >= g.kv_lens - size))


def _page_table(in_use: Tensor, pools: dict[str, int], random: Random) -> Tensor:
    ids = [*range(pools["cache"]), *range(SECOND_POOL, SECOND_POOL + pools.get("second", 0))]
    free, *taken = random.sample(ids, int(in_use.sum()) + 1)
    stale = random.choices([free, -1, pools["cache"], 2**31 - 1], k=in_use.numel())
    table = torch.tensor(stale).view(in_use.shape)
    table[in_use] = torch.tensor(taken, dtype=table.dtype)
    return table

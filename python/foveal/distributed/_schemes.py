"""One rank's part in each scheme."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from foveal._runtime._results import plain_dtype
from foveal.distributed._axis import Arrival, Axis
from foveal.distributed._local import Call, Keys, Partial, attend, merged

Scheme: TypeAlias = Callable[[Call, Tensor, Keys], Partial]

# A ring that merged into float32 at each step would move five times the bytes of a step's result. A ring that merged
# only at the end would hold a result for every rank.
MOST_PARTS = 8


def one_rank(call: Call, q: Tensor, keys: Keys) -> Partial:
    return attend(call, q, call.q_shards[0], keys, call.kv_shards)


def ring(axis: Axis, call: Call, q: Tensor, keys: Keys) -> Partial:
    """The queries stay. Each shard of keys moves on to the next rank while this one attends to it."""
    queries, shards = call.q_shards[axis.index], call.kv_shards
    parts: list[Partial] = []
    for step in range(axis.size):
        shard, is_last = shards[axis.index - step], step == axis.size - 1
        arrival = None if is_last else keys.moved(partial(axis.pass_on, count=len(shards[axis.index - step - 1])))
        if len(parts) == MOST_PARTS:
            parts = [merged(parts, torch.float32)]
        if not (parts and call.masks_all(queries, shard)):
            parts.append(attend(call, q, queries, keys, [shard], overlaps_transfer=not is_last))
        if arrival:
            keys = arrival()
    return merged(parts, plain_dtype(q))


def grid(column: Axis, row: Axis, call: Call, q: Tensor, keys: Keys) -> Partial:
    """A rank attends its row's queries to its column's keys. Each result then goes to the rank that owns the query."""
    q_shards = _groups(call.q_shards, row.size)[column.index]
    kv_shards = call.kv_shards[row.index :: row.size]
    queries = row.gather(q, _counts(q_shards))
    all_keys = keys.moved(partial(column.gather, counts=_counts(kv_shards)))
    result = attend(call, queries(), _joined(q_shards), all_keys(), kv_shards)
    outs, lses = _return_to_owners(row, result, _counts(q_shards))
    return merged([Partial(*part) for part in zip(outs.unbind(2), lses.unbind(2), strict=True)], plain_dtype(q))


def ulysses(axis: Axis, inner: Scheme, call: Call, q: Tensor, keys: Keys, with_lse: bool) -> list[Tensor]:
    """An all-to-all trades heads for tokens, so that to `inner` the axis is one rank with a longer shard."""
    wanted = 2 if with_lse else 1
    if axis.size == 1:
        return list(inner(call, q, keys)[:wanted])

    q_groups, kv_groups = (_groups(shards, axis.size) for shards in (call.q_shards, call.kv_shards))
    q_counts, kv_counts = (_counts(groups[call.rank // axis.size]) for groups in (q_groups, kv_groups))
    # With the least common multiple of KV heads, every rank's query heads fall into equal groups.
    heads = q.shape[2], *[math.lcm(keys.k.shape[2], axis.size)] * 2
    arrivals = [
        _spread_heads(axis, _repeat_heads(x, count), counts)
        for x, count, counts in zip((q, keys.k, keys.v), heads, (q_counts, kv_counts, kv_counts), strict=True)
    ]
    mask = None if keys.mask is None else axis.gather(keys.mask, kv_counts)()

    inner_call = replace(
        call,
        rank=call.rank // axis.size,
        q_shards=[_joined(group) for group in q_groups],
        kv_shards=[_joined(group) for group in kv_groups],
        scales=call.scales and tuple(map(partial(_own_scales, axis), call.scales, heads)),
    )
    q, k, v = (arrival() for arrival in arrivals)
    result = inner(inner_call, q, Keys(k, v, mask))
    return [x.flatten(2, 3) for x in _return_to_owners(axis, result[:wanted], q_counts)]


def _repeat_heads(x: Tensor, heads: int, dim: int = 2) -> Tensor:
    return x if x.shape[dim] == heads else x.repeat_interleave(heads // x.shape[dim], dim)


def _own_scales(axis: Axis, scales: Tensor | None, heads: int) -> Tensor | None:
    return None if scales is None else _repeat_heads(scales, heads, dim=1).chunk(axis.size, 1)[axis.index]


def _spread_heads(axis: Axis, x: Tensor, counts: Sequence[int]) -> Arrival:
    """From this rank's tokens of all heads to all the axis's tokens of this rank's heads."""
    by_rank = torch.unflatten(x, 2, (axis.size, x.shape[2] // axis.size)).permute(2, 1, 0, 3, 4)
    return axis.exchange(by_rank.flatten(0, 1).transpose(0, 1), [x.shape[1]] * axis.size, counts)


def _return_to_owners(axis: Axis, results: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    """From [B, the axis's tokens, ...] to [B, this rank's tokens, the rank that sent it, ...]."""
    mine = counts[axis.index]
    arrivals = [axis.exchange(x, counts, [mine] * axis.size) for x in results]
    return [torch.unflatten(arrival(), 1, (axis.size, mine)).transpose(1, 2) for arrival in arrivals]


def _groups(shards: Sequence[range], size: int) -> list[Sequence[range]]:
    return [shards[first : first + size] for first in range(0, len(shards), size)]


def _joined(shards: Sequence[range]) -> range:
    return range(shards[0].start, shards[-1].stop)


def _counts(shards: Sequence[range]) -> list[int]:
    return [len(shard) for shard in shards]

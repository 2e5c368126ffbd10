"""What one rank computes: a shard of the queries against the shards of keys that it holds at present."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._api._attention import attention, merge
from foveal._runtime._results import plain_dtype
from foveal.distributed._axis import Arrival, new_tokens


class Keys(NamedTuple):
    """The tensors that are sent together."""

    k: Tensor
    v: Tensor
    mask: Tensor | None  # [B, S]

    def moved(self, start: Callable[[Tensor], Arrival]) -> Callable[[], "Keys"]:
        k, v, mask = start(self.k), start(self.v), None if self.mask is None else start(self.mask)
        return lambda: Keys(k(), v(), mask and mask())


class Partial(NamedTuple):
    out: Tensor
    lse: Tensor  # [B, S, H], since collectives split the second axis


@dataclass(frozen=True)
class Call:
    """What a rank knows of the whole call."""

    rank: int
    q_shards: Sequence[range]  # each rank's tokens
    kv_shards: Sequence[range]
    diagonal: int | None  # if causal, query i sees the keys up to i + diagonal
    scales: Any  # of 8-bit q, k and v, each [B, heads]; or None
    options: dict[str, Any]  # those of `attention` that depend on neither tokens nor heads

    def masks_all(self, queries: range, keys: range) -> bool:
        return self.diagonal is not None and keys.start >= queries.stop + self.diagonal


def attend(
    call: Call, q: Tensor, queries: range, keys: Keys, shards: Sequence[range], overlaps_transfer: bool = False
) -> Partial:
    """`keys` is the concatenation of these shards, in ascending order.

    A concurrent transfer occupies some SMs, and would delay the tiles that a static schedule gives them. So with
    `overlaps_transfer` the lengths are passed in GPU memory, which selects the dynamic tile scheduler.
    """
    result = new_partial(q, (*q.shape[:3], keys.v.shape[3]), plain_dtype(q))
    mask = None if keys.mask is None else keys.mask.contiguous()[:, None, None]
    for rows, count, band in _bands(queries, shards, call.diagonal):
        attention(
            q[:, rows],
            keys.k[:, :count],
            keys.v[:, :count],
            mask=None if mask is None else mask[..., :count],
            kv_lengths=q.new_full(q.shape[:1], count, dtype=torch.int32) if overlaps_transfer else None,
            qkv_scales=call.scales,
            return_lse=True,
            out=(result.out[:, rows], result.lse[:, rows].mT),
            **band,
            **call.options,
        )
    return result


def _bands(queries: range, shards: Sequence[range], diagonal: int | None) -> list[tuple[slice, int, dict[str, Any]]]:
    """Splits the queries into calls: (rows, how many leading keys they see, the mask's options).

    The causal diagonal jumps at each gap between shards, so a new call starts at each row where it enters a shard.
    """
    if diagonal is None:
        return [(slice(None), sum(map(len, shards)), {})]
    entries = [min(max(shard.start - diagonal - queries.start, 0), len(queries)) for shard in shards[1:]]
    bands, before = [], 0
    for shard, first, end in zip(shards, [0, *entries], [*entries, len(queries)], strict=True):
        reach = max(queries.start + end + diagonal - shard.start, 0)  # of the last row into the shard, or past its end
        overshoot = max(reach - len(shard), 0)
        band: dict[str, Any] = {"window": (None, overshoot)} if overshoot else {"causal": True}
        if first < end:
            is_full = overshoot >= end - first - 1
            bands.append((slice(first, end), before + reach - overshoot, {} if is_full else band))
        before += len(shard)
    return bands


def new_partial(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Partial:
    return Partial(new_tokens(like, shape, dtype), new_tokens(like, shape[:3], torch.float32))


def merged(parts: Sequence[Partial], dtype: torch.dtype) -> Partial:
    first = parts[0].out
    if len(parts) == 1 and first.dtype == dtype:
        return parts[0]
    result = new_partial(first, first.shape, dtype)
    merge([part.out for part in parts], [part.lse.mT for part in parts], out=(result.out, result.lse.mT))
    return result

"""What one rank computes: a run of the queries against the runs of keys that it holds for the moment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._api._attention import attention, merge
from foveal._runtime._results import plain_dtype
from foveal.distributed._axis import Arrival, new_tokens


class Keys(NamedTuple):
    """What travels together."""

    k: Tensor
    v: Tensor
    mask: Tensor | None  # [B, S]

    def moved(self, start: Callable[[Tensor], Arrival]) -> Callable[[], "Keys"]:
        k, v, mask = start(self.k), start(self.v), None if self.mask is None else start(self.mask)
        return lambda: Keys(k(), v(), mask and mask())


class Partial(NamedTuple):
    out: Tensor
    lse: Tensor  # [B, S, H], since tokens travel along the second axis


@dataclass(frozen=True)
class Call:
    """What a rank knows of the whole call."""

    rank: int
    q_runs: Sequence[range]  # each rank's tokens
    kv_runs: Sequence[range]
    diagonal: int | None  # if causal, query i sees the keys up to i + diagonal
    scales: Any  # of 8-bit q, k and v, each [B, heads]; or None
    options: dict[str, Any]  # those of `attention` that depend on neither tokens nor heads

    def hides(self, queries: range, keys: range) -> bool:
        return self.diagonal is not None and keys.start >= queries.stop + self.diagonal


def attend(
    call: Call, q: Tensor, queries: range, keys: Keys, runs: Sequence[range], is_shared: bool = False
) -> Partial:
    """`keys` holds these rising runs of the sequence, joined.

    If the GPU `is_shared` with a transfer, that holds some SMs, and tiles dealt to them in advance would wait for it.
    Given lengths in its memory, a kernel draws its tiles from a queue instead, so the other SMs take them over.
    """
    result = new_partial(q, (*q.shape[:3], keys.v.shape[3]), plain_dtype(q))
    mask = None if keys.mask is None else keys.mask.contiguous()[:, None, None]
    for rows, count, band in _bands(queries, runs, call.diagonal):
        attention(
            q[:, rows],
            keys.k[:, :count],
            keys.v[:, :count],
            mask=None if mask is None else mask[..., :count],
            kv_lengths=q.new_full(q.shape[:1], count, dtype=torch.int32) if is_shared else None,
            qkv_scales=call.scales,
            return_lse=True,
            out=(result.out[:, rows], result.lse[:, rows].mT),
            **band,
            **call.options,
        )
    return result


def _bands(queries: range, runs: Sequence[range], diagonal: int | None) -> list[tuple[slice, int, dict[str, Any]]]:
    """Cuts the rows into calls, each with its count of first keys and its mask. No call takes a key that none sees.

    The diagonal enters a run, leaves it, and may cross a gap to the next. From one entry to the next it is one band.
    """
    if diagonal is None:
        return [(slice(None), sum(map(len, runs)), {})]
    entries = [min(max(run.start - diagonal - queries.start, 0), len(queries)) for run in runs[1:]]
    bands, before = [], 0
    for run, first, end in zip(runs, [0, *entries], [*entries, len(queries)], strict=True):
        reach = max(queries.start + end + diagonal - run.start, 0)  # of the last row into the run, or past its end
        overshoot = max(reach - len(run), 0)
        band: dict[str, Any] = {"window": (None, overshoot)} if overshoot else {"causal": True}
        if first < end:
            is_full = overshoot >= end - first - 1
            bands.append((slice(first, end), before + reach - overshoot, {} if is_full else band))
        before += len(run)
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

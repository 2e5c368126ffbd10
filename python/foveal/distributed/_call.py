"""From the arguments of a call to one rank's part in it. Nothing here needs a process group."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from foveal._api._attention import Causal, Precision, explain
from foveal._api._options import Sol
from foveal._runtime import _torch
from foveal._runtime._arguments import Scale
from foveal._runtime._ops import without_gradient
from foveal._runtime._unusual import refuse_unreadable
from foveal.distributed import _schemes
from foveal.distributed._axis import Axis
from foveal.distributed._local import Call, Keys, Partial

_SCHEMES: tuple[Callable[..., Partial], ...] = _schemes.one_rank, _schemes.ring, _schemes.grid  # by their count of axes


def run(
    axes: Sequence[Axis],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: Causal = False,
    key_mask: Tensor | None = None,
    precision: Precision | None = None,
    sparsity: Sol | None = None,
    qkv_scales: tuple[Scale | None, Scale | None, Scale | None] | None = None,
    q_splits: Sequence[int] | None = None,
    kv_splits: Sequence[int] | None = None,
    return_lse: bool = False,
) -> Any:
    """The last axis is Ulysses'. One axis before it is a ring, and two are a grid."""
    *outer, last = axes
    options: dict[str, Any] = {"scale": scale, "precision": precision, "sparsity": sparsity}
    if sparsity is not None and outer:
        raise ValueError("sparsity chooses among all of a head's keys, which no rank of this scheme holds; use ulysses")
    _check_operands(q, k, v, key_mask, last.size)
    mask = None if key_mask is None else key_mask[:, None, None]
    explain(q, k, v, causal=causal, mask=mask, qkv_scales=qkv_scales, **options)  # refuses what `attention` would
    scales = qkv_scales and tuple(map(_scale_of_each_head, qkv_scales, (q, k, v)))

    rank = sum(axis.index * math.prod(a.size for a in axes[n + 1 :]) for n, axis in enumerate(axes))
    if q_splits is not None:
        kv_splits = q_splits if kv_splits is None else kv_splits
        ranks = math.prod(axis.size for axis in axes)
        _check_splits("q_splits", q_splits, ranks, rank, q)
        _check_splits("kv_splits", kv_splits, ranks, rank, k)
    elif kv_splits is not None:
        raise ValueError("kv_splits is given without q_splits; pass both, or neither")
    else:
        common = {"causal": causal, "key_mask": getattr(key_mask, "dtype", None), "return_lse": return_lse, **options}
        keep = getattr(sparsity, "keep", None)
        common["sparsity"] = sparsity and (sparsity.tau, None if keep is None else keep.tolist())
        common["qkv_scales"] = scales and [None if x is None else x.tolist() for x in scales]  # scales are never sent
        q_splits, kv_splits = _gather_splits(axes, q, v, common)

    call = Call(
        rank=rank,
        q_shards=_shards(q_splits),
        kv_shards=_shards(kv_splits),
        diagonal=None if not causal else 0 if causal == "top_left" else sum(kv_splits) - sum(q_splits),
        scales=scales,
        options=options,
    )
    inner = partial(_SCHEMES[len(outer)], *outer)

    def results() -> tuple[Tensor, Tensor]:
        out, *lse = _schemes.ulysses(last, inner, call, q, Keys(k, v, key_mask), return_lse)
        return out.contiguous(), lse[0].mT.contiguous() if lse else out.new_empty(0)

    # A collective detaches its result from autograd, so a backward pass would not raise as it must.
    out, lse = without_gradient(results, (q, k, v, key_mask))
    return (out, lse) if return_lse else out


def _check_operands(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, head_ranks: int) -> None:
    refuse_unreadable({"q": q, "k": k, "v": v, "key_mask": key_mask})
    for name, x in ("q", q), ("k", k), ("v", v):
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [B, this rank's tokens, heads, channels]")
    if q.shape[2] % head_ranks != 0:
        raise ValueError(
            f"q has {q.shape[2]} heads, which {head_ranks} ranks of Ulysses cannot share equally; "
            "give Ulysses a divisor of the heads, and the other ranks to ring or attention2d"
        )
    if key_mask is not None and key_mask.shape != k.shape[:2]:
        raise ValueError(
            f"key_mask has shape {list(key_mask.shape)}; it covers this rank's keys, so it must be {list(k.shape[:2])}"
        )


def _check_splits(name: str, splits: Sequence[int], ranks: int, rank: int, x: Tensor) -> None:
    if not isinstance(splits, (list, tuple)) or not all(isinstance(count, int) for count in splits):
        raise TypeError(f"{name} is {splits!r}; pass a list of ints")
    if len(splits) != ranks or min(splits) < 0:
        raise ValueError(f"{name} is {splits}; pass a count of tokens for each of the mesh's {ranks} ranks")
    if splits[rank] != x.shape[1]:
        raise ValueError(f"{name}[{rank}] is {splits[rank]}, but rank {rank} holds {x.shape[1]} such tokens")


def _gather_splits(axes: Sequence[Axis], q: Tensor, v: Tensor, common: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Also gathers a checksum of each rank's arguments, so that all ranks raise if their calls differ."""
    common = {"B": q.shape[0], "H, D": tuple(q.shape[2:]), "Hkv, Dv": tuple(v.shape[2:]), "dtype": q.dtype, **common}
    table = torch.tensor([[[q.shape[1], v.shape[1], zlib.crc32(repr(common).encode())]]], device=q.device)
    for axis in reversed(axes):
        table = axis.gather(table, [table.shape[1]] * axis.size)()
    q_splits, kv_splits, digests = table[0].T.tolist()
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise ValueError(f"ranks 0 and {others[0]} make different calls; all must agree on these, here {common}")
    return q_splits, kv_splits


def _shards(splits: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(splits, initial=0))]


def _scale_of_each_head(scale: Scale | None, x: Tensor) -> Tensor | None:
    tensor = _torch.as_scale(scale, x)
    if tensor is not None and tensor.ndim > 0 and 1 < tensor.shape[-1] < x.shape[2]:  # q's, for each KV head
        tensor = tensor.repeat_interleave(x.shape[2] // tensor.shape[-1], -1)
    return None if tensor is None else tensor.expand(x.shape[0], x.shape[2])

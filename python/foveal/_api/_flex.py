"""Takes FlexAttention's BlockMask as a mask, and keeps its conversion for as long as nothing in it changes."""

import math
from collections.abc import MutableMapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from foveal._api._block_mask import convert
from foveal._api._mask_trace import MaskTrace
from foveal._runtime._arguments import Array
from foveal._runtime._launch import is_capturing


class _Conversion(NamedTuple):
    settings: tuple[Any, ...]
    tensors: list[Tensor]  # copies, since torch counts no edit in inference mode, through .data or by a CUDA graph
    options: dict[str, Any]


_conversions: WeakKeyDictionary[BlockMask, _Conversion] = WeakKeyDictionary()


def options_of(
    mask: BlockMask, batch: int, heads: int, conversions: MutableMapping[BlockMask, _Conversion]
) -> dict[str, Any]:
    """The keywords that stand for the mask, in a call of `batch` sequences and `heads` query heads."""
    if any(size not in (1, wanted) for size, wanted in zip(mask.shape[-3::-1], (heads, batch), strict=False)):
        raise ValueError(f"mask has shape {list(mask.shape)}; it must broadcast to [B = {batch}, H = {heads}, Sq, Sk]")
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    device = mask.kv_indices.device
    if torch.compiler.is_exporting() or (device.type == "cuda" and is_capturing(device.index)):
        raise ValueError(
            "mask is a BlockMask, whose values a captured or exported call cannot read; "
            "pass the keywords of an earlier foveal.convert_block_mask"
        )

    with torch.no_grad():
        trace = MaskTrace(mask.mask_mod, device)
        sizes = batch if trace.reads_batch else 1, heads if trace.reads_head else 1
        tensors = [x for x in (*lists, *trace.captured) if x is not None]
        kinds = [(x.dtype, x.device) for x in tensors]
        settings = tuple(mask.seq_lengths), tuple(mask.BLOCK_SIZE), sizes, trace.steps, kinds
        last = conversions.get(mask)
        if last is None or last.settings != settings or not all(map(torch.equal, last.tensors, tensors)):
            last = conversions[mask] = _Conversion(settings, [x.clone() for x in tensors], convert(mask, *sizes))
    # The core knows the lengths of a block map only in whole blocks.
    return last.options | {"max_q_len": mask.seq_lengths[0], "max_kv_len": mask.seq_lengths[1]}


def _replace_mask(given: dict[str, Any], q: Array, k: Array, has_cache: bool) -> dict[str, Any]:
    """A call's keywords, with those that stand for its BlockMask in place of "mask"."""
    given = {name: value for name, value in given.items() if value is not None}
    mask = given.pop("mask")
    if clashes := sorted(given.keys() & {"block_map", "bit_mask"}):
        raise ValueError(f"{clashes[0]} is given with a BlockMask, which takes its place; put both in the BlockMask")
    is_packed = "q_offsets" in given
    shape = np.shape(q)
    if len(shape) != (3 if is_packed else 4):
        raise ValueError(f"q has shape {list(shape)}; it must be [B, S, H, D], or [T, H, D] with q_offsets")
    if not is_packed and "q_lengths" not in given:
        _check_length(mask, 0, "q", q)
    if not (is_packed or has_cache or "kv_lengths" in given):
        _check_length(mask, 1, "k", k)

    batch = max(math.prod(np.shape(given["q_offsets"])) - 1, 0) if is_packed else shape[0]
    options = options_of(mask, batch, shape[-2], _conversions)
    for name in given.keys() & options.keys():
        options[name] = min(given[name], options[name])
    return given | options


replace_mask = torch.compiler.disable(_replace_mask, reason="For one graph, use foveal.convert_block_mask.")


def _check_length(mask: BlockMask, axis: int, name: str, operand: Array) -> None:
    if getattr(operand, "ndim", None) == 4 and operand.shape[1] != mask.seq_lengths[axis]:
        raise ValueError(
            f"mask has the seq_lengths {tuple(mask.seq_lengths)}, but {name} has {operand.shape[1]} tokens; "
            f"make a BlockMask of the call's lengths, and pass {name} as [B, S, heads, channels]"
        )

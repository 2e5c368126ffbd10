"""Turns FlexAttention's BlockMask into a block map of its listed blocks and a bit mask of its partial ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask

from foveal._api._formats import pack_bits
from foveal._api._options import BitMask, BlockMap

_WORD = 32
_SCORES_AT_ONCE = 2**21  # each temporary of a mask_mod has up to 8 bytes for a score


def convert(mask: BlockMask, batch: int, heads: int) -> dict[str, Any]:
    """`batch` and `heads` count the values of b and h for mask_mod. Either may be 1 if mask_mod does not read it."""
    q_len, kv_len = mask.seq_lengths
    rows, keys = (max(min(size, length), 1) for size, length in zip(mask.BLOCK_SIZE, mask.seq_lengths, strict=True))
    blocks = -(-q_len // rows), -(-kv_len // keys)
    partial = listed = _count_blocks(mask.kv_num_blocks, mask.kv_indices, "kv", blocks)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        listed = partial + _count_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, "full_kv", blocks)
    if (listed > 1).any():
        raise ValueError("mask lists a block twice, whose keys FlexAttention would count twice; list each once")

    options: dict[str, Any] = {"block_map": BlockMap(listed > 0, rows=rows, keys=keys)}
    partial = (partial > 0).expand(torch.broadcast_shapes(partial.shape, (batch, heads, 1, 1)))
    # Each way out reads a value back last, so the tensors are ready for calls on any stream.
    if partial.any() and mask.mask_mod is not noop_mask and (words := _words(mask, partial, rows, keys)) is not None:
        options["bit_mask"] = BitMask(words)
    return options


def _count_blocks(counts: Tensor, indices: Tensor, name: str, blocks: tuple[int, int]) -> Tensor:
    """How often the lists name each block, as [B or 1, H or 1, *blocks]."""
    if indices.ndim > 4 or indices.shape[:-1] != counts.shape or counts.shape[-1] != blocks[0]:
        raise ValueError(
            f"mask.{name}_num_blocks has shape {list(counts.shape)} and mask.{name}_indices {list(indices.shape)}; "
            f"for its seq_lengths and BLOCK_SIZE they must be [B, H, {blocks[0]}] and [B, H, {blocks[0]}, n]"
        )
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = torch.where(is_listed, indices, 0).long()
    if ((counts < 0) | (counts > indices.shape[-1])).any() or (
        is_listed & ((columns < 0) | (columns >= blocks[1]))
    ).any():
        raise ValueError(
            f"mask.{name}_num_blocks or mask.{name}_indices is out of range; "
            f"a list has up to {indices.shape[-1]} entries, each from 0 to {blocks[1] - 1}"
        )
    found = counts.new_zeros((*counts.shape, max(blocks[1], 1)), dtype=torch.int32)
    return found.scatter_add_(-1, columns, is_listed.int())[(None,) * (4 - indices.ndim)][..., : blocks[1]]


def _words(mask: BlockMask, partial: Tensor, rows: int, keys: int) -> Tensor | None:
    """Clears the bits that mask_mod hides in the partial blocks. None if it hides none.

    mask_mod runs only on strips of `rows` queries by one word of keys that meet such a block.
    """
    q_len, kv_len = mask.seq_lengths
    device = partial.device
    first_keys = torch.arange(0, kv_len, _WORD, device=device)
    last_keys = (first_keys + _WORD - 1).clamp(max=kv_len - 1)
    before = torch.nn.functional.pad(partial.cumsum(-1, dtype=torch.int32), (1, 0))
    strips = (before[..., last_keys // keys + 1] > before[..., first_keys // keys]).nonzero()

    words = torch.full((*partial.shape[:2], q_len, len(first_keys)), -1, dtype=torch.int32, device=device)
    hides_any = torch.zeros((), dtype=torch.bool, device=device)
    for some in strips.split(max(_SCORES_AT_ONCE // (rows * _WORD), 1)):
        b, h, block, word = some[..., None].unbind(1)
        # A ragged end repeats its last token, so that mask_mod gets no index beyond the lengths.
        i = (block * rows + torch.arange(rows, device=device)).clamp(max=q_len - 1)
        j = (word * _WORD + torch.arange(_WORD, device=device)).clamp(max=kv_len - 1)
        bits = pack_bits(_evaluate(mask, b[:, 0], h[:, 0], i, j) | ~partial[b, h, block, j // keys][:, None])[..., 0]
        words[b, h, i, word] = bits
        hides_any |= (bits != -1).any()
    return words if hides_any else None


def _evaluate(mask: BlockMask, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """mask_mod on each of N strips, as [N, rows, keys]. b and h are [N], i is [N, rows] and j is [N, keys]."""

    def on_strip(n: Tensor, _: Tensor, row: Tensor, key: Tensor) -> Tensor:
        index = torch.ops.aten.index  # under create_mask, each use of brackets takes milliseconds
        return mask.mask_mod(index(b, [n]), index(h, [n]), index(i, [n, row]), index(j, [n, key]))

    shown = create_mask(on_strip, len(b), 1, i.shape[1], j.shape[1], b.device)
    if shown.dtype != torch.bool or shown.ndim != 4:
        raise TypeError(f"mask.mask_mod returns {shown.dtype} {list(shown.shape[4:])}; it must return one bool")
    return shown[:, 0]

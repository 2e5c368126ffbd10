"""Bool masks, packed into the int32 words that calls take. Bits that stand for no key are set."""

import torch
from torch import Tensor
from torch.nn.functional import pad

SEQUENCE_ROWS, ROW_KEYS = 128, 256  # TensorRT-LLM pads to multiples of these


def in_rows(bits: Tensor) -> Tensor:
    """Entry j of the last axis becomes bit j % 32 of word j // 32."""
    bits = pad(bits, (0, -bits.shape[-1] % 32), value=True).unflatten(-1, (-1, 32))
    return (bits.long() << torch.arange(32, device=bits.device)).sum(-1).int()


def in_fragments(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    """TensorRT-LLM's packed mask of one [rows, Sk] mask for each sequence, and the first row of each."""
    padded = [pad(x, (0, -x.shape[1] % ROW_KEYS, 0, -x.shape[0] % SEQUENCE_ROWS), value=True) for x in sequences]
    bits = torch.cat(padded)
    rows, keys = bits.shape
    # A row is (block, warp, half, quad), and a key (block, column, thread, odd).
    bits = bits.view(rows // 64, 4, 2, 8, keys // 64, 8, 4, 2).permute(0, 4, 1, 3, 6, 5, 2, 7)
    return in_rows(bits.reshape(rows, keys)), torch.tensor([0, *map(len, padded[:-1])]).cumsum(0)

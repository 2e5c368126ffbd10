"""The packed mask of TensorRT-LLM. Bits that stand for no key are set."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal._api._formats import pack_bits

SEQUENCE_ROWS, ROW_KEYS = 128, 256  # TensorRT-LLM pads to multiples of these


def in_fragments(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    """TensorRT-LLM's packed mask of one [rows, Sk] mask for each sequence, and the first row of each."""
    padded = [pad(x, (0, -x.shape[1] % ROW_KEYS, 0, -x.shape[0] % SEQUENCE_ROWS), value=True) for x in sequences]
    bits = torch.cat(padded)
    rows, keys = bits.shape
    # A row is (block, warp, half, quad), and a key (block, column, thread, odd).
    bits = bits.view(rows // 64, 4, 2, 8, keys // 64, 8, 4, 2).permute(0, 4, 1, 3, 6, 5, 2, 7)
    return pack_bits(bits.reshape(rows, keys)), torch.tensor([0, *map(len, padded[:-1])]).cumsum(0)

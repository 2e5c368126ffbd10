"""The formats of 8 bits, 4 bits and 1, in plain PyTorch operations."""

import math

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
NVFP4_BLOCK = 16
RECORD_BYTES = 656, 584

_E2M1_VALUES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def pack_bits(bits: Tensor) -> Tensor:
    """Entry j of the last axis becomes bit j % 32 of int32 word j // 32. Spare bits are set."""
    bits = torch.nn.functional.pad(bits, (0, -bits.shape[-1] % 32), value=True).unflatten(-1, (-1, 32))
    return (bits.long() << torch.arange(32, device=bits.device)).sum(-1).int()


def decode_nvfp4(pairs: Tensor, block_scales: Tensor) -> Tensor:
    """The float64 values of NVFP4 rows, from their bytes and those of their block scales."""
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2).long()
    sizes = torch.tensor(_E2M1_VALUES, dtype=torch.float64, device=pairs.device)
    return torch.cat([sizes, -sizes])[codes] * block_scales.view(E4M3).double().repeat_interleave(NVFP4_BLOCK, -1)


def decode_records(pages: Tensor) -> Tensor:
    """The float64 values of whole pages of DeepSeek's records, from their bytes."""
    if pages.shape[-1] == 656:
        codes, scales, tail = pages[..., :512], pages[..., 512:528].view(torch.float32), pages[..., 528:]
    else:
        count, size = pages.shape[:2]
        rows, exponents = (x.reshape(count, size, 1, -1) for x in pages.flatten(1).split([576 * size, 8 * size], 1))
        codes, scales, tail = rows[..., :448], exponents[..., :7].view(torch.float8_e8m0fnu).float(), rows[..., 448:]
    coded = codes.view(E4M3).double() * scales.repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)
    return torch.cat([coded, tail.view(torch.bfloat16).double()], -1)


def nearest_to_e4m3(codes: Tensor, exact: Tensor) -> Tensor:
    """Of all numbers that round to these bytes, those nearest to `exact`."""
    values = torch.arange(127, dtype=torch.uint8).view(E4M3).double()  # code 127 is NaN
    return torch.where(codes % 128 == 127, math.nan, _nearest(codes, exact, values, sign=128))


def nearest_to_nvfp4(pairs: Tensor, block_scales: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the codes of NVFP4, and how far the largest magnitude of each block is from one with its scale."""
    codes = torch.stack([pairs % 16, pairs // 16], -1).view(*block_scales.shape, NVFP4_BLOCK)
    blocks, scales = exact.reshape(codes.shape), block_scales.view(E4M3).double()[..., None]
    largest = blocks.abs().amax(-1)
    nearest = scales * _nearest(codes, blocks / scales, torch.tensor(_E2M1_VALUES, dtype=torch.float64), sign=8)
    nearest = torch.where(scales == 0, torch.where(codes == 0, blocks, math.nan), nearest)
    return nearest.flatten(-2), (6 * nearest_to_e4m3(block_scales, largest / 6) - largest).abs()


def _nearest(codes: Tensor, exact: Tensor, values: Tensor, sign: int) -> Tensor:
    """`values` are the magnitudes that the codes stand for. A zero of either sign stands for small numbers of both."""
    between = (values[:-1] + values[1:]) / 2
    edges = torch.cat([-between[:1], between, torch.tensor([math.inf])]).to(exact.device)
    index, signs = (codes % sign).long().clamp(max=len(between)), torch.where(codes < sign, 1, -1)
    return signs * (signs * exact).clamp(edges[index], edges[index + 1])


def swizzled(tokens: int, blocks: int) -> tuple[Tensor, tuple[int, int]]:
    """The byte of each token's and block's scale in an NVFP4 result, and the shape of the tensor of scales."""
    rows, columns = math.ceil(tokens / 128), math.ceil(blocks / 4)
    tiles = torch.arange(rows * columns * 512).view(rows, columns, 32, 4, 4)
    shape = 128 * rows, 4 * columns
    return tiles.permute(0, 3, 2, 1, 4).reshape(shape)[:tokens, :blocks], shape

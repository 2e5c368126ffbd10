"""Quantises to 8 or 4 bits and back, as the contract defines it."""

import torch
from torch import Tensor

from foveal._api._formats import E4M3, NVFP4_BLOCK, decode_nvfp4

NVFP4 = torch.float4_e2m1fn_x2
_EDGES = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5  # between the values of E2M1
LARGEST = {E4M3: 448, torch.float8_e5m2: 57344, torch.int8: 127, NVFP4: 6 * 448}


def unscaled(x: Tensor, scale: Tensor | None) -> Tensor:
    """[B, S, H, D] over a scale that broadcasts to [B, H]."""
    return x.float() if scale is None else x.float() * (1 / scale)[:, None, :, None]


def encode(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The codes as float32 numbers, each times its block's scale if it has one."""
    x, top = unscaled(x, scale), LARGEST[dtype]
    if dtype == NVFP4:
        return decode_nvfp4(*to_nvfp4(x)).float()
    return x.clamp(-128, top).round() if dtype == torch.int8 else x.clamp(-top, top).to(dtype).float()


def to_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of the codes, and of the block scales."""
    blocks = x.unflatten(-1, (-1, NVFP4_BLOCK))
    block_scales = (blocks.abs().amax(-1) * (1 / 6)).clamp(max=448).to(E4M3)
    divisors = block_scales.double()[..., None]
    sizes = (blocks / divisors).abs()
    codes = sum(sizes >= edge if up else sizes > edge for edge, up in zip(_EDGES, [False, True] * 4, strict=False))
    codes = torch.where(divisors > 0, codes + 8 * blocks.signbit(), 0).flatten(-2).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2], block_scales.view(torch.uint8)


def decode(codes: Tensor, scale: Tensor | None) -> Tensor:
    return codes.double() if scale is None else codes.double() * scale[:, None, :, None]

"""Quantises to 8 bits and back, as the contract defines it."""

import torch
from torch import Tensor

from foveal._api._formats import E4M3

LARGEST = {E4M3: 448, torch.int8: 127}


def encode(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The codes of [B, S, H, D] under a scale that broadcasts to [B, H], as float32 numbers."""
    x = x.float() if scale is None else x.float() * (1 / scale)[:, None, :, None]
    return x.clamp(-448, 448).to(E4M3).float() if dtype == E4M3 else x.clamp(-128, 127).round()


def decode(codes: Tensor, scale: Tensor | None) -> Tensor:
    return codes.double() if scale is None else codes.double() * scale[:, None, :, None]

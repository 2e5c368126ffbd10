"""Recognises an RMS norm by its results, and gives the kernel its weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal._api._options import QKNorm
from foveal.transformers import _stock
from foveal.transformers._twins import twin


@dataclass(frozen=True)
class Norm:
    """A module that computes (offset + weight) * x / sqrt(mean(x^2) + epsilon) along the last axis."""

    module: Any
    channels: int
    offset: float
    epsilon: float
    heads: int | None = None  # if that axis holds all of a token's heads

    def weight(self, device: torch.device) -> Tensor:
        """Read anew at each step, since an edit through `.data` leaves no trace."""
        weight: Tensor | None = self.module._parameters.get("weight")
        return torch.zeros(self.channels, device=device) if weight is None else weight


def recognise(module: Any, like: Tensor) -> Norm | None:
    """Tries the module on inputs like this one, in float32 and with random weights, which no special values fool."""
    if not isinstance(module, torch.nn.Module) or module._modules or module._buffers or not _stock.is_untouched(module):
        return None
    channels = like.shape[-1]
    shapes = {name: x.shape for name, x in module._parameters.items() if x is not None}
    if shapes not in ({}, {"weight": (channels,)}) or type(vars(module).get("weight")) is Tensor:
        return None

    random = torch.Generator().manual_seed(0)
    weight = torch.randn(channels, generator=random, device="cpu") * bool(shapes)
    x = torch.randn(2, 3, *like.shape[2:], generator=random, device="cpu")
    x *= torch.logspace(-5, 5, 6, device="cpu").view(2, 3, *[1] * (like.ndim - 2))  # on both sides of any epsilon
    try:
        y = twin(module, **({"weight": weight} if shapes else {})).forward(x)
    except (RuntimeError, TypeError):
        return None
    for epsilon in (value for value in vars(module).values() if type(value) is float and value > 0):
        normal = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        for offset in 0.0, 1.0:
            if type(y) is Tensor and y.shape == x.shape and torch.allclose(y, (offset + weight) * normal, 1e-5, 1e-7):
                return Norm(module, channels, offset, epsilon)
    return None


def options_of(layers: list[tuple[Norm, ...] | None], device: torch.device) -> list[QKNorm | None]:
    """For the norms of q, k and perhaps v of each layer. All weights of one offset become float32 in one batch."""
    norms = [norm for layer in layers if layer is not None for norm in layer]
    weights = {}
    for offset in {norm.offset for norm in norms}:
        group = [norm for norm in norms if norm.offset == offset]
        given = [norm.module._parameters.get("weight") for norm in group]
        if any(x is None for x in given):  # one fill serves all that have no weights
            zeros = torch.zeros(max([norm.channels for norm in group]), device=device)
            given = [zeros[: norm.channels] if x is None else x for x, norm in zip(given, group, strict=True)]
        joined = torch.cat(given).detach().float()
        parts = (joined + offset if offset else joined).split([norm.channels for norm in group])
        weights[offset] = iter(parts)

    def option(layer: tuple[Norm, ...]) -> QKNorm:
        q, k, *v = [_by_head(next(weights[norm.offset]), norm) for norm in layer]
        return QKNorm(q, k, v=v[0] if v else None, epsilon=layer[0].epsilon, across_heads=layer[0].heads is not None)

    return [None if layer is None else option(layer) for layer in layers]


def _by_head(weight: Tensor, norm: Norm) -> Tensor:
    return weight if norm.heads is None else weight.view(norm.heads, -1)

"""Recognises RoPE by its results, and turns a model's cosines and sines into the kernel's table."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from foveal._api._rope import Rope, Style
from foveal.transformers._trace import Event, tensors_of
from foveal.transformers._twins import twin

# How a model lays out the angles of n pairs: each once, as two equal halves, or each twice in a row.
_Layout = Literal["once", "halves", "twice"]
_LAYOUTS: tuple[_Layout, ...] = ("halves", "twice", "once")
_STYLES: tuple[Style, ...] = ("neox", "gptj")


@dataclass(frozen=True)
class Rotation:
    """What a function does that takes one or two operands, and then a cosine and a sine, or one complex tensor."""

    layout: _Layout
    style: Style
    first_channel: int

    def rope(self, angles: Sequence[Tensor]) -> Rope:
        """A table for each sequence, with a row for each new token."""
        table = torch.stack([_once(x, self.layout) for x in _cos_and_sin(angles)], -1).detach().float()
        return Rope(table[0] if len(table) == 1 else table, style=self.style, first_channel=self.first_channel)


def recognise(call: Event, source: Event, token_axis: int) -> Rotation | None:
    """Tries the function of `call` on random operands and angles. `source` is the module that made its angles."""
    count, given = len(call.outputs), source.outputs
    operands, angles, rest = call.args[:count], call.args[count : count + len(given)], call.args[count + len(given) :]
    if list(map(id, angles)) != list(map(id, given)) or tensors_of(rest, call.keywords):
        return None
    is_complex = given[0].is_complex()
    if len(given) != (1 if is_complex else 2) or any(x.ndim != 3 or x.shape != given[0].shape for x in given):
        return None

    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=random, device="cpu")

    def turns(rotation: Rotation, pairs: int) -> bool:
        cos, sin = draw(2, 2, 3, pairs)
        shape = (2, 3, -1) if token_axis == 1 else (2, -1, 3)
        xs = [draw(6 * x.shape[3 - token_axis], x.shape[3]).unflatten(0, shape) for x in operands]
        spread = [_spread(x, rotation.layout) for x in (cos, sin)]
        ys = call.callee(*xs, *([torch.complex(*spread)] if is_complex else spread), *rest, **call.keywords)
        cos, sin = (x.unsqueeze(3 - token_axis) for x in (cos, sin))
        expected = [_turned(x, cos, sin, rotation) for x in xs]
        return all(torch.allclose(a, b, 1e-5, 1e-5) for a, b in zip(tensors_of(ys), expected, strict=True))

    elsewhere = _attempt(_at_random_positions, source, random)
    for layout in _LAYOUTS if elsewhere else ():
        if all(torch.equal(_spread(_once(x, layout), layout), x) for x in elsewhere):
            pairs = _once(given[0], layout).shape[-1]
            for style, first in itertools.product(_STYLES, (0, operands[0].shape[-1] - 2 * pairs)):
                if first >= 0 and _attempt(turns, rotation := Rotation(layout, style, first), pairs):
                    return rotation
    return None


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """None if the model's code rejects the inputs that a hypothesis gives it."""
    try:
        return function(*args)
    except (RuntimeError, ValueError, IndexError):
        return None


def _at_random_positions(source: Event, random: torch.Generator) -> Sequence[Tensor]:
    """Text has one position on all axes of M-RoPE, which would hide a pair whose channels follow different axes."""

    def moved(x: Any) -> Any:
        is_position = isinstance(x, Tensor) and not x.is_floating_point()
        return torch.randint(1, 16, x.shape, generator=random, device="cpu").to(x) if is_position else x

    module = twin(source.callee, **{name: x.clone() for name, x in source.callee.named_buffers(recurse=False)})
    keywords = {name: moved(x) for name, x in source.keywords.items()}
    return _cos_and_sin(tensors_of(module.forward(*map(moved, source.args), **keywords)))


def _cos_and_sin(angles: Sequence[Tensor]) -> Sequence[Tensor]:
    return (angles[0].real, angles[0].imag) if angles[0].is_complex() else angles[:2]


def _once(x: Tensor, layout: _Layout) -> Tensor:
    return x if layout == "once" else x[..., ::2] if layout == "twice" else x[..., : x.shape[-1] // 2]


def _spread(x: Tensor, layout: _Layout) -> Tensor:
    return x if layout == "once" else x.repeat_interleave(2, -1) if layout == "twice" else torch.cat([x, x], -1)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> Tensor:
    out = x.clone()
    turned = out.narrow(-1, rotation.first_channel, 2 * cos.shape[-1])
    a, b = turned.chunk(2, -1) if rotation.style == "neox" else (turned[..., ::2], turned[..., 1::2])
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return out

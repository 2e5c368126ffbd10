"""The scales of an FP8 cache. No key or value can overflow at them, so they need no calibration and suit any prompt."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal.transformers import _norms, _stock
from foveal.transformers._norms import Norm
from foveal.transformers._trace import Event, Trace, is_same_view, memory_of, tensors_of

UNBOUNDED = "an FP8 cache takes its scales from plain weights, but"


@dataclass(frozen=True)
class Source:
    """Keys or values that are some channels of a norm's output, or of a projection of that output."""

    norm: Norm
    projection: torch.nn.Linear | None
    channels: Tensor  # [heads, dim]

    def bound(self) -> Tensor:
        """Before its weight, an RMS norm's n outputs have an L2 norm of sqrt(n), which bounds any projection.

        Usual values are some tens of times smaller, and cost no precision: E4M3's normal numbers span a factor of
        28,672.
        """
        gains = (self.norm.weight(self.channels.device).float() + self.norm.offset) * self.norm.channels**0.5
        largest: Tensor = gains.abs()
        if self.projection is not None:
            largest = (self.projection.weight * gains).norm(dim=1)
            if self.projection.bias is not None:
                largest += self.projection.bias.abs()
        return largest[self.channels].amax(1)


@dataclass(frozen=True)
class Bounds:
    k: Source
    v: Source
    rotary: Any  # the module that makes the cosines and sines for k, if k is rotated
    amplitudes: tuple[str, ...]  # the names of its factors on them, since torch 2.11 traces no walk over attributes

    def amplitude(self) -> float:
        """YaRN and LongRoPE scale the cosines and sines."""
        return max([abs(getattr(self.rotary, name)) for name in self.amplitudes], default=1.0)

    @torch.no_grad()
    def scales(self) -> dict[str, Tensor]:
        rope = 1.0 if self.rotary is None else 1.5 * self.amplitude()  # a rotation adds up to sqrt(2)
        bounds = {"k_scale": rope * self.k.bound(), "v_scale": self.v.bound()}
        return {name: (x / torch.finfo(torch.float8_e4m3fn).max).clamp(min=2**-60) for name, x in bounds.items()}


def _amplitudes(rotary: Any) -> dict[str, float]:
    return {name: abs(x) for name, x in getattr(rotary, "__dict__", {}).items() if name.endswith("attention_scaling")}


def bounds_of(trace: Trace, module: Any, k: Tensor, v: Tensor, angles: Event | None) -> Bounds | str:
    """Or why there are none. k and v are [B, heads, S, dim], and k is yet to be rotated by `angles`."""
    if _stock.has_pre_hooks(module):
        return f"{UNBOUNDED} a hook may change what its attention gets"
    if angles is not None:
        largest = max(float(x.abs().max()) for x in angles.outputs)
        if largest > 1.01 * max(_amplitudes(angles.callee).values(), default=1.0):
            return f"{UNBOUNDED} its {type(angles.callee).__name__} scales the keys by an unknown amount"
    keys, values = _source_of(trace, k), _source_of(trace, v)
    if keys is None or values is None:
        return (
            f"{UNBOUNDED} the {'values' if keys else 'keys'} of its {type(module).__name__} do not come straight from "
            "an RMS norm, or from a Linear after one, with none of them wrapped, quantised or hooked"
        )
    rotary = angles and angles.callee
    return Bounds(keys, values, rotary, tuple(_amplitudes(rotary)))


def _source_of(trace: Trace, x: Tensor) -> Source | None:
    event, projection = trace.maker_of(x), None
    if event is None or len(event.outputs) != 1:
        return None
    out = event.outputs[0]
    indices = torch.empty_like(out, dtype=torch.int64)  # each element's channel
    indices.copy_(torch.arange(out.shape[-1], device=out.device))
    if indices.stride() != out.stride() or memory_of(out) != out.data_ptr():
        return None
    if type(event.callee) is torch.nn.Linear and _stock.is_untouched(event.callee):
        projection, given = event.callee, tensors_of(event.args, event.keywords)[0]
        event = trace.maker_of(given)
        if event is None or not is_same_view(given, event.outputs[0]) or _is_quantised(projection):
            return None
    if (norm := _norms.recognise(event.callee, event.outputs[0])) is None:
        return None
    channels = indices.as_strided(x.shape, x.stride(), x.storage_offset())
    return Source(norm, projection, channels[0, :, 0].clone()) if (channels == channels[:1, :, :1]).all() else None


def _is_quantised(projection: torch.nn.Linear) -> bool:
    return type(projection.weight) is not torch.nn.Parameter


@torch.no_grad()
def weight_norms(layers: list[Bounds]) -> Tensor:
    """The L2 norm of each weight that the scales depend on. A version counter would miss an edit through `.data`."""
    modules = [x for bounds in layers for each in (bounds.k, bounds.v) for x in (each.norm.module, each.projection)]
    weights = [x for module in modules if module is not None for x in module._parameters.values() if x is not None]
    norms = torch.stack(torch._foreach_norm(weights, 2, torch.float32)) if weights else layers[0].k.channels[0, :0]
    return torch.nn.functional.pad(norms.float(), (0, 1), value=sum([bounds.amplitude() for bounds in layers]))

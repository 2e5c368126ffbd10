"""The scales of an FP8 cache. No key or value can overflow at them, so they need no calibration and suit any prompt."""

from typing import Any

import torch
from torch import Tensor

from foveal.transformers import _layers


def unsupported_reason(decoder: Any) -> str | None:
    """Why the weights do not bound the keys and values, if they do not."""
    reason = "an FP8 cache takes its scales from plain weights, but"
    for layer in _layers.layers_of(decoder):
        for module in _sources(layer):
            is_plain_projection = type(module) is torch.nn.Linear and _layers.is_untouched(module)
            if not (is_plain_projection or _layers.is_plain_norm(module)):
                return f"{reason} it has a {type(module).__name__} that is wrapped, quantised or hooked"
        if layer.self_attn._forward_pre_hooks or _layers.has_hooks(decoder.rotary_emb):
            return f"{reason} a hook may change what its attention gets"
    return None


def _sources(layer: Any) -> list[Any]:
    module = layer.self_attn
    return [layer.input_layernorm, module.k_norm if _layers.has_qk_norm(module) else module.k_proj, module.v_proj]


@torch.no_grad()
def scales_of(decoder: Any, layer: Any) -> dict[str, Tensor]:
    """Before its weight is applied, an RMS norm's n outputs have an L2 norm of sqrt(n), which bounds any projection.

    Usual values are some tens of times smaller, and cost no precision: E4M3's normal numbers span a factor of 28,672.
    """
    norm, keys, values = _sources(layer)
    gains, head_dim = norm.weight.float(), layer.self_attn.head_dim

    def bound(source: Any) -> Tensor:
        if not isinstance(source, torch.nn.Linear):
            largest: Tensor = source.weight.float().abs().amax(0, keepdim=True) * head_dim**0.5
            return largest
        channels: Tensor = (source.weight * gains).norm(dim=1) * len(gains) ** 0.5
        if source.bias is not None:
            channels += source.bias.abs()
        return channels.view(-1, head_dim).amax(1)

    rope = 1.5 * abs(decoder.rotary_emb.attention_scaling)  # a rotation adds up to sqrt(2), and YaRN scales it
    bounds = {"k_scale": rope * bound(keys), "v_scale": bound(values)}
    return {name: (each / torch.finfo(torch.float8_e4m3fn).max).clamp(min=2**-60) for name, each in bounds.items()}


@torch.no_grad()
def weight_norms(decoder: Any) -> Tensor:
    """The L2 norm of each weight that the scales depend on. A version counter would miss an edit through `.data`."""
    sources = [source for layer in _layers.layers_of(decoder) for source in _sources(layer)]
    weights = [weight for source in sources for weight in source._parameters.values() if weight is not None]
    norms = torch.stack(torch._foreach_norm(weights, 2, torch.float32))
    return torch.nn.functional.pad(norms, (0, 1), value=decoder.rotary_emb.attention_scaling)

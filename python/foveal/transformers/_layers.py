"""The one kind of layer that `fuse` knows: projections, an optional RMS norm of q and k, RoPE and a window."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal._attention import attention, cached_attention
from foveal._options import QKNorm
from foveal._rope import Rope
from foveal._sdpa import refuse_dropout
from foveal.transformers._step import Step

# Models are listed, since a look at their modules cannot tell what a forward pass does with them.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def config_obstacle(config: Any) -> str | None:
    """Why no model with this config can be fused, if none can."""
    if (kind := getattr(config, "model_type", None)) not in _MODEL_TYPES:
        return f"its model_type is {kind!r}, and not one of {', '.join(_MODEL_TYPES)}"
    if (rope_type := config.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        return f"its rope_type is {rope_type!r}, and not one of {', '.join(_FIXED_ROPE_TYPES)}"
    return None


def obstacle(model: Any, quantizes: bool) -> str | None:
    """Why the model cannot be fused, if it cannot."""
    decoder: Any = getattr(model, "base_model", None)
    if reason := config_obstacle(getattr(decoder, "config", None)):
        return reason
    kind, layers = decoder.config.model_type, getattr(decoder, "layers", [])
    bypassed = [decoder, getattr(decoder, "rotary_emb", None), *(getattr(x, "self_attn", x) for x in layers)]
    for module in (*bypassed, *layers):
        if type(module).__module__ != f"transformers.models.{kind}.modeling_{kind}":
            return f"its {type(module).__name__} is not transformers' own code for {kind}"
    if patched := next(filter(_is_patched, bypassed), None):
        return f"the forward pass of its {type(patched).__name__} has been replaced"
    devices = sorted({str(parameter.device) for parameter in decoder.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        return f"its weights are on {' and '.join(devices)}, and not all loaded on one device"
    if not _rotates_as_its_config_says(decoder):
        return "its rotary_emb is not the RoPE that its config describes"
    if quantizes:
        for projection in (p for layer in layers for p in (layer.self_attn.k_proj, layer.self_attn.v_proj)):
            if type(projection) is not torch.nn.Linear:
                return f"an FP8 cache takes its scales from plain weights, but it has a {type(projection).__name__}"
    return None


def _is_patched(module: Any) -> bool:
    """By other code than accelerate's, which only moves tensors, or an earlier `fuse`."""
    forward = getattr(module, "_old_forward", module.forward)
    is_fused = isinstance(forward, partial) and forward.func.__module__.startswith(f"{__package__}.")
    return not is_fused and getattr(forward, "__func__", None) is not type(module).forward


def _rotates_as_its_config_says(decoder: Any) -> bool:
    """These models ignore some settings of a config, and their frequencies may have been edited."""
    rope = Rope.from_config(decoder.config, positions=2, device="cpu")
    if rope.style != "neox" or rope.first_channel != 0 or rope.axes is not None:
        return False
    one = torch.ones(1, 1, dtype=torch.float32, device=decoder.device)
    theirs = torch.stack(decoder.rotary_emb(one, one.long()), -1)[0, 0].cpu()  # the cosines and sines of position 1
    ours = rope.table[1].repeat(2, 1)
    # Casting a model to 16 bits rounds its frequencies too.
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=2**-6, atol=1e-7)


def attend(module: Any, index: int, hidden_states: Tensor, *, step: Step, **_: Any) -> tuple[Tensor, None]:
    """Takes the place of an attention module's forward pass. In a pruned model, `index` is not its `layer_idx`."""
    refuse_dropout("attention_dropout", module.attention_dropout if module.training else 0.0)
    projections = (module.q_proj, module.k_proj, module.v_proj)
    q, k, v = (project(hidden_states).unflatten(-1, (-1, module.head_dim)) for project in projections)
    options = {"scale": module.scaling, "window": window_of(module) if step.options["causal"] else None, **step.options}
    if step.layers is None:
        out = attention(q, k, v, qk_norm=norm_of(module), **options)
    else:
        state = step.layers[index]
        out = cached_attention(q, k, v, state.cache, qk_norm=state.norm, **options)
    return module.o_proj(out.flatten(-2)), None


def window_of(module: Any) -> int | None:
    """Mistral has one for all layers, and Qwen one for each."""
    return getattr(module.config if module.config.model_type == "mistral" else module, "sliding_window", None)


def norm_of(module: Any) -> QKNorm | None:
    if not hasattr(module, "q_norm"):
        return None
    q, k = (norm.weight.detach().float() for norm in (module.q_norm, module.k_norm))
    return QKNorm(q, k, epsilon=module.q_norm.variance_epsilon)


@torch.no_grad()
def fp8_scales(layer: Any) -> dict[str, Tensor]:
    """Scales at which no key or value can overflow, so that they need no calibration and suit every prompt.

    Before its weights, an RMS norm leaves n channels with a length of sqrt(n), which bounds any projection of them.
    Usual values are some tens of times smaller, and cost no precision: E4M3's normal numbers span a factor of 28,672.
    """
    module, gains = layer.self_attn, layer.input_layernorm.weight.float()

    def bound(projection: torch.nn.Linear) -> Tensor:
        channels: Tensor = (projection.weight * gains).norm(dim=1) * len(gains) ** 0.5
        if projection.bias is not None:
            channels += projection.bias.abs()
        return channels.view(-1, module.head_dim).amax(1)

    if hasattr(module, "k_norm"):
        keys = module.k_norm.weight.float().abs().amax(0, keepdim=True) * module.head_dim**0.5
    else:
        keys = bound(module.k_proj)
    bounds = {"k_scale": 2 * keys, "v_scale": bound(module.v_proj)}  # RoPE mixes two channels, and YaRN enlarges them
    return {name: (each / torch.finfo(torch.float8_e4m3fn).max).clamp(min=2**-60) for name, each in bounds.items()}

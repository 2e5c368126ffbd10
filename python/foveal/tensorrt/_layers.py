"""The one kind of layer that `rewrite` knows: projections, an optional RMS norm of q and k, RoPE and a window.

A rewritten model bypasses some of the model's code, so that code must be transformers' own, with nothing attached.
"""

import sys
from typing import Any

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from foveal.transformers._stock import has_stock_forward, is_stock, unsupported_devices

# Models are listed, since a look at their modules cannot tell what a forward pass does with them.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_BYPASSED_FUNCTIONS = (
    *("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)


def _unless_among(name: str, value: Any, known: tuple[str, ...]) -> str | None:
    return None if value in known else f"its {name} is {value!r}, and not one of {', '.join(known)}"


def unsupported_reason(model: Any) -> str | None:
    decoder: Any = getattr(model, "base_model", None)
    kind = getattr(getattr(decoder, "config", None), "model_type", None)
    if reason := _unless_among("model_type", kind, _MODEL_TYPES) or unsupported_code(decoder, decoder):
        return reason
    config, rotary = decoder.config, decoder.rotary_emb
    modeling = sys.modules[_modeling_name(decoder)]
    for name in _BYPASSED_FUNCTIONS:
        if hasattr(modeling, name) and not is_stock(getattr(modeling, name)):
            return f"transformers' {name} has been replaced"
    backend = config._attn_implementation
    if not is_stock(ALL_ATTENTION_FUNCTIONS.get_interface(backend, modeling.eager_attention_forward)):
        return f"its attn_implementation is {backend!r}, which is not transformers' own"

    if reason := unsupported_code(decoder, rotary) or _unless_among("rope_type", rotary.rope_type, _FIXED_ROPE_TYPES):
        return reason
    for layer in layers_of(decoder):
        for module in layer, getattr(layer, "self_attn", layer):
            if reason := unsupported_code(decoder, module):
                return reason
        if not layer.self_attn.is_causal:
            return f"its {type(layer.self_attn).__name__} has is_causal=False"
    return unsupported_devices(decoder)


def unsupported_code(decoder: Any, module: Any) -> str | None:
    if type(module).__module__ != _modeling_name(decoder):
        return f"its {type(module).__name__} is not transformers' own code for {decoder.config.model_type}"
    return None if has_stock_forward(module) else f"the forward pass of its {type(module).__name__} has been replaced"


def _modeling_name(decoder: Any) -> str:
    kind = decoder.config.model_type
    return f"transformers.models.{kind}.modeling_{kind}"


def layers_of(decoder: Any) -> list[Any]:
    return list(decoder.layers)[: decoder.config.num_hidden_layers]


def windows_of(decoder: Any) -> list[int | None]:
    """Each layer's sliding window, as in the decoder's masks. Mistral's is for all layers, and Qwen's for some."""
    config = decoder.config
    if config.model_type in ("llama", "mistral"):
        return [config.sliding_window if config.model_type == "mistral" else None] * len(decoder.layers)
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]

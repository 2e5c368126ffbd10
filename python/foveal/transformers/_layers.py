"""The one kind of layer that `fuse` knows: projections, an optional RMS norm of q and k, RoPE and a window.

Fusing bypasses some of a model's code, so that code must be transformers' own, with nothing attached to it.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as torch_hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Models are listed, since a look at their modules cannot tell what a forward pass does with them.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_BYPASSED_FUNCTIONS = (
    *("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)
_STOCK_PACKAGES = ("transformers.", "kernels.", "torch.", "foveal.")


def unsupported_config(config: Any) -> str | None:
    """Why no model with this config can be fused, if none can."""
    reason = _unless_among("model_type", getattr(config, "model_type", None), _MODEL_TYPES)
    return reason or _unless_among("rope_type", config.rope_parameters["rope_type"], _FIXED_ROPE_TYPES)


def _unless_among(name: str, value: Any, known: tuple[str, ...]) -> str | None:
    return None if value in known else f"its {name} is {value!r}, and not one of {', '.join(known)}"


def unsupported_reason(model: Any) -> str | None:
    """Why the model cannot be fused, if it cannot."""
    decoder: Any = getattr(model, "base_model", None)
    if reason := unsupported_config(getattr(decoder, "config", None)) or unsupported_code(decoder, decoder):
        return reason
    devices = sorted({str(parameter.device) for parameter in decoder.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        return f"its weights are on {' and '.join(devices)}, and not all loaded on one device"
    return unsupported_layers(decoder)


def unsupported_layers(decoder: Any) -> str | None:
    """The checks that are repeated after `fuse`, since a user may change the model later."""
    config, rotary = decoder.config, decoder.rotary_emb
    modeling = sys.modules[_modeling_name(decoder)]
    if type(decoder).__module__ != modeling.__name__ or not _is_stock(type(decoder).forward):
        return f"the forward pass of its {type(decoder).__name__} has been replaced"
    for name in _BYPASSED_FUNCTIONS:
        if hasattr(modeling, name) and not _is_stock(getattr(modeling, name)):
            return f"transformers' {name} has been replaced"
    backend = config._attn_implementation
    if not _is_stock(ALL_ATTENTION_FUNCTIONS.get_interface(backend, modeling.eager_attention_forward)):
        return f"its attn_implementation is {backend!r}, which is not transformers' own"

    if reason := unsupported_code(decoder, rotary) or _unless_among("rope_type", rotary.rope_type, _FIXED_ROPE_TYPES):
        return reason
    if torch_hooks._global_forward_hooks_with_kwargs:
        return "a global hook with kwargs would get no mask, RoPE or cache from its layers"
    for layer in layers_of(decoder):
        for module in layer, getattr(layer, "self_attn", layer):
            if reason := unsupported_code(decoder, module):
                return reason
            if module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs:
                return f"its {type(module).__name__} has a hook with kwargs, and would get no mask, RoPE or cache there"
        if not layer.self_attn.is_causal:
            return f"its {type(layer.self_attn).__name__} has is_causal=False"
    return None


def unsupported_code(decoder: Any, module: Any) -> str | None:
    if type(module).__module__ != _modeling_name(decoder):
        return f"its {type(module).__name__} is not transformers' own code for {decoder.config.model_type}"
    return f"the forward pass of its {type(module).__name__} has been replaced" if _is_patched(module) else None


def _modeling_name(decoder: Any) -> str:
    kind = decoder.config.model_type
    return f"transformers.models.{kind}.modeling_{kind}"


def has_qk_norm(module: Any) -> bool:
    return bool(module.config.model_type == "qwen3")


def is_plain_norm(module: Any) -> bool:
    """Whether it is an RMS norm of one of the known models, whose weight and epsilon say all that it does."""
    kind = type(module)
    is_known = kind.__name__.endswith("RMSNorm") and kind.__module__.rpartition(".modeling_")[2] in _MODEL_TYPES
    return is_known and is_untouched(module)


def is_untouched(module: Any) -> bool:
    return not (_is_patched(module) or has_hooks(module))


def has_hooks(module: Any) -> bool:
    """Global hooks count. transformers' own hooks do not, since they only record hidden states."""
    if module._forward_pre_hooks or torch_hooks._global_forward_pre_hooks or torch_hooks._global_forward_hooks:
        return True
    sources = (getattr(hook, "__module__", None) for hook in module._forward_hooks.values())
    return any(source != "transformers.utils.output_capturing" for source in sources)


def _is_patched(module: Any) -> bool:
    """Whether `forward` was replaced, other than by `fuse` or by accelerate's hook that only moves tensors."""
    own = module.__dict__
    forward = own.get("forward")
    if type(own.get("_hf_hook")).__name__ == "AlignDevicesHook" and _wraps(forward, module, "accelerate."):
        if module._hf_hook.offload:
            return True
        forward = own["_old_forward"]
    is_own = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module
    return not ((forward is None or is_own or is_fused(forward, module)) and _is_stock(type(module).forward))


def is_fused(forward: Any, module: Any) -> bool:
    return _wraps(forward, module, "foveal.")


def _wraps(forward: Any, module: Any, package: str) -> bool:
    return isinstance(forward, partial) and forward.func.__module__.startswith(package) and forward.args[0] is module


def _is_stock(function: Any) -> bool:
    """Whether a function is unpatched. With the kernels package installed, transformers wraps some in modules."""
    if isinstance(function, torch.nn.Module):
        return type(function).__module__.startswith(_STOCK_PACKAGES)
    return bool(_is_from_stock_files(function))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_from_stock_files(function: Any) -> bool:
    """`functools.wraps` gives a patch the name and module of the original, but not its globals."""
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_STOCK_PACKAGES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def layers_of(decoder: Any) -> list[Any]:
    return list(decoder.layers)[: decoder.config.num_hidden_layers]


def windows_of(decoder: Any) -> list[int | None]:
    """Each layer's sliding window, as in the decoder's masks. Mistral's is for all layers, and Qwen's for some."""
    config = decoder.config
    if config.model_type in ("llama", "mistral"):
        return [config.sliding_window if config.model_type == "mistral" else None] * len(decoder.layers)
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]

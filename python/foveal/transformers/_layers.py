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


def config_obstacle(config: Any) -> str | None:
    """Why no model with this config can be fused, if none can."""
    if (kind := getattr(config, "model_type", None)) not in _MODEL_TYPES:
        return f"its model_type is {kind!r}, and not one of {', '.join(_MODEL_TYPES)}"
    return _rope_obstacle(config.rope_parameters["rope_type"])


def _rope_obstacle(rope_type: str) -> str | None:
    if rope_type not in _FIXED_ROPE_TYPES:
        return f"its rope_type is {rope_type!r}, and not one of {', '.join(_FIXED_ROPE_TYPES)}"
    return None


def obstacle(model: Any) -> str | None:
    """Why the model cannot be fused, if it cannot."""
    decoder: Any = getattr(model, "base_model", None)
    if reason := config_obstacle(getattr(decoder, "config", None)) or code_obstacle(decoder, decoder):
        return reason
    devices = sorted({str(parameter.device) for parameter in decoder.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        return f"its weights are on {' and '.join(devices)}, and not all loaded on one device"
    return layers_obstacle(decoder)


def layers_obstacle(decoder: Any) -> str | None:
    """What a user may also change after fusing."""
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

    if reason := code_obstacle(decoder, rotary) or _rope_obstacle(rotary.rope_type):
        return reason
    if torch_hooks._global_forward_hooks_with_kwargs:
        return "a global hook with kwargs would get no mask, RoPE or cache from its layers"
    for layer in layers_of(decoder):
        for module in layer, getattr(layer, "self_attn", layer):
            if reason := code_obstacle(decoder, module):
                return reason
            if module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs:
                return f"its {type(module).__name__} has a hook with kwargs, and would get no mask, RoPE or cache there"
        if not layer.self_attn.is_causal:
            return f"its {type(layer.self_attn).__name__} has is_causal=False"
    return None


def code_obstacle(decoder: Any, module: Any) -> str | None:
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
    """Global ones count. Those that transformers leaves behind act only in a call that asks for hidden states."""
    if module._forward_pre_hooks or torch_hooks._global_forward_pre_hooks or torch_hooks._global_forward_hooks:
        return True
    return any(not _records_outputs(hook) for hook in module._forward_hooks.values())


def _records_outputs(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _is_patched(module: Any) -> bool:
    """By other code than `fuse`, or the hook of accelerate's that only moves tensors."""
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
    """With the kernels package installed, transformers makes a module of a function."""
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
    """For each layer, as the decoder's masks have them. Mistral has one for all layers, and Qwen one for some."""
    config, layers = decoder.config, len(decoder.layers)
    if config.model_type in ("llama", "mistral"):
        return [config.sliding_window if config.model_type == "mistral" else None] * layers
    window = config.sliding_window
    return [window if kind == "sliding_attention" else None for kind in config.layer_types]

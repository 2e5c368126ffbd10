"""Tells transformers' own code from what a user has attached or replaced. Only the former may be bypassed."""

from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as torch_hooks

_STOCK_PACKAGES = ("transformers.", "kernels.", "torch.", "foveal.")


def unsupported_devices(decoder: Any) -> str | None:
    devices = sorted({str(parameter.device) for parameter in decoder.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        return f"its weights are on {' and '.join(devices)}, and not all loaded on one device"
    return None


def is_untouched(module: Any) -> bool:
    return has_stock_forward(module) and not has_hooks(module)


def has_pre_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks or torch_hooks._global_forward_pre_hooks)


def has_hooks(module: Any) -> bool:
    """Global hooks count. transformers' own hooks do not, since they only record hidden states."""
    if has_pre_hooks(module) or torch_hooks._global_forward_hooks:
        return True
    sources = (getattr(hook, "__module__", None) for hook in module._forward_hooks.values())
    return any(source != "transformers.utils.output_capturing" for source in sources)


def has_stock_forward(module: Any) -> bool:
    return not has_own_forward(module) and is_stock(type(module).forward)


def has_own_forward(module: Any) -> bool:
    """Whether the instance has a `forward`, other than from `fuse` or accelerate's hook that only moves tensors."""
    own = module.__dict__
    forward = own.get("forward")
    if type(own.get("_hf_hook")).__name__ == "AlignDevicesHook" and _wraps(forward, module, "accelerate."):
        if module._hf_hook.offload:
            return True
        forward = own["_old_forward"]
    is_of_class = getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module
    return not (forward is None or is_of_class or is_fused(forward, module))


def is_fused(forward: Any, module: Any) -> bool:
    return _wraps(forward, module, "foveal.")


def _wraps(forward: Any, module: Any, package: str) -> bool:
    return isinstance(forward, partial) and forward.func.__module__.startswith(package) and forward.args[0] is module


def is_stock(function: Any) -> bool:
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

"""Foveal in diffusers.

Its attention dispatcher and its older processors both end in torch's SDPA, so that is the call which Foveal answers,
and only while one of the model's attention modules runs. Processors, weights and other models stay as they are.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, get_args

import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.modeling_utils import ModelMixin
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from foveal._attention import Precision
from foveal._sdpa import sdpa_with

__all__ = ["disable", "enable"]

_Target = TypeVar("_Target")

_WITHOUT_SDPA = re.compile(r"XFormers|Sliced|^(Attn|AttnAddedKV|IPAdapterAttn|CustomDiffusionAttn)Processor$")


def enable(target: _Target, *, precision: Precision | None = None) -> _Target:
    """Puts the attention of a model, or of a pipeline's denoisers and ControlNets, on Foveal. Returns `target`.

    Args:
        precision: as in `foveal.attention`. A second call changes it.
    """
    if precision not in (None, *get_args(Precision)):
        raise ValueError(f"precision is {precision!r}; use None or {' or '.join(map(repr, get_args(Precision)))}")
    modules = [module for model in _models(target) for module in _attention_modules(model)]
    if not modules:
        raise ValueError(f"{type(target).__name__} has no attention module; pass a pipeline, or a model that has one")
    processors = {type(getattr(module, "processor", None)).__name__ for module in modules}
    if others := sorted(filter(_WITHOUT_SDPA.search, processors)):
        warnings.warn(
            f"layers with {', '.join(others)} do not call SDPA, so they stay off Foveal; "
            "give them a processor such as AttnProcessor2_0",
            stacklevel=2,
        )
    disable(target)
    for module in dict.fromkeys(modules):
        _Forward(module, precision)
    return target


def disable(target: _Target) -> _Target:
    """Undoes `enable`. Returns `target`."""
    modules = [module for model in _models(target) for module in model.modules()]
    for module in reversed(modules):  # of those that share a processor, the first knows its old backend
        if forward := vars(module).get("_foveal_forward"):
            forward.remove(module)
    return target


def _models(target: Any) -> list[Module]:
    if isinstance(target, Module):
        return [target]
    if not hasattr(target, "components"):
        raise TypeError(f"target is a {type(target).__name__}; pass a diffusers pipeline or model")
    # Text encoders and autoencoders take little of the time, and their errors are not denoised.
    return [
        component
        for component in target.components.values()
        if isinstance(getattr(component, "_orig_mod", component), ModelMixin) and not hasattr(component, "decode")
    ]


def _attention_modules(module: Module) -> Iterator[Module]:
    """Most have a processor. A few, in autoencoders, have only the name."""
    is_named = re.search("Attention|Attn", type(module).__name__)
    if hasattr(module, "processor") or (is_named and not any(hasattr(x, "processor") for x in module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _attention_modules(child)


class _Redirection(TorchFunctionMode):
    def __init__(self, precision: Precision | None) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            return sdpa_with(self.precision, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class _Forward:
    """Takes the place of a module's `forward`, as the hooks of diffusers and accelerate do."""

    def __init__(self, module: Any, precision: Precision | None) -> None:
        self.__wrapped__, self.precision, self.is_on = module.forward, precision, True
        self.wraps_a_hook = "forward" in vars(module)
        module.forward = module._foveal_forward = self

        # The dispatcher's other backends do not call SDPA.
        self.processor = getattr(module, "processor", None)
        self.backend = getattr(self.processor, "_attention_backend", None)
        self._choose(AttentionBackendName.NATIVE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self.__wrapped__(*args, **kwargs)
        with _Redirection(self.precision):
            return self.__wrapped__(*args, **kwargs)

    def remove(self, module: Any) -> None:
        self.is_on = False  # a later hook may have wrapped this one, and will go on calling it
        if module.forward is self:
            del module.forward
            if self.wraps_a_hook:
                module.forward = self.__wrapped__
        del module._foveal_forward
        if getattr(self.processor, "_attention_backend", None) == AttentionBackendName.NATIVE:  # a later choice stays
            self._choose(self.backend)

    def _choose(self, backend: AttentionBackendName | None) -> None:
        if self.processor is not None and hasattr(self.processor, "_attention_backend"):
            self.processor._attention_backend = backend

"""Foveal in diffusers.

Its attention dispatcher and its older processors both end in torch's SDPA, so that is the call which Foveal answers,
and only while one of the model's attention modules runs. Processors, weights and other models stay as they are.
"""

import re
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor
from torch.nn import Module
from torch.nn.attention.flex_attention import BlockMask

from foveal._api._attention import Precision
from foveal._api._options import Sol, check_sparsity
from foveal._api._sdpa import Redirection, refuse_dropout, sdpa_with, unsupported_reason
from foveal._api._steps import StepCounter, Steps

__all__ = ["disable", "enable"]

_Target = TypeVar("_Target")

_WITHOUT_SDPA = re.compile(r"XFormers|Sliced|^(Attn|AttnAddedKV|IPAdapterAttn|CustomDiffusionAttn)Processor$")
_NATIVE = AttentionBackendName.NATIVE  # the dispatcher's other backends do not call SDPA
_BACKENDS: dict[Any, Any] = _AttentionBackendRegistry._backends
_native_backend = _BACKENDS[_NATIVE]


def enable(
    target: _Target,
    *,
    precision: Precision | None = None,
    sparsity: Sol | None = None,
    dense_steps: int = 0,
    dense_layers: int = 0,
) -> _Target:
    """Puts the attention of a model, or of a pipeline's denoisers and ControlNets, on Foveal. Returns `target`.

    Args:
        precision: as in `foveal.attention`. A second call changes all of these.
        sparsity: as in `foveal.attention`, for self-attention with no mask but key padding. Other calls stay exact.
        dense_steps, dense_layers: this many first steps of each generation, and first blocks of each model, stay exact.
    """
    check_sparsity(sparsity, dense_steps=dense_steps, dense_layers=dense_layers)
    if precision not in (None, *get_args(Precision)):
        raise ValueError(f"precision is {precision!r}; use None or {' or '.join(map(repr, get_args(Precision)))}")
    modules = [module for model in _models(target) for module in _attention_modules(model)]
    if not modules:
        raise ValueError(f"{type(target).__name__} has no attention module; pass a pipeline, or a model that has one")
    if others := sorted(filter(_WITHOUT_SDPA.search, set(map(_name, modules)))):
        warnings.warn(
            f"layers with {', '.join(others)} do not call SDPA, so they stay off Foveal; "
            "give them a processor such as AttnProcessor2_0",
            stacklevel=2,
        )
    if bound := sorted(set(map(_name, filter(_needs_its_backend, modules)))):
        warnings.warn(f"layers with {', '.join(bound)} need their own backend, so they stay off Foveal", stacklevel=2)
    steps = Steps(dense_steps)
    counters = [StepCounter(model, steps) for model in _models(target) if dense_steps]
    first_layers = {x for model in _models(target) for x in _of_first_blocks(model, dense_layers)}
    disable(target)
    _BACKENDS[_NATIVE] = _native_or_flex
    for counter in counters:
        counter.attach()
    for module in dict.fromkeys(modules):
        if not _needs_its_backend(module):
            _Forward(module, precision, None if module in first_layers else sparsity, steps)
    return target


def disable(target: _Target) -> _Target:
    """Undoes `enable`. Returns `target`."""
    modules = [module for model in _models(target) for module in model.modules()]
    for module in reversed(modules):  # of modules that share a processor, only the first saved its old backend
        if forward := vars(module).get("_foveal_forward"):
            forward.remove(module)
        if counter := vars(module).pop("_foveal_steps", None):
            counter.remove()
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
    """Most attention modules have a processor. A few, in autoencoders, are known only by their class's name."""
    is_unet_block = hasattr(module, "has_cross_attention")  # which may have the name and no attention
    is_named = re.search("Attention|Attn", type(module).__name__) and not is_unet_block
    if hasattr(module, "processor") or (is_named and not any(hasattr(x, "processor") for x in module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _attention_modules(child)


def _of_first_blocks(model: Module, count: int) -> list[Module]:
    """A block is the outermost element of a ModuleList around an attention module, or with none that module."""
    attention = set(_attention_modules(model))
    blocks: dict[str, list[Module]] = {}
    for path, module in model.named_modules():
        if module in attention:
            blocks.setdefault(re.sub(r"(\.\d+)\..*", r"\1", path), []).append(module)
    return [module for block in list(blocks.values())[:count] for module in block]


def _name(module: Module) -> str:
    return type(getattr(module, "processor", None) or module).__name__


def _needs_its_backend(module: Module) -> bool:
    """A user chooses the backend of a processor. A backend that the processor's class sets is part of the model."""
    return getattr(type(getattr(module, "processor", None)), "_attention_backend", None) not in (None, _NATIVE)


def _native_or_flex(**arguments: Any) -> Any:
    """Sends a BlockMask to flex, since the native backend raises for one. Only the call shows that a layer has it."""
    if not isinstance(arguments["attn_mask"], BlockMask):
        return _native_backend(**arguments)
    refuse_dropout("dropout_p", arguments.pop("dropout_p"))
    return _BACKENDS[AttentionBackendName.FLEX](**arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(name: str, reason: str) -> None:
    """Dynamo runs it while it traces, with no graph break."""
    warnings.warn(f"layers with {name} stay off Foveal: {reason}", stacklevel=1)


class _Forward:
    """Replaces a module's `forward`, as the hooks of diffusers and accelerate do."""

    def __init__(self, module: Any, precision: Precision | None, sparsity: Sol | None, steps: Steps) -> None:
        self.precision, self.sparsity, self.steps = precision, sparsity, steps
        self.name, self.is_on = _name(module), True
        # It goes beneath diffusers' hooks, since removing a hook puts back the `forward` that the hook found.
        self.owner, self.slot = module, "forward"
        if hooks := getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", None):
            self.owner, self.slot = hooks[0], "original_forward" if hooks[0].original_forward else "forward"
        self.__wrapped__, self.wraps_a_hook = getattr(self.owner, self.slot), self.slot in vars(self.owner)
        setattr(self.owner, self.slot, self)
        module._foveal_forward = self

        self.processor = getattr(module, "processor", None)
        self.backend = getattr(self.processor, "_attention_backend", None)
        self._set_backend(_NATIVE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self.__wrapped__(*args, **kwargs)
        redirection = Redirection(self._attend)
        with redirection:
            results = self._with_native_backend(args, kwargs)
        if not redirection.has_met_sdpa:
            _warn(self.name, "they ran without a call of SDPA")
        return results

    def _with_native_backend(self, args: Any, kwargs: Any) -> Any:
        """Some processors name no backend, and get the process-wide one."""
        active = _AttentionBackendRegistry._active_backend
        if active == _NATIVE:
            return self.__wrapped__(*args, **kwargs)
        _AttentionBackendRegistry.set_active_backend(_NATIVE)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _AttentionBackendRegistry.set_active_backend(active)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        refuse_dropout("dropout_p", dropout_p)
        if (reason := unsupported_reason(query, value)) is None:
            sparsity = self.sparsity if self.steps.are_past_dense else None
            keywords = {"precision": self.precision, "sparsity": sparsity} if self.precision or sparsity else None
            try:
                return sdpa_with(keywords, query, key, value, attn_mask, 0.0, *args, **kwargs)
            except (TypeError, ValueError) as refusal:
                reason = str(refusal)
        _warn(self.name, reason)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    def remove(self, module: Any) -> None:
        self.is_on = False  # a later hook may have wrapped this one, and will go on calling it
        if getattr(self.owner, self.slot) is self:
            delattr(self.owner, self.slot)
            if self.wraps_a_hook:
                setattr(self.owner, self.slot, self.__wrapped__)
        del module._foveal_forward
        if getattr(self.processor, "_attention_backend", None) == _NATIVE:  # a backend that the user chose later stays
            self._set_backend(self.backend)

    def _set_backend(self, backend: AttentionBackendName | None) -> None:
        if self.processor is not None and hasattr(self.processor, "_attention_backend"):
            self.processor._attention_backend = backend

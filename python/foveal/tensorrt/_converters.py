"""Torch-TensorRT's converters, each of which turns a node into one plugin layer."""

import inspect
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch

from foveal import _core
from foveal._api._attention import Precision
from foveal._api._flatten import flatten
from foveal._runtime import _torch
from foveal._runtime._releases import check_release, major_minor
from foveal.compile._forms import FORMS, translate
from foveal.compile._nodes import bind
from foveal.tensorrt import _plugins
from foveal.tensorrt._op import OP
from foveal.tensorrt._validators import takes_cached_attention, takes_sdpa

_CONVERSION = "torch_tensorrt.dynamo.conversion"
_UTILS = f"{_CONVERSION}.converter_utils"
_LOWERING = "torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass"


def register(*, precision: Precision | None = None) -> None:
    """Loads Foveal's plugins, and has Torch-TensorRT use them for `cached_attention` and for torch's attention ops.

    Args:
        precision: as in `foveal.attention`, for torch's ops in every later compilation. The last call counts.
    """
    fields = _fields(precision=precision)
    check_release("Torch-TensorRT", import_module("torch_tensorrt").__version__, may_be_later=True)
    _plugins.load()
    _keep_biases()
    _separate_cached_engines(precision)

    conversion = import_module(_CONVERSION)
    converters: dict[Any, tuple[Any, Any]] = {op: (takes_sdpa, partial(_convert_sdpa, fields)) for op in FORMS}
    converters[OP] = takes_cached_attention, _convert_cached_attention
    for op, (takes, convert) in converters.items():
        conversion.dynamo_tensorrt_converter(
            op, capability_validator=takes, priority=conversion.ConverterPriority.HIGH, supports_dynamic_shapes=True
        )(convert)


def _keep_biases() -> None:
    """By default a lowering pass swaps the bias of an efficient call for causality, whatever the bias holds.

    A converter cannot tell such a call from a causal one, so the pass goes. A causal bias gives the same result.
    """
    if lowering := sys.modules.get(_LOWERING):  # torch_tensorrt has imported it
        passes = lowering.ATEN_POST_LOWERING_PASSES.passes
        passes[:] = [each for each in passes if getattr(each, "__name__", "") != "force_causal_efficient_attention"]


def _separate_cached_engines(precision: Precision | None) -> None:
    """The keys of the engine cache know nothing of converters, so an engine of other layers would be reused."""
    cache = import_module("torch_tensorrt.dynamo._engine_cache").BaseEngineCache
    own_hash = inspect.unwrap(cache.get_hash)

    @wraps(own_hash)
    def get_hash(*args: Any, **kwargs: Any) -> str:
        return f"{own_hash(*args, **kwargs)}-foveal-{_core.VERSION}-{precision or 'native'}"

    cache.get_hash = staticmethod(get_hash)


def _fields(**options: Any) -> dict[str, Any]:
    """FovealAttention's fields have the names and the numbers of the binding's options."""
    return flatten(options, None, None, _torch)


def _convert_sdpa(
    fields: dict[str, Any], ctx: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str
) -> Any:
    call = translate(target, args, kwargs)
    scale, has_mask = None if call.scale is None else float(call.scale), call.mask is not None
    fields = fields | _fields(causal=call.causal, scale=scale, has_mask=int(has_mask))
    roles = ("q", "k", "v", "mask") if has_mask else ("q", "k", "v")
    inputs = [_tensor(ctx, getattr(call, role), f"{name}_{role}") for role in roles]
    out = _plugins.add_layer(ctx.net, _plugins.SDPA, name, fields, inputs).get_output(0)
    unused = [None] * (len(target._schema.returns) - 1)
    return (out, *unused) if unused else out


def _convert_cached_attention(ctx: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    given = bind(target, args, kwargs)
    flags = {"has_q_lengths": "q_lengths", "has_rope": "rope", "paged": "page_table", "fp8_cache": "k_scale"}
    fields = {flag: int(given[role] is not None) for flag, role in flags.items()} | _fields(scale=given["scale"])
    roles = "q", "k", "v", "cache", "lengths", "q_lengths", "rope", "page_table", "k_scale", "v_scale"
    inputs = {role: _tensor(ctx, given[role], f"{name}_{role}") for role in roles if given[role] is not None}
    for role in filter(inputs.__contains__, ("lengths", "q_lengths", "page_table")):
        inputs[role] = import_module(_UTILS).cast_trt_tensor(ctx, inputs[role], torch.int32, f"{name}_{role}")
    layer = _plugins.add_layer(ctx.net, _plugins.CACHED, name, fields, list(inputs.values()))
    out, present = layer.get_output(0), layer.get_output(1)
    if given["donate"]:
        _bind_to_one_buffer(ctx, present, inputs["cache"])
    return out, present


def _bind_to_one_buffer(ctx: Any, present: Any, cache: Any) -> None:
    """Torch-TensorRT's runtime then gives the output the input's address, and the plugin appends in place."""
    version = import_module("torch_tensorrt").__version__
    if major_minor(version) < (2, 15):  # 2.14 has aliases, but drops those that end a model's results
        warnings.warn(f"with Torch-TensorRT {version}, each call copies every cache; use 2.15 or later", stacklevel=1)
    elif not cache.is_network_input:
        warnings.warn("a donated cache is no input of the engine, so each call copies it", stacklevel=1)
    else:
        context = import_module(f"{_CONVERSION}._ConversionContext")
        ctx.aliased_outputs.append(context.AliasedOutput(present, cache.name, context.AliasKind.USER))


def _tensor(ctx: Any, argument: Any, name: str) -> Any:
    """A weight or a folded constant reaches a converter as a torch tensor."""
    return import_module(_UTILS).get_trt_tensor(ctx, argument, name)

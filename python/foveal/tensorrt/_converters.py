"""Torch-TensorRT's converters, each of which turns a node into one plugin layer."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.torch_version import TorchVersion

from foveal._api._attention import Precision
from foveal._api._flatten import flatten
from foveal._runtime import _torch
from foveal.compile._forms import FORMS, translate
from foveal.compile._nodes import bind
from foveal.tensorrt import _plugins
from foveal.tensorrt._op import xqa_attn
from foveal.tensorrt._validators import takes_sdpa, takes_xqa_attn

_CONVERSION = "torch_tensorrt.dynamo.conversion"
_LOWERING = "torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass"


def register(*, precision: Precision | None = None) -> None:
    """Loads Foveal's plugins, and has Torch-TensorRT use them for `xqa_attn` and for torch's attention ops.

    Args:
        precision: as in `foveal.attention`, for torch's ops in every later compilation. The last call counts.
    """
    fields = _fields(precision=precision)
    version = import_module("torch_tensorrt").__version__
    if TorchVersion(version) < "2.11":
        raise RuntimeError(
            f"Torch-TensorRT {version} decomposes attention before a converter sees it; use 2.11 or later"
        )
    _plugins.load()
    _keep_biases()

    conversion = import_module(_CONVERSION)
    converters: dict[Any, tuple[Any, Any]] = {op: (takes_sdpa, partial(_convert_sdpa, fields)) for op in FORMS}
    converters[xqa_attn.default] = takes_xqa_attn, _convert_xqa_attn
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


def _convert_xqa_attn(ctx: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    given = bind(target, args, kwargs)
    fields = {
        "num_q_heads": given["nq"],
        "num_kv_heads": given["nkv"],
        "head_size": given["d"],
        "enable_tree_attention": 0,
        "enable_delta_kv_output": 0,  # the op returns the whole cache
    }
    adapters = {"qkv": _tensor, "kv": _tensor, "ctx_len": _indices, "rope": _tensor, "kv_cache_start_idx": _indices}
    inputs = [adapt(ctx, given[role], f"{name}_{role}") for role, adapt in adapters.items()]
    layer = _plugins.add_layer(ctx.net, _plugins.EDGE_LLM, name, fields, inputs)
    return layer.get_output(0), layer.get_output(1)


def _tensor(ctx: Any, argument: Any, name: str) -> Any:
    """A weight or a folded constant reaches a converter as a torch tensor."""
    return import_module(f"{_CONVERSION}.converter_utils").get_trt_tensor(ctx, argument, name)


def _indices(ctx: Any, argument: Any, name: str) -> Any:
    """As int32 with one axis."""
    cast = import_module(f"{_CONVERSION}.converter_utils").cast_trt_tensor
    indices = cast(ctx, _tensor(ctx, argument, name), torch.int32, name)
    if len(indices.shape) == 1:
        return indices
    shuffle = ctx.net.add_shuffle(indices)
    shuffle.reshape_dims = (0,)  # 0 keeps the size of that axis
    return shuffle.get_output(0)

"""Foveal's plugins in TensorRT's registry, and as layers of a network."""

import ctypes
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from foveal import _core

EDGE_LLM, SDPA = "AttentionPlugin", "FovealAttention"
_LIBRARY = Path(_core.__file__).with_name("libfoveal_tensorrt.so")


def load() -> None:
    """Opens the library, which registers itself, unless the caller has already opened one."""
    if _creator(SDPA) is not None:
        return
    if _creator(EDGE_LLM) is not None:
        raise RuntimeError(f"another library has registered {EDGE_LLM}; Foveal's takes its place, so do not load it")
    if not _LIBRARY.exists():
        raise RuntimeError(
            f"{_LIBRARY} is missing; install Foveal with "
            "`pip install . -C cmake.define.FOVEAL_TENSORRT_INCLUDE_DIR=<TensorRT's headers>`"
        )
    ctypes.CDLL(str(_LIBRARY))
    if _creator(SDPA) is None:
        raise RuntimeError(f"{_LIBRARY} did not register {SDPA}; build it with the headers of this TensorRT")


def add_layer(network: Any, plugin_name: str, name: str, fields: Mapping[str, float], inputs: Sequence[Any]) -> Any:
    trt = import_module("tensorrt")
    listed = [_field(trt, *field) for field in fields.items()]  # owns the memory that the collection points to
    creator, collection = _creator(plugin_name), trt.PluginFieldCollection(listed)
    is_v3 = plugin_name == SDPA
    plugin = creator.create_plugin(name, collection, *([trt.TensorRTPhase.BUILD] if is_v3 else []))
    if plugin is None:
        raise RuntimeError(f"{plugin_name} refused the fields {fields} of {name}; TensorRT's log says why")
    layer = network.add_plugin_v3(inputs, [], plugin) if is_v3 else network.add_plugin_v2(inputs, plugin)
    layer.name = f"{plugin_name} {name}"
    return layer


def _creator(plugin_name: str) -> Any:
    return import_module("tensorrt").get_plugin_registry().get_creator(plugin_name, "1", "")


def _field(trt: Any, name: str, value: float) -> Any:
    if isinstance(value, float):
        return trt.PluginField(name, np.array([value], np.float32), trt.PluginFieldType.FLOAT32)
    return trt.PluginField(name, np.array([value], np.int32), trt.PluginFieldType.INT32)

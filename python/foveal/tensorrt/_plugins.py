"""Foveal's plugins in TensorRT's registry, and as layers of a network."""

import ctypes
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from foveal import _core

SDPA, CACHED = "FovealAttention", "FovealCachedAttention"
_LIBRARY = Path(_core.__file__).with_name("libfoveal_tensorrt.so")


def load() -> None:
    """Opens the library, which registers itself, unless the caller has already opened one."""
    trt = import_module("tensorrt")
    if getattr(trt, "_package_name", None) == "tensorrt_rtx":  # Torch-TensorRT's alias of the other library
        raise RuntimeError("torch-tensorrt-rtx runs on TensorRT-RTX, which takes no plugins; install torch-tensorrt")
    if creator_of(CACHED) is not None:
        return
    if not _LIBRARY.exists():
        raise RuntimeError(
            f"{_LIBRARY} is missing; install Foveal with "
            "`pip install . -C cmake.define.FOVEAL_TENSORRT_INCLUDE_DIR=<TensorRT's headers>`"
        )
    ctypes.CDLL(str(_LIBRARY))
    if creator_of(CACHED) is None:
        raise RuntimeError(
            f"{_LIBRARY} did not register its plugins; build it with the headers of TensorRT {trt.__version__}, "
            "and do not open it before `import tensorrt`"
        )


def creator_of(plugin_name: str) -> Any:
    namespace = "tensorrt_llm" if plugin_name == "GPTAttention" else ""
    return import_module("tensorrt").get_plugin_registry().get_creator(plugin_name, "1", namespace)


def create(plugin_name: str, name: str, fields: Mapping[str, float]) -> Any:
    trt = import_module("tensorrt")
    listed = [_field(trt, *field) for field in fields.items()]  # owns the memory that the collection points to
    phase = [trt.TensorRTPhase.BUILD] if _is_v3(plugin_name) else []
    plugin = creator_of(plugin_name).create_plugin(name, trt.PluginFieldCollection(listed), *phase)
    if plugin is None:
        raise RuntimeError(f"{plugin_name} refused the fields {fields} of {name}; TensorRT's log says why")
    return plugin


def add_layer(network: Any, plugin_name: str, name: str, fields: Mapping[str, float], inputs: Sequence[Any]) -> Any:
    plugin = create(plugin_name, name, fields)
    layer = network.add_plugin_v3(inputs, [], plugin) if _is_v3(plugin_name) else network.add_plugin_v2(inputs, plugin)
    layer.name = f"{plugin_name} {name}"
    return layer


def _is_v3(plugin_name: str) -> bool:
    return plugin_name in (SDPA, CACHED)


def _field(trt: Any, name: str, value: float) -> Any:
    if isinstance(value, float):
        return trt.PluginField(name, np.array([value], np.float32), trt.PluginFieldType.FLOAT32)
    return trt.PluginField(name, np.array([value], np.int32), trt.PluginFieldType.INT32)

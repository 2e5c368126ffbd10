"""Finds the module that serves an array. torch is optional."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from foveal import _core
from foveal._runtime import _dlpack, _numpy
from foveal._runtime._arguments import Array

HAS_TORCH = find_spec("torch") is not None
if HAS_TORCH:
    # Not lazily: the ops must exist before a compiled or exported program calls them.
    import torch

    from foveal._runtime import _torch

# torch.compile cannot trace the binding's shortcuts, so their callers ask this first.
is_dynamo_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling if HAS_TORCH else lambda: False

PLAIN_ARRAYS = (torch.Tensor, np.ndarray) if HAS_TORCH else (np.ndarray,)

Framework: TypeAlias = ModuleType | _dlpack.Exchange


def framework_of(array: Array, name: str) -> Framework:
    if HAS_TORCH and isinstance(array, torch.Tensor):
        return _torch
    if isinstance(array, np.ndarray):
        return _numpy
    if _dlpack.is_array(array):
        return _dlpack.Exchange(array, name, _torch if HAS_TORCH else _numpy)
    raise TypeError(f"{name} is a {type(array).__name__}; pass a torch tensor, a NumPy array or another DLPack array")


def on_device(table: Array, device: Any) -> Array:
    """A NumPy array as a tensor, unless torch is not installed."""
    if HAS_TORCH:
        return torch.as_tensor(table, device=device)
    if device is not None:
        raise ValueError(f"device is {device!r}, but torch is not installed; pass None for a NumPy array")
    return table


for _folder in sys.path:  # NVRTC comes with torch's packages
    _core.add_package_folder(os.fsencode(os.path.abspath(_folder)))

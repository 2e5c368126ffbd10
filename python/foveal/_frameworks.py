"""Finds the module that serves an array. torch is optional."""

from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from foveal import _core, _numpy
from foveal._arguments import Array

HAS_TORCH = find_spec("torch") is not None
if HAS_TORCH:
    # Not lazily: the ops must exist before a compiled or exported program calls them.
    import torch

    from foveal import _torch


def framework_of(array: Array, name: str) -> ModuleType:
    if HAS_TORCH and isinstance(array, torch.Tensor):
        return _torch
    if isinstance(array, np.ndarray):
        return _numpy
    raise TypeError(f"{name} is a {type(array).__name__}; pass a torch tensor or a NumPy array")


def on_device(table: Array, device: Any) -> Array:
    """A NumPy array as a tensor, unless torch is not installed."""
    if HAS_TORCH:
        return torch.as_tensor(table, device=device)
    if device is not None:
        raise ValueError(f"device is {device!r}, but torch is not installed; pass None for a NumPy array")
    return table


def _offer_nvrtc_of_pip() -> None:
    """Every CUDA build of torch brings NVRTC. The one of torch's own version goes first, as the driver fits it."""
    folders = ["cu13", "cuda_nvrtc"]
    if HAS_TORCH and (torch.version.cuda or "").startswith("12."):
        folders.reverse()
    nvidia = find_spec("nvidia")
    for folder in folders:
        for root in (nvidia and nvidia.submodule_search_locations) or []:
            _core.add_nvrtc_directory(str(Path(root, folder, "lib")))


_offer_nvrtc_of_pip()

"""What `fuse` has read from a decoder: for each attention call, what the kernel takes over and what is cached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foveal.transformers._norms import Norm
from foveal.transformers._rotations import Rotation
from foveal.transformers._scales import Bounds
from foveal.transformers._twins import Originals


class UnfusableError(ValueError):
    """Its message is a reason, which starts with "it" or "its"."""


class Slot(NamedTuple):
    """What one attention call caches."""

    layer: int  # in transformers' cache
    heads: int
    dim: int
    v_dim: int
    is_latent: bool = False  # then the values are the first v_dim channels of the keys
    is_shared: bool = False  # later layers attend to these keys too


@dataclass(frozen=True)
class Deferral:
    """The steps that an attention module leaves to the kernel. The last of q, k and v, and the first of the result.

    Another option of the kernel takes a field here, a match in `_reading._deferred` and an entry in `Step._prologue`.
    """

    forward: Callable[..., Any]  # the module's own, in which those steps return their operands
    norms: tuple[Norm, ...] | None  # of q, k and perhaps v
    rotation: Rotation | None
    is_gated: bool
    originals: Originals


@dataclass(frozen=True)
class LayerPlan:
    module: Any
    slot: int  # in `Plan.slots`
    writes: bool = True  # or else it attends to an earlier layer's keys
    deferral: Deferral | None = None
    expansion: torch.nn.Linear | None = None  # from a latent to keys and values, if q and the result can absorb it


@dataclass(frozen=True)
class Plan:
    layers: list[LayerPlan]  # in the order of their calls
    slots: list[Slot]
    bounds: list[Bounds] | str  # for an FP8 cache, or why the weights give none
    dtype: torch.dtype
    device: torch.device
    position_axes: int  # of the positions with which each rotation was checked
    host_reason: str | None  # why a step needs the cache's length on the host, if it does

"""Turns a bit of the device's status into an error of the engine."""

from collections.abc import Iterable
from typing import Any

import torch

_FAULT = (
    "Foveal met a length, a page id, a cache's scale or an entry of a top-k list that is out of range, "
    "so this step has no valid result"
)


class FaultCheck:
    """A base of each layer's implementation."""

    status: torch.Tensor | None = None
    attn_type = "decoder"

    def check_status(self) -> None:
        if self.status is not None:
            # On the device, in stream order: the host does not wait, and the copy of the step's tokens then fails.
            torch._assert_async(self.status.logical_not(), _FAULT)


def watch_faults(layers: Iterable[Any], status: torch.Tensor) -> None:
    """The status keeps its bits, so only the last layer of each kind need look. `layers` are in the model's order."""
    ours = [layer for layer in layers if isinstance(getattr(layer, "impl", None), FaultCheck)]
    for layer in {(layer.is_draft_layer, layer.impl.attn_type): layer for layer in ours}.values():
        layer.impl.status = status

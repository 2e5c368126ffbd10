"""What a match consists of, and the walk from an operand back to the tensor that it was made from."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from foveal._api._sdpa import DTYPES
from foveal.compile._axes import VIEWS, Axes, Labelled, before_view
from foveal.compile._forms import Form
from foveal.compile._nodes import (
    CASTS,
    Mismatch,
    arguments,
    first_input,
    is_overwritten,
    is_tensor,
    kind,
    number,
    same_sizes,
    value,
)


@dataclass(frozen=True)
class Added:
    """scores + weight * term"""

    term: Labelled
    weight: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Filled:
    """where(condition == when, filler, scores)"""

    condition: Labelled
    when: bool
    filler: float


@dataclass
class Scores:
    """The scaled and capped product of q and k, and then each mask in turn."""

    q: Labelled
    k: Labelled
    channels: Axes
    dtype: torch.dtype
    """The product's dtype, which autocast may make narrower than that of q and k."""
    scale: float | None
    softcap: float | None = None
    q_factors: list[tuple[Any, Labelled | Node]] = field(default_factory=list)
    """Ops that multiply or divide, each with a factor that is known only at run time and is the same for every key."""
    masks: list[Added | Filled] = field(default_factory=list)
    flat_below: float | None = None
    """In a row whose masks are all below this, rounding loses the product, and the masks alone weigh the keys."""
    mixed_below: float | None = None
    """In a row whose masks are all below this, filled keys get weight beside keys that still have their product."""


@dataclass(frozen=True)
class Attention:
    scores: Scores
    v: Labelled
    result: Labelled
    batch: Axes
    heads: Axes
    queries: Axes
    keys: Axes
    v_channels: Axes
    inner: list[Labelled]
    """The nodes that the call replaces, in the graph's order, without the result."""
    causal: Any = False
    lse: tuple[Node, Form] | None = None


def scaling(node: Node) -> tuple[Node, float] | None:
    """Reads a node as a tensor times a known number."""
    if kind(node) not in ("mul", "div") or arguments(node).get("rounding_mode"):
        return None
    for tensor, other in [node.args[:2], node.args[1::-1]][: 2 if kind(node) == "mul" else 1]:
        if is_tensor(tensor) and (factor := number(other)):
            assert isinstance(tensor, Node)
            return tensor, factor if kind(node) == "mul" else 1 / factor
    return None


def source_of(operand: Labelled, end: Node, *, unscale: bool = False) -> tuple[Labelled, float]:
    """The tensor behind any views, copies, repeats and upcasts. `unscale` skips scales too, and returns their product.

    The walk stops at a tensor that is overwritten before `end`.
    """
    scale = 1.0
    while True:
        node, factor = operand.node, 1.0
        try:
            if kind(node) in VIEWS:
                source = before_view(operand)
            elif kind(node) in CASTS:
                source = Labelled(first_input(node), operand.layout)
            elif unscale and not node.is_impure() and (scaled := scaling(node)):
                source, factor = Labelled(scaled[0], operand.layout), scaled[1]
            else:
                break
        except Mismatch:
            break
        if not _loses_nothing(source.node, node) or any(is_overwritten(x, node, end) for x in (node, source.node)):
            break
        operand, scale = source, scale * factor
    return operand, scale


def _loses_nothing(source: Node, node: Node) -> bool:
    old, new = value(source), value(node)
    widens = old.dtype in DTYPES and new.dtype == torch.float32
    keeps_layout = kind(node) in VIEWS or same_sizes(old.shape, new.shape)
    return bool(old.device == new.device and (old.dtype == new.dtype or widens) and keeps_layout)

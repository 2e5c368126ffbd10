"""Follows axes through views and products, so that no rule needs to know how a model lays its tensors out.

Every dimension of a tensor is labelled with the axes that it merges. Scores of [B, H, Sq, Sk] viewed as [B H, Sq, Sk]
have the layout ((b, h), (q,), (k,)). A dimension of size 1 has no axis, so a tensor that broadcasts lacks some.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node

from foveal.compile._nodes import COPIES, Mismatch, Size, arguments, first_input, kind, same, value

RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
PERMUTATIONS = {"permute", "transpose", "swapaxes", "swapdims", "t", "mT"}
EXPANSIONS = {"expand", "expand_as", "broadcast_to", "repeat_interleave"}
VIEWS = RESHAPES | PERMUTATIONS | EXPANSIONS | COPIES


@dataclass(eq=False)
class Axis:
    size: Size
    parts: tuple["Axis", ...] = ()
    """The outer and the inner axis, once some view has split this one."""


Axes: TypeAlias = Sequence[Axis]
Layout: TypeAlias = Sequence[Axes]


@dataclass(frozen=True)
class Labelled:
    node: Node
    layout: Layout

    @property
    def axes(self) -> list[Axis]:
        return finest(*self.layout)

    def varies_along(self, axes: Axes) -> bool:
        return not set(self.axes).isdisjoint(finest(axes))


def finest(*groups: Axes) -> list[Axis]:
    """The axes of all groups, with each split axis replaced by its parts."""
    return [part for group in groups for axis in group for part in (finest(axis.parts) or [axis])]


def new_axes(size: Size) -> Axes:
    return () if same(size, 1) else (Axis(size),)


def regroup(axes: Axes, shape: Iterable[Size]) -> Layout:
    """Assigns axes to the dimensions of a shape in order, and splits an axis that spans two dimensions."""
    waiting = finest(axes)
    layout = []
    for size in shape:
        group = []
        while not same(size, 1):
            if not waiting or same(size, 0) or same(waiting[0].size, 0):
                raise Mismatch("a reshape mixes its axes")
            axis = waiting.pop(0)
            if same(size, axis.size):
                size = 1
            elif same(size % axis.size, 0):
                size = size // axis.size
            elif same(axis.size % size, 0):
                axis.parts = Axis(size), Axis(axis.size // size)
                waiting.insert(0, axis.parts[1])
                axis, size = axis.parts[0], 1
            else:
                raise Mismatch("a reshape mixes its axes")
            group.append(axis)
        layout.append(group)
    return layout


def broadcast(node: Node, layout: Layout) -> Labelled:
    """Labels a tensor that is broadcast to a layout, or whose entries are each repeated to fill it."""
    shape = value(node).shape
    return Labelled(
        node, [regroup(axes, [size])[0] for axes, size in zip(layout[len(layout) - len(shape) :], shape, strict=True)]
    )


def order_of(permutation: Node) -> list[int]:
    rank = value(permutation).ndim
    if kind(permutation) == "permute":
        return [dim % rank for dim in arguments(permutation)["dims"]]
    order = list(range(rank))
    if rank > 1:
        first, second = list(arguments(permutation).values())[1:] or (-2, -1)
        order[first], order[second] = order[second], order[first]
    return order


def before_view(view: Labelled) -> Labelled:
    """Labels the input of one of the VIEWS."""
    source = first_input(view.node)
    if kind(view.node) in PERMUTATIONS:
        order = order_of(view.node)
        return Labelled(source, [view.layout[order.index(dim)] for dim in range(len(order))])
    if kind(view.node) == "repeat_interleave":
        given = arguments(view.node)
        if given.get("dim") is None or view.node.target._overloadname != "self_int":  # type: ignore[union-attr]
            raise Mismatch("its entries are repeated unevenly")
    if kind(view.node) in EXPANSIONS:
        return broadcast(source, view.layout)
    return Labelled(source, regroup(view.axes, value(source).shape))


def after_view(source: Labelled, view: Node) -> Labelled:
    """Labels the result of one of the VIEWS, which must not repeat anything."""
    if kind(view) in PERMUTATIONS:
        return Labelled(view, [source.layout[dim] for dim in order_of(view)])
    if not same(value(view).numel(), value(source.node).numel()):
        raise Mismatch("the probabilities are repeated")
    return Labelled(view, regroup(source.axes, value(view).shape))

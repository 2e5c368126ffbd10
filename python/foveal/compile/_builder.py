"""Adds nodes to a graph, each with the fake value that later passes expect."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from foveal.compile._axes import Axes, Axis, Labelled, Layout, finest
from foveal.compile._nodes import Mismatch, Size, same_sizes, value

aten = torch.ops.aten

_ORIGIN = ("nn_module_stack", "source_fn_stack", "stack_trace", "torch_fn", "custom")


class Builder:
    def __init__(self, before: Node, like: Node, removed: set[Node]) -> None:
        """New nodes go before `before`, copy `like`'s source location, and read no size from a node in `removed`."""
        self._before, self._like, self._removed = before, like, removed
        self._sizes: dict[Axis, Node] = {}

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        graph = self._before.graph
        with value(self._like).fake_mode, torch.no_grad():
            result = op(*map_arg(args, value), **kwargs)
        with graph.inserting_before(self._before):
            node = graph.call_function(op, args, kwargs)
        node.meta = {key: self._like.meta[key] for key in _ORIGIN if key in self._like.meta} | {"val": result}
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.call(aten._to_copy.default, node, dtype=dtype)

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(aten.permute.default, node, list(order))

    def contiguous(self, node: Node) -> Node:
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def shape(self, layout: Layout) -> list[Any]:
        return [functools.reduce(self._times, map(self._size, finest(axes)), 1) for axes in layout]

    def arrange(self, tensor: Labelled, layout: Layout, *, broadcasts: bool = False) -> Node:
        """Gives a tensor another layout. If it `broadcasts`, a dimension that it does not vary along has size 1."""
        if broadcasts:
            layout = [axes if tensor.varies_along(axes) else () for axes in layout]
        present, wanted = tensor.axes, finest(*layout)
        node = self._reshape(tensor.node, [[axis] for axis in present])
        node = self.permute(node, [present.index(axis) for axis in wanted if axis in present])
        if len(present) < len(wanted):
            node = self._reshape(node, [[axis] if axis in present else [] for axis in wanted])
            node = self.call(aten.expand.default, node, self.shape([[axis] for axis in wanted]))
        return self._reshape(node, layout)

    def _reshape(self, node: Node, layout: Layout) -> Node:
        if same_sizes(value(node).shape, [size_of(axes) for axes in layout]):
            return node
        return self.call(aten.reshape.default, node, self.shape(layout))

    def _times(self, first: Any, second: Any) -> Any:
        if isinstance(first, int) and (first == 1 or isinstance(second, int)):
            return second if first == 1 else first * second
        return self.call(operator.mul, first, second)

    def _size(self, axis: Axis) -> int | Node:
        if isinstance(axis.size, int) or axis.size.node.expr.is_number:
            return int(axis.size)
        if axis not in self._sizes:
            self._sizes[axis] = self._find(axis.size)
        return self._sizes[axis]

    def _find(self, size: torch.SymInt) -> Node:
        """A dynamic size has to come from an earlier node."""

        def matches(other: Any) -> bool:
            return isinstance(other, torch.SymInt) and other.node.expr == size.node.expr

        for node in self._before.graph.nodes:
            if node is self._before:
                break
            if matches(value(node)):
                return node  # type: ignore[no-any-return]
            if isinstance(value(node), torch.Tensor) and node not in self._removed:
                for dim, other in enumerate(value(node).shape):
                    if matches(other):
                        return self.call(aten.sym_size.int, node, dim)
        raise Mismatch(f"no earlier node has the size {size}")


def size_of(axes: Axes) -> Size:
    return math.prod(axis.size for axis in axes)

"""Reads the nodes of an ATen graph. The graph need not be functional."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

Size = int | torch.SymInt

LITERAL = "foveal_literal"
"""The key, in an input's `meta`, of the constant that it stands for."""

CASTS = {"to", "_to_copy", "type_as"}
COPIES = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy"}

_IN_PLACE = {"add_", "sub_", "mul_", "div_", "tanh_", "masked_fill_", "dropout_", "nan_to_num_", "detach_"}
_SYNONYMS = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}


class Mismatch(Exception):
    """Says why a part of a graph is left alone."""


def kind(node: Any) -> str:
    """The name of an ATen op, whatever its overload and whether or not it works in place. Otherwise empty."""
    if not (isinstance(node, Node) and isinstance(node.target, OpOverload) and node.target.namespace == "aten"):
        return ""
    name: str = node.target.overloadpacket.__name__
    return name[:-1] if name in _IN_PLACE else _SYNONYMS.get(name, name)


def describe(node: Node) -> str:
    return {"placeholder": "an input", "output": "the graph's output"}.get(node.op) or kind(node) or node.name


def value(node: Node) -> Any:
    """A fake tensor or a symbolic number."""
    return node.meta.get("val")


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal for every input. It adds no guard."""
    return statically_known_true(first == second)


def same_sizes(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def bind(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An op's arguments by name, with their defaults."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def arguments(node: Node) -> dict[str, Any]:
    return bind(node.target, node.args, node.kwargs)


def first_input(node: Node) -> Node:
    assert isinstance(node.args[0], Node)
    return node.args[0]


def number(argument: Any, stable_sizes: Sequence[Size] = ()) -> float | None:
    """The value of a number, or of a constant tensor that holds only one. None if it is known only at run time.

    Reading a symbol makes Dynamo recompile when it changes. That suits floats and `stable_sizes`, but not a length.
    """
    if not isinstance(argument, Node):
        return float(argument) if isinstance(argument, (int, float)) else None
    held = value(argument)
    if isinstance(held, (torch.SymInt, torch.SymFloat)):
        varies = any(symbol.is_integer for symbol in free_symbols(held) - free_symbols(list(stable_sizes)))
        return float(held) if TracingContext.try_get() and held.node.has_hint() and not varies else None
    constant = _constant(argument) if is_tensor(argument) else None
    return None if constant is None or is_overwritten(argument, argument, None) else constant


def _constant(tensor: Node) -> float | None:
    literal = tensor.meta.get(LITERAL)
    if tensor.op == "get_attr":
        literal = getattr(tensor.graph.owning_module, str(tensor.target), None)
    if type(literal) is Tensor and literal.numel() == 1:
        with unset_fake_temporarily():
            return float(literal)
    if kind(tensor) in ("full", "full_like", "new_full", "scalar_tensor"):
        constant = number(arguments(tensor)["s" if kind(tensor) == "scalar_tensor" else "fill_value"])
    else:
        constant = number(tensor.args[0]) if kind(tensor) in COPIES | CASTS else None
    return constant if value(tensor).is_floating_point() else None


def is_overwritten(tensor: Node, after: Node, before: Node | None) -> bool:
    """Whether an op between two nodes may write to a tensor's memory, through any view of it."""
    memory = _memory(tensor)
    node = after.next
    while node is not before and node.op != "output":
        if any(_memory(written) & memory for written in _written_by(node)):
            return True
        node = node.next
    return False


def _memory(node: Node) -> set[StorageWeakRef]:
    """A tensor's storage, and that of its bases by the ops' schemas, since a loaded program's views share none."""
    own = {StorageWeakRef(value(node).untyped_storage())} if is_tensor(node) else set()
    is_view = node.target is operator.getitem or (
        isinstance(node.target, OpOverload) and any(result.alias_info for result in node.target._schema.returns)
    )
    return own | _memory(node.args[0]) if is_view and isinstance(node.args[0], Node) else own


def _written_by(node: Node) -> list[Node]:
    written: list[Any] = []
    if isinstance(node.target, HigherOrderOperator):
        written = node.all_input_nodes
    elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable and kind(node) != "detach":
        given = arguments(node)
        for parameter in node.target._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                torch.fx.node.map_arg(given[parameter.name], written.append)
    return list(filter(is_tensor, written))

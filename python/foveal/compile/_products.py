"""Reads every product of two tensors as an einsum."""

from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Node

from foveal.compile._axes import Axes, Labelled, finest, new_axes
from foveal.compile._nodes import Mismatch, arguments, kind, same, value

PRODUCTS = {"matmul", "bmm", "mm", "baddbmm", "einsum"}

# A letter for each dimension. The dimensions that an ellipsis stands for have numbers, counted from its end.
_Subscripts: TypeAlias = list[str | int]


@dataclass(frozen=True)
class _Factor:
    node: Node
    subscripts: _Subscripts

    def label(self, known: dict[str | int, Axes]) -> Labelled:
        """Makes new axes for the subscripts that have none, and adds them to `known`."""
        layout = []
        for subscript, size in zip(self.subscripts, value(self.node).shape, strict=True):
            known[subscript] = known.get(subscript) or new_axes(size)
            layout.append(() if same(size, 1) else known[subscript])
        return Labelled(self.node, layout)


def factors_of(product: Labelled) -> tuple[Labelled, Labelled, Axes]:
    """Labels both factors of a product, and also gives the axes that it sums over."""
    *factors, result = _parse(product.node)
    known = dict(zip(result.subscripts, product.layout, strict=True))
    first, second = (factor.label(known) for factor in factors)
    return first, second, _summed(known, result)


def multiply(factor: Labelled, product: Node) -> tuple[Labelled, Labelled, Axes]:
    """Given one factor, labels the other and the product, and also gives the axes that it sums over."""
    first, second, result = _parse(product)
    given, other = (first, second) if first.node is factor.node else (second, first)
    if given.node is not factor.node or other.node is factor.node:
        raise Mismatch("the probabilities are not one factor of a product")
    known = dict(zip(given.subscripts, factor.layout, strict=True))
    return other.label(known), result.label(known), _summed(known, result)


def _summed(known: dict[str | int, Axes], result: _Factor) -> Axes:
    return finest(*(axes for subscript, axes in known.items() if subscript not in result.subscripts))


def _parse(product: Node) -> list[_Factor]:
    """The two factors, and then the result."""
    given = arguments(product)
    if kind(product) == "einsum":
        equation, nodes = given["equation"].replace(" ", ""), given["tensors"]
    else:
        equation, nodes = "...ij,...jk->...ik", product.args[1:3] if kind(product) == "baddbmm" else product.args[:2]
    if len(nodes) != 2 or any(value(node).ndim < 2 for node in nodes):
        raise Mismatch("a product is not of two matrices")

    inputs, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    return [_factor(*pair) for pair in zip((*nodes, product), (*inputs.split(","), output), strict=True)]


def _factor(node: Node, term: str) -> _Factor:
    head, _, tail = term.partition("...")
    subscripts: _Subscripts = [*head, *range(len(head + tail) - value(node).ndim, 0), *tail]
    if len(set(subscripts)) < len(subscripts):
        raise Mismatch("a product takes a diagonal")
    return _Factor(node, subscripts)

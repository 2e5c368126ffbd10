"""Walks back from a softmax to the product of q and k, and gathers what happens to the scores on the way."""

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from foveal._api._sdpa import DTYPES
from foveal.compile._axes import VIEWS, Axes, Labelled, before_view, broadcast, finest
from foveal.compile._match import Added, Filled, Scores, scaling, source_of
from foveal.compile._nodes import (
    CASTS,
    Mismatch,
    arguments,
    describe,
    first_input,
    is_tensor,
    kind,
    number,
    same,
    same_sizes,
    value,
)
from foveal.compile._products import PRODUCTS, factors_of

# A filler above this might leave a key some weight.
_HIGHEST_FILLER = -1e3
# A term whose floats are this far apart absorbs the score that it is added to.
_ABSORBING_ULP = 32


@dataclass
class ScoreWalk:
    keys: Axes
    end: Node
    """The second product, where the fused call will go."""
    visited: list[Labelled] = field(default_factory=list)
    reads: list[tuple[Node, Node]] = field(default_factory=list)
    """Visited nodes, each with an operand that is not the scores."""

    def back_from(self, last: Labelled) -> Scores:
        scores = self._scores(last)
        fillers = [mask.filler for mask in scores.masks if isinstance(mask, Filled) and mask.filler != -math.inf]
        if not all(filler <= _HIGHEST_FILLER for filler in fillers):
            raise Mismatch(f"scores are filled with {max(fillers):g}, which does not hide a key")
        sums = {mask.dtype for mask in scores.masks if isinstance(mask, Added)}
        if any(-filler * torch.finfo(dtype).eps < _ABSORBING_ULP for filler in fillers for dtype in sums):
            scores.mixed_below, fillers = max(fillers) / 2, []
        if torch.float16 in sums:  # its lowest value absorbs a score, but not in Foveal's float32 sum
            fillers.append(torch.finfo(torch.float16).min)
        scores.flat_below = max(fillers) / 2 if fillers else None
        if scores.softcap is not None:  # so far c tanh(s x), which Foveal writes as c tanh(s c x / c)
            assert scores.scale is not None
            scores.scale *= scores.softcap
        return scores

    def _scores(self, at: Labelled) -> Scores:
        node, op = at.node, kind(at.node)
        if value(node).dtype not in DTYPES:
            raise Mismatch(f"the scores are {value(node).dtype}")
        self.visited.append(at)
        if op in PRODUCTS:
            return self._product(at)
        if op in VIEWS and same(value(node).numel(), value(first_input(node)).numel()):
            return self._scores(before_view(at))
        if op in CASTS and value(node).device == value(first_input(node)).device:
            return self._through(at, node.args[0])
        if scaled := scaling(node):
            return _scale(self._through(at, scaled[0]), scaled[1])
        if op == "tanh":
            return _cap(self._through(at, node.args[0]))
        if op == "masked_fill":
            return self._fill(at, node.args[0], node.args[1], True, node.args[2])
        if op == "sub" and self._is_row_max(node.args[1], at):
            return self._through(at, node.args[0])
        if op in ("add", "sub", "mul", "div", "where"):
            return self._either_side(at)
        raise Mismatch(f"the scores come from {describe(node)}, and not from a product")

    def _through(self, at: Labelled, source: Any) -> Scores:
        """Steps back over an elementwise op."""
        if not is_tensor(source) or not same_sizes(value(source).shape, value(at.node).shape):
            raise Mismatch("the scores are broadcast")
        return self._scores(Labelled(source, at.layout))

    def _either_side(self, at: Labelled) -> Scores:
        """Tries each operand as the scores. If both fail, the longer walk gives the reason."""
        node, op = at.node, kind(at.node)
        first, second = node.args[-2:] if op == "where" else node.args[:2]
        commutes = op in ("add", "mul", "where") and not node.is_impure() and node.kwargs.get("alpha", 1) == 1
        visited, reads = len(self.visited), len(self.reads)
        failures = []
        for source, other in [(first, second), (second, first)][: 1 + commutes]:
            try:
                if op == "where":
                    return self._fill(at, source, node.args[0], source is not first, other)
                if op in ("mul", "div"):
                    return self._factor(at, source, other)
                weight = number(arguments(node)["alpha"])
                return self._add(self._through(at, source), at, other, weight and (-weight if op == "sub" else weight))
            except Mismatch as reason:
                failures.append((len(self.visited), reason))
                del self.visited[visited:], self.reads[reads:]
        raise max(failures, key=lambda failure: failure[0])[1]

    def _product(self, at: Labelled) -> Scores:
        q, k, channels = factors_of(at)
        if q.varies_along(self.keys):
            q, k = k, q
        if q.varies_along(self.keys):
            raise Mismatch("the softmax runs over an axis that both factors have")
        self.reads += [(at.node, q.node), (at.node, k.node)]
        (k, k_scale), (q, q_scale) = (source_of(x, self.end, unscale=True) for x in (k, q))
        scores = Scores(q, k, channels, value(at.node).dtype, q_scale * k_scale)
        if kind(at.node) != "baddbmm":
            return scores
        given = arguments(at.node)
        return self._add(_scale(scores, number(given["alpha"])), at, given["self"], number(given["beta"]))

    def _operand(self, at: Labelled, node: Node) -> Labelled:
        self.reads.append((at.node, node))
        return source_of(broadcast(node, at.layout), self.end)[0]

    def _add(self, scores: Scores, at: Labelled, term: Any, weight: float | None) -> Scores:
        if weight is None or not is_tensor(term):
            raise Mismatch("the scores have a term that is not a tensor times a constant")
        if weight:
            scores.masks.append(Added(self._operand(at, term), weight, value(at.node).dtype))
        return scores

    def _fill(self, at: Labelled, source: Any, condition: Any, when: bool, filler: Any) -> Scores:
        scores, constant = self._through(at, source), number(filler)
        if constant is None:
            raise Mismatch("scores are filled with a value that is not a constant")
        scores.masks.append(Filled(self._operand(at, condition), when, constant))
        return scores

    def _factor(self, at: Labelled, source: Any, other: Any) -> Scores:
        """A factor that is known only at run time, such as a learnt temperature, moves to q."""
        scores = self._through(at, source)
        if arguments(at.node).get("rounding_mode"):
            raise Mismatch("the scores are rounded")
        if constant := number(other, stable_sizes=[axis.size for axis in scores.channels]):
            return _scale(scores, constant if kind(at.node) == "mul" else 1 / constant)
        factor = self._operand(at, other) if is_tensor(other) else other
        if (
            not isinstance(other, Node)
            or scores.masks
            or scores.softcap is not None
            or (isinstance(factor, Labelled) and factor.varies_along(self.keys))
        ):
            raise Mismatch("the scores have a factor that cannot move to q")
        scores.q_factors.append((getattr(torch.ops.aten, kind(at.node)).Tensor, factor))
        return scores

    def _is_row_max(self, term: Any, at: Labelled) -> bool:
        """Subtracting the row max changes no probability."""
        path = [term]
        while kind(path[-1]) == "detach" or getattr(path[-1], "target", None) is operator.getitem:
            path.append(path[-1].args[0])
        maximum = path[-1]
        if kind(maximum) not in ("amax", "max") or maximum.args[0] is not at.node.args[0]:
            return False
        given = arguments(maximum)
        if not given.get("keepdim") or not value(term).is_floating_point():
            return False
        dims = given["dim"] if kind(maximum) == "amax" else [given["dim"]]
        if finest(*(at.layout[dim] for dim in dims)) != finest(self.keys):
            return False
        rows = broadcast(term, at.layout).layout
        self.visited += [Labelled(node, rows) for node in path]
        return True


def _scale(scores: Scores, factor: float | None) -> Scores:
    if factor is None or not math.isfinite(factor) or (factor <= 0 and (scores.masks or scores.softcap is not None)):
        raise Mismatch(f"the scores are multiplied by {factor}")
    if scores.softcap is not None:
        scores.softcap *= factor
    elif scores.scale is not None:
        scores.scale *= factor
    scores.masks = [
        replace(mask, weight=mask.weight * factor)
        if isinstance(mask, Added)
        else replace(mask, filler=mask.filler * factor)
        for mask in scores.masks
    ]
    return scores


def _cap(scores: Scores) -> Scores:
    if scores.masks or scores.softcap is not None:
        raise Mismatch("a tanh follows a mask or another tanh")
    scores.softcap = 1.0
    return scores

"""Matches attention that is written out, by walking from its softmax to the product on either side."""

import operator

from torch.fx import Node

from foveal._api._sdpa import refuse_dropout
from foveal.compile._axes import VIEWS, Axes, Labelled, after_view, finest, new_axes
from foveal.compile._match import Attention, source_of
from foveal.compile._nodes import CASTS, Mismatch, arguments, describe, first_input, is_overwritten, kind, value
from foveal.compile._products import PRODUCTS, multiply
from foveal.compile._scores import ScoreWalk

SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "special_softmax"}
_DROPOUTS = {"dropout", "native_dropout"}

# These ops read the shape and dtype of their first or second argument, but not its values.
_METADATA_OF_FIRST = {"sym_size", "sym_numel", "_assert_tensor_metadata", "empty_like", "zeros_like", "ones_like"}
_METADATA_OF_FIRST |= {"full_like", "new_empty", "new_zeros", "new_ones", "new_full"}
_METADATA_OF_SECOND = {"type_as", "expand_as", "view_as", "reshape_as"}


def match(softmax: Node) -> Attention:
    layout = [new_axes(size) for size in value(softmax).shape]
    if len(layout) < 2:
        raise Mismatch("the scores are not a matrix")
    keys = layout[arguments(softmax)["dim"]]
    probabilities, product, dropout = _follow_probabilities(Labelled(softmax, layout))
    v, result, summed = multiply(probabilities[-1], product)
    if set(finest(summed)) != set(finest(keys)):
        raise Mismatch("the second product does not sum over the softmax's axis")
    if kind(product) == "baddbmm":
        raise Mismatch("the second product has a term added")
    v_channels = [axis for axis in v.axes if axis not in finest(*layout)]
    v, _ = source_of(v, product)

    walk = ScoreWalk(keys, product)
    scores = walk.back_from(Labelled(first_input(softmax), layout))
    inner = sorted(walk.visited + probabilities, key=lambda each: each.node)
    inside = {each.node for each in inner}
    for each in walk.visited:
        if outside := [user for user in _readers(each.node) if user not in inside]:
            raise Mismatch(f"the scores are also used by {describe(outside[0])}")
    for reader, operand in walk.reads:
        if operand in inside:
            raise Mismatch("the scores are used twice")
        if is_overwritten(operand, reader, product):
            raise Mismatch(f"{operand.name} is overwritten before the second product")
    refuse_dropout("the dropout of attention", dropout)

    batch, heads, queries = _roles(layout, keys, scores.k, v)
    return Attention(scores, v, result, batch, heads, queries, keys, v_channels, inner)


def _follow_probabilities(probabilities: Labelled) -> tuple[list[Labelled], Node, float]:
    """The nodes from the softmax up to the next product, that product, and the dropout on the way."""
    path, dropout = [probabilities], 0.0
    while True:
        users = _readers(probabilities.node)
        if len(users) != 1:
            raise Mismatch(f"the probabilities are used by {' and '.join(map(describe, users)) or 'nothing'}")
        (user,) = users
        if kind(user) in PRODUCTS:
            return path, user, dropout
        if kind(user) in _DROPOUTS and arguments(user)["train"] is not False:
            dropout = dropout or arguments(user)["p"]
        if kind(user) in VIEWS:
            probabilities = after_view(probabilities, user)
        elif _keeps_probabilities(user):
            probabilities = Labelled(user, probabilities.layout)
        else:
            raise Mismatch(f"the probabilities go to {describe(user)}, and not to a product")
        path.append(probabilities)


def _keeps_probabilities(node: Node) -> bool:
    if kind(node) in CASTS:
        old, new = value(first_input(node)), value(node)
        return bool(new.is_floating_point() and new.element_size() > 1 and new.device == old.device)
    if kind(node) == "nan_to_num":  # Foveal too gives zeros for a row that sees no key
        return not arguments(node)["nan"]
    if node.target is operator.getitem:  # of native_dropout, whose second result is its mask
        return not node.args[1]
    return kind(node) in _DROPOUTS


def _readers(node: Node) -> list[Node]:
    users = [user for user in node.users if kind(user) not in _METADATA_OF_FIRST]
    return [user for user in users if kind(user) not in _METADATA_OF_SECOND or user.args[0] is node]


def _roles(layout: list[Axes], keys: Axes, k: Labelled, v: Labelled) -> tuple[Axes, Axes, Axes]:
    """Divides the scores' other axes into batch, heads and queries. Any choice is right; this one avoids copies."""
    rows = [axes for axes in layout if axes and axes is not keys]
    queries = next((axes for axes in reversed(rows) if not k.varies_along(axes) and not v.varies_along(axes)), ())
    rest = finest(*(axes for axes in rows if axes is not queries))
    batch = [axis for axis in finest(layout[0]) if axis in rest] if len(layout) >= 4 else rest[:1]
    return batch, [axis for axis in rest if axis not in batch], queries

"""Matches a call to one of torch's own attention ops."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from foveal.compile._axes import Labelled, broadcast, finest, new_axes
from foveal.compile._forms import FORMS, translate
from foveal.compile._match import Added, Attention, Filled, Scores, source_of
from foveal.compile._nodes import Mismatch, value


def match(node: Node) -> Attention:
    call = translate(node.target, node.args, node.kwargs)
    out, lse = _results(node, call.has_lse)
    layout = [new_axes(size) for size in value(out).shape]
    *leading, queries, v_channels = layout
    keys, channels = (new_axes(size) for size in value(call.k).shape[-2:])

    def label(operand: Node, *last: Any) -> Labelled:
        return source_of(broadcast(operand, [*leading, *last]), node)[0]

    k, v = label(call.k, keys, channels), label(call.v, keys, v_channels)
    scores = Scores(label(call.q, queries, channels), k, channels, value(out).dtype, call.scale)
    if call.mask is not None:
        mask, dtype = label(call.mask, queries, keys), value(call.mask).dtype
        scores.masks.append(Filled(mask, False, -math.inf) if dtype == torch.bool else Added(mask, 1, dtype))
    return Attention(
        scores,
        v,
        Labelled(out, layout),
        batch=finest(*leading[:-1]),
        heads=finest(*leading[-1:]),
        queries=queries,
        keys=keys,
        v_channels=v_channels,
        inner=[] if out is node else [Labelled(node, ())],
        causal=call.causal,
        lse=(lse, FORMS[node.target]) if lse else None,
    )


def _results(node: Node, has_lse: bool) -> tuple[Node, Node | None]:
    if isinstance(value(node), torch.Tensor):
        return node, None
    used = {user.args[1] if user.target is operator.getitem else None: user for user in node.users}
    if len(used) < len(node.users) or not set(used) <= ({0, 1} if has_lse else {0}):
        raise Mismatch("a result other than the output and the LSE is used")
    if 0 not in used:
        with node.graph.inserting_after(node):
            used[0] = node.graph.call_function(operator.getitem, (node, 0))
        used[0].meta["val"] = value(node)[0]
    return used[0], used.get(1)

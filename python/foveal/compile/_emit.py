"""Replaces a match with one call to Foveal."""

import dataclasses
import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from foveal._api._flatten import flatten
from foveal._api._sdpa import DTYPES, MAX_HEAD_SIZE
from foveal._runtime import _ops, _torch
from foveal.compile._axes import PERMUTATIONS, RESHAPES, Labelled, Layout, finest, order_of
from foveal.compile._builder import Builder, aten, size_of
from foveal.compile._forms import Form
from foveal.compile._match import Added, Attention, Filled, Scores
from foveal.compile._nodes import CASTS, COPIES, Mismatch, is_tensor, kind, same, same_sizes, value


def replace(attention: Attention) -> str:
    """Returns a description of the call. If it raises Mismatch, it has added only nodes that nothing uses."""
    _check(attention)
    scores, result = attention.scores, attention.result.node
    removed = {each.node for each in attention.inner}
    # torch's ops with several results are replaced at the op itself, ahead of its getitem nodes.
    start = result.args[0] if result.target is operator.getitem else result
    assert isinstance(start, Node)
    build = Builder(start, result, removed)

    # Heads along which k and v only repeat go last, where they form the groups of GQA.
    kv_heads = [x for x in finest(attention.heads) if scores.k.varies_along([x]) or attention.v.varies_along([x])]
    heads = kv_heads + [x for x in finest(attention.heads) if x not in kv_heads]
    q_layout = [attention.batch, attention.queries, heads, scores.channels]
    q = build.arrange(scores.q, q_layout)
    k = build.arrange(scores.k, [attention.batch, attention.keys, kv_heads, scores.channels])
    v = build.arrange(attention.v, [attention.batch, attention.keys, kv_heads, attention.v_channels])
    for op, factor in scores.q_factors:
        q = build.call(
            op, q, build.arrange(factor, q_layout, broadcasts=True) if isinstance(factor, Labelled) else factor
        )
    q, k, v, mask = _masked(build, scores, q, k, v, [attention.batch, heads, attention.queries, attention.keys])
    dtype = _dtype(attention)
    q, k, v = (_with_adjacent_channels(build, build.cast(x, dtype)) for x in (q, k, v))

    options = {"scale": scores.scale, "softcap": scores.softcap, "causal": attention.causal or None}
    names, _, integers, reals = _ops._pack(flatten(options | {"mask": mask and value(mask)}, None, value(q), _torch))
    call = build.call(_ops.attention, q, k, v, bool(attention.lse), names, [mask] if mask else [], integers, reals)

    out = Labelled(build.call(operator.getitem, call, 0), [*q_layout[:3], attention.v_channels])
    arranged = build.cast(build.arrange(out, attention.result.layout), value(result).dtype)
    successors = {result: _with_strides_of(build, arranged, result)}
    if attention.lse:
        lse = Labelled(build.call(operator.getitem, call, 1), [attention.batch, heads, attention.queries])
        rows = build.arrange(lse, attention.result.layout[:-1])
        successors[attention.lse[0]] = _lse(build, rows, *attention.lse)
    _rewire(attention, successors)
    return _describe({"q": q, "k": k, "v": v, "mask": mask}, options)


def _check(attention: Attention) -> None:
    result = value(attention.result.node)
    if result.dtype not in DTYPES:
        raise Mismatch(f"it is in {result.dtype}")
    if result.device.type not in ("cpu", "cuda", "meta"):
        raise Mismatch(f"it is on {result.device}")
    for size in size_of(attention.scores.channels), size_of(attention.v_channels):
        if guard_or_false(size > MAX_HEAD_SIZE) or same(size, 0):
            raise Mismatch(f"a head has {size} channels, and Foveal takes 1 to {MAX_HEAD_SIZE}")


def _dtype(attention: Attention) -> torch.dtype:
    """Foveal accumulates in float32, so upcast operands keep their 16 bits if the result is cast down again."""

    def narrower(node: Node, dtype: torch.dtype) -> torch.dtype:
        own: torch.dtype = value(node).dtype
        return own if own in DTYPES and own.itemsize < dtype.itemsize else dtype

    node = attention.result.node
    product = value(node).dtype
    while len(users := [user for user in node.users if is_tensor(user) or user.op == "output"]) == 1:
        if kind(users[0]) not in PERMUTATIONS | RESHAPES | COPIES | CASTS or users[0].args[0] is not node:
            break
        node = users[0]
    scores = attention.scores
    dtypes = {narrower(x.node, scores.dtype) for x in (scores.q, scores.k)}
    dtypes |= {narrower(x, product) for x in (attention.v.node, node)}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _masked(
    build: Builder, scores: Scores, q: Node, k: Node, v: Node, layout: Layout
) -> tuple[Node, Node, Node, Node | None]:
    """A filler replaces a score, but Foveal can only add a mask. So a filled key gets -inf, or else a product of 0."""
    mask = _mask(build, scores.masks, layout)
    if mask is None or (scores.flat_below is None and scores.mixed_below is None):
        return q, k, v, mask
    row_max = build.call(aten.amax.default, mask, [3], True)
    hiding = [dataclasses.replace(x, filler=-math.inf) if isinstance(x, Filled) else x for x in scores.masks]
    unfilled = _mask(build, hiding, layout, may_be_boolean=False) if hiding != scores.masks else mask
    if scores.flat_below is not None:
        is_flat = build.call(aten.le.Scalar, row_max, scores.flat_below)
        q = build.call(aten.masked_fill.Scalar, q, build.permute(is_flat, [0, 2, 1, 3]), 0)
    if scores.mixed_below is None:
        return q, k, v, mask if unfilled is mask else build.call(aten.where.self, is_flat, mask, unfilled)

    # Each key gets a second copy of zeros, which a mixed row sees if the key is filled. Other rows skip those tiles.
    is_mixed = build.call(aten.le.Scalar, row_max, scores.mixed_below)
    sees_copy = build.call(aten.logical_and.default, is_mixed, build.call(aten.eq.Scalar, unfilled, -math.inf))
    filled = build.call(aten.where.self, sees_copy, mask, _scalar(build, -math.inf, mask))
    halves = [build.call(aten.expand.default, x, [-1, -1, -1, *build.shape(layout[3:])]) for x in (unfilled, filled)]
    k = build.call(aten.cat.default, [k, build.call(aten.zeros_like.default, k)], 1)
    return q, k, build.call(aten.cat.default, [v, v], 1), build.call(aten.cat.default, halves, 3)


def _mask(build: Builder, masks: list[Added | Filled], layout: Layout, may_be_boolean: bool = True) -> Node | None:
    """Combines the masks into one, which is boolean if they all hide keys with -inf."""
    boolean = may_be_boolean and all(isinstance(mask, Filled) and mask.filler == -math.inf for mask in masks)
    total = None
    for mask in masks:
        if isinstance(mask, Added):
            term = build.cast(build.arrange(mask.term, layout, broadcasts=True), mask.dtype)
            term = term if mask.weight == 1 else build.call(aten.mul.Tensor, term, mask.weight)
            total = build.call(aten.add.Tensor, total, term) if total else term
            continue
        keep = build.arrange(mask.condition, layout, broadcasts=True)
        keep = build.call(aten.logical_not.default, keep) if mask.when else keep
        if boolean:
            total = build.call(aten.logical_and.default, total, keep) if total else keep
        else:
            kept = build.cast(total, torch.float32) if total else _scalar(build, 0.0, keep)
            total = build.call(aten.where.self, keep, kept, _scalar(build, mask.filler, keep))
    return total


def _scalar(build: Builder, number: float, beside: Node) -> Node:
    number = -math.inf if number < torch.finfo(torch.float32).min else number
    return build.call(aten.scalar_tensor.default, number, dtype=torch.float32, device=value(beside).device)


def _with_adjacent_channels(build: Builder, node: Node) -> Node:
    """The kernels take any strides, but vectorised loads need a channel stride of 1."""
    return node if same(value(node).stride(-1), 1) else build.contiguous(node)


def _with_strides_of(build: Builder, node: Node, original: Node) -> Node:
    """Later views were traced with the original's strides, so the result is copied unless none depends on them."""
    new, old = value(node), value(original)
    if all(same(size, 1) or same(a, b) for size, a, b in zip(old.shape, new.stride(), old.stride(), strict=True)):
        return node
    if all(_makes_contiguous(user, new) for user in original.users):
        return node
    strides = [x if isinstance(x, int) else x.node.hint or math.inf for x in old.stride()]
    order = sorted(range(old.ndim), key=lambda dim: -strides[dim])
    dense = build.contiguous(build.permute(node, order))
    return build.permute(dense, [order.index(dim) for dim in range(old.ndim)])


def _makes_contiguous(user: Node, new: torch.Tensor) -> bool:
    """Whether `user` begins the usual `transpose(1, 2).contiguous()`, for which `new` needs no copy."""
    if kind(user) not in PERMUTATIONS or not all(kind(x) in ("contiguous", "reshape", "flatten") for x in user.users):
        return False
    step: Any = 1
    for dim in reversed(order_of(user)):
        if not (same(new.shape[dim], 1) or same(new.stride(dim), step)):
            return False
        step = step * new.shape[dim]
    return True


def _lse(build: Builder, lse: Node, original: Node, form: Form) -> Node:
    """From Foveal's [B, H, Sq] to an op's own conventions."""
    if form.empty_row_lse != -math.inf:
        lse = build.call(aten.masked_fill.Scalar, lse, build.call(aten.eq.Scalar, lse, -math.inf), form.empty_row_lse)
    if value(original).ndim == 4:
        lse = build.call(aten.unsqueeze.default, lse, 3)
    if not same_sizes(value(lse).shape, value(original).shape):
        rows = build.call(aten.sym_size.int, lse, 2)
        padding = build.call(operator.mod, build.call(operator.neg, rows), form.lse_multiple)
        lse = build.call(aten.constant_pad_nd.default, lse, [0, padding], math.inf)
    return _with_strides_of(build, lse, original)


def _rewire(attention: Attention, successors: dict[Node, Node]) -> None:
    removed = {each.node for each in attention.inner} | set(successors)
    # The remaining users of an inner node read only its shape and dtype.
    stand_ins = {}
    for each in attention.inner:
        if not removed.issuperset(each.node.users):
            build, like = Builder(each.node, each.node, removed), value(each.node)
            one = build.call(aten.empty.memory_format, [], dtype=like.dtype, device=like.device)
            stand_ins[each.node] = build.call(aten.expand.default, one, build.shape(each.layout))

    for old, new in (successors | stand_ins).items():
        old.replace_all_uses_with(new)
    for old in sorted(removed, reverse=True):
        for check in [user for user in stand_ins.get(old, old).users if kind(user) == "_assert_tensor_metadata"]:
            old.graph.erase_node(check)
        old.graph.erase_node(old)
    for old, new in successors.items():
        new.name = old.name  # an exported program knows its outputs by name


def _describe(tensors: dict[str, Node | None], options: dict[str, Any]) -> str:
    parts = [f"{name}={value(x).dtype}{list(value(x).shape)}".replace("torch.", "") for name, x in tensors.items() if x]
    parts += [f"{name}={x:.6g}" if isinstance(x, float) else f"{name}={x!r}" for name, x in options.items() if x]
    return f"attention({', '.join(parts)})"

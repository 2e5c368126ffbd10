"""Which nodes the plugins take. Torch-TensorRT asks before it partitions a graph, and finds the others another home."""

import logging
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from foveal._api._sdpa import DTYPES, MAX_HEAD_SIZE
from foveal.compile._forms import translate
from foveal.compile._nodes import Mismatch, arguments, is_tensor, same, same_sizes, value

_SHAPE_READERS = torch.ops.aten.sym_size.int, "_guards_fn"

_logger = logging.getLogger("foveal.tensorrt")


def _validator(check: Callable[[Node], None]) -> Callable[[Node, Any], bool]:
    def takes(node: Node, settings: Any = None) -> bool:
        try:
            check(node)
        except (Mismatch, ValueError) as reason:
            _logger.info("%s is left to Torch-TensorRT: %s", node.name, reason)
            return False
        return True

    return takes


@_validator
def takes_cached_attention(node: Node) -> None:
    """The op's fake has checked the rest."""
    given = arguments(node)
    q, k = (_check_tensor(name, given[name], range(4, 5), DTYPES) for name in "qk")
    _check_heads(q.shape[2], k.shape[2], q.shape[3])
    readers = [user for user in given["cache"].users if user.target not in _SHAPE_READERS]
    if given["donate"] and readers != [node]:
        raise Mismatch("its cache is donated, but another node reads it, perhaps later")


@_validator
def takes_sdpa(node: Node) -> None:
    call = translate(node.target, node.args, node.kwargs)
    if node.meta.get("_fp8_softmax_scale") is not None:
        raise Mismatch("ModelOpt has quantised it for TensorRT's own FP8 attention")
    if not is_tensor(node) and not all(map(_needs_only_the_output, node.users)):
        raise Mismatch("a result other than the output is used")
    q = _check_tensor("query", call.q, range(4, 5), DTYPES)
    k, v = (_check_tensor(name, x, range(4, 5), (q.dtype,)) for name, x in (("key", call.k), ("value", call.v)))
    if call.mask is not None:
        _check_tensor("mask", call.mask, range(1, 5), (torch.bool, *DTYPES))
    if not (same(q.shape[0], k.shape[0]) and same_sizes(k.shape[:3], v.shape[:3])):
        raise Mismatch("its query, key and value may broadcast against each other")
    _check_heads(q.shape[1], k.shape[1], q.shape[3], v.shape[3])


def _needs_only_the_output(user: Node) -> bool:
    return user.target is operator.getitem and (user.args[1:] == (0,) or not user.users)


def _check_tensor(name: str, argument: Any, ranks: range, dtypes: tuple[torch.dtype, ...]) -> Any:
    if not is_tensor(argument):
        raise Mismatch(f"the graph does not record the shape of its {name}")
    tensor = value(argument)
    if tensor.ndim not in ranks:
        raise Mismatch(f"its {name} has {tensor.ndim} axes")
    if tensor.dtype not in dtypes:
        raise Mismatch(f"its {name} has dtype {tensor.dtype}")
    return tensor


def _check_heads(heads: Any, kv_heads: Any, *head_sizes: Any) -> None:
    if not all(isinstance(size, int) for size in (heads, kv_heads, *head_sizes)):
        raise Mismatch("the number or the size of its heads is dynamic")
    if not 0 < kv_heads <= heads or heads % kv_heads != 0:
        raise Mismatch(f"its {heads} query heads are not a multiple of its {kv_heads} key heads")
    for size in head_sizes:
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise Mismatch(f"a head has {size} channels, and Foveal takes 1 to {MAX_HEAD_SIZE}")

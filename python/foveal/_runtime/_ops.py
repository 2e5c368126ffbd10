"""The torch ops. They are defined by hand, as torch.library.custom_op adds tens of microseconds to a call."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

from foveal._runtime import _launch, _results
from foveal._runtime._arguments import BLOCK_SCALES, Options, lse_shape

_Results = tuple[Tensor, ...]  # out, the LSE and, from attention, block scales. One that a call lacks is empty.

# Options are passed as lists, so that a new one changes no op's schema and exported programs stay valid. `names` has
# the flat names of the tensors, the integers and the reals, in this order.
_OPTIONS = "str names, Tensor[] tensors, SymInt[] integers, float[] reals"

# Mutated and never returned, so that Inductor keeps them in place. Exported programs call the status "state".
_MUTATED = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!)? second_k, Tensor(d!)? second_v, Tensor(e!)? state"
_MUTATED_NAMES = "cache.k", "cache.v", "cache.second_k", "cache.second_v", "status", *BLOCK_SCALES
_BLOCKS = "Tensor(f!) k_block_scales, Tensor(g!)? v_block_scales"  # which only the overloads "nvfp4" have

_RETURNED = "(Tensor out, Tensor lse, Tensor block_scales)"

_library = torch.library.Library("foveal", "DEF")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"foveal::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.foveal, packet), overload or "default")


_NO_GRADIENTS = "Foveal is for inference and computes no gradients. Train with another attention, or detach."


def _raise_for_gradient(*_: Any) -> Tensor:
    raise RuntimeError(_NO_GRADIENTS)


# A backward pass is traced whenever weights require gradients, even if none will run. So the error is an op.
_gradient = _define(
    "gradient(Tensor out_gradient, Tensor lse_gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _raise_for_gradient,
    lambda out_gradient, _, shape, dtype: out_gradient.new_empty(shape, dtype=dtype),
)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], _Results], *inputs: Tensor) -> _Results:
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        results = run()
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_gradient(*gradients[:2], shape, dtype) for shape, dtype in ctx.inputs)


def without_gradient(run: Callable[[], _Results], arguments: Iterable[Any]) -> _Results:
    """Runs a call so that a derivative with respect to its arguments raises, and is never taken for zero."""
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    trained = [x for x in tensors if x.requires_grad and torch.is_grad_enabled()]
    # Forward mode and torch.func's transforms ask for the derivative with the call, so the error cannot wait.
    has_tangent = any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    if has_tangent or (trained and torch._C._are_functorch_transforms_active()):
        raise ValueError(_NO_GRADIENTS)
    results: _Results = _WithoutGradient.apply(run, *trained) if trained else run()
    return results


def _vmap_by_looping(op: Any, info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[_Results, tuple[int, ...]]:
    """The rule for vmap. One call for each entry serves every option, whichever of their tensors are mapped."""
    if op._schema.is_mutable or info.batch_size == 0:
        raise ValueError("vmap takes neither a cache nor an empty axis; use the batch axis of the call itself")

    def entry(index: int) -> Any:
        return tree_map(lambda x, axis: x if axis is None else x.select(axis, index), arguments, axes)

    results = tuple(map(torch.stack, zip(*(op(*entry(index)) for index in range(info.batch_size)), strict=True)))
    return results, (0,) * len(results)


def _define_forward_only(schema: str, real: Callable[..., _Results], fake: Callable[..., _Results]) -> Any:
    op = _define(schema, real, fake)

    # torch.library.register_autograd would do this, but it refuses an op that mutates.
    def with_autograd(*arguments: Any) -> _Results:
        def run() -> _Results:
            with torch._C._AutoDispatchBelowAutograd():
                results: _Results = op(*arguments)
            return results

        if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return without_gradient(run, arguments)
        return run()

    _library.impl(op, with_autograd, "Autograd")
    torch.library.register_vmap(op, partial(_vmap_by_looping, op), lib=_library)
    return op


def _pack(options: Options) -> tuple[str, list[Tensor], list[int], list[float]]:
    tensors: Options = {}
    integers: Options = {}
    reals: Options = {}
    for name, value in options.items():
        if isinstance(value, Tensor):
            if name not in _MUTATED_NAMES:
                tensors[name] = value
        elif name == "out_dtype":
            integers[name] = _results.OUT_DTYPES.index(value)
        elif isinstance(value, bool):
            integers[name] = int(value)
        elif isinstance(value, (int, torch.SymInt, np.integer)):
            integers[name] = value
        elif isinstance(value, (float, torch.SymFloat)) or getattr(value, "ndim", None) == 0:
            reals[name] = value
        else:
            raise TypeError(f"{name} is a {type(value).__name__}; use torch tensors for arrays, and plain numbers")
    names = " ".join([*tensors, *integers, *reals])
    return names, list(tensors.values()), list(integers.values()), list(reals.values())


def _unpack(names: str, tensors: list[Tensor], integers: list[int], reals: list[float], *mutated: Any) -> Options:
    options: Options = dict(zip(names.split(), (*tensors, *integers, *reals), strict=True))
    if "out_dtype" in options:
        options["out_dtype"] = _results.OUT_DTYPES[options["out_dtype"]]
    return options | {name: x for name, x in zip(_MUTATED_NAMES, mutated, strict=False) if x is not None}


def _as_op_results(out: Tensor, lse: Tensor | None, options: Options) -> _Results:
    optional = (lse, options.get("out_block_scales"))
    return out, *(out.new_empty(0, dtype=torch.float32) if x is None else x for x in optional)


def _attend(q: Tensor, k: Tensor | None, v: Tensor | None, return_lse: bool, *fields: Any) -> _Results:
    options = _unpack(*fields)
    return _as_op_results(*_launch.attend(q, k, v, options, return_lse, None, None), options)


def _fake_attend(q: Tensor, k: Tensor | None, v: Tensor | None, return_lse: bool, *fields: Any) -> _Results:
    options = _unpack(*fields)
    return _as_op_results(*_results.allocate(q, v, options, return_lse, None, None), options)


def _write(k: Tensor, v: Tensor | None, slots: Tensor, *fields: Any) -> None:
    _launch.write_cache(k, v, slots, _unpack(*fields))


def _merge(outs: list[Tensor], lses: list[Tensor], dtype: torch.dtype) -> _Results:
    return _launch.merge(outs, lses, *_fake_merge(outs, lses, dtype))


def _fake_merge(outs: list[Tensor], lses: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    first = outs[0]
    return first.new_empty(first.shape, dtype=dtype), first.new_empty(lse_shape(first), dtype=torch.float32)


attention = _define_forward_only(
    f"attention(Tensor q, Tensor k, Tensor v, bool return_lse, {_OPTIONS}) -> {_RETURNED}", _attend, _fake_attend
)
_CACHED = f"Tensor q, Tensor? k, Tensor? v, bool return_lse, {_OPTIONS}, {_MUTATED}"
cached_attention = _define_forward_only(f"cached_attention({_CACHED}) -> {_RETURNED}", _attend, _fake_attend)
_cached_in_nvfp4 = _define_forward_only(
    f"cached_attention.nvfp4({_CACHED}, {_BLOCKS}) -> {_RETURNED}", _attend, _fake_attend
)
_WRITTEN = f"Tensor k, Tensor? v, Tensor slots, {_OPTIONS}, {_MUTATED}"
write_cache = _define(f"write_cache({_WRITTEN}) -> ()", _write, lambda *_: None)
_write_in_nvfp4 = _define(f"write_cache.nvfp4({_WRITTEN}, {_BLOCKS}) -> ()", _write, lambda *_: None)
find_prefixes = _define(
    "find_prefixes(Tensor page_table, Tensor lengths, SymInt page_size) -> Tensor",
    _launch.find_prefixes,
    lambda table, *_: _launch.new_prefixes(table),
)
merge = _define_forward_only(
    "merge(Tensor[] outs, Tensor[] lses, ScalarType dtype) -> (Tensor, Tensor)", _merge, _fake_merge
)


def _mutated(options: Options) -> list[Any]:
    """The last arguments of the overload that takes this cache."""
    if BLOCK_SCALES[1] in options and BLOCK_SCALES[0] not in options:
        raise ValueError(f"{BLOCK_SCALES[1]} is given without {BLOCK_SCALES[0]}; pass both")
    return [options.get(name) for name in _MUTATED_NAMES[: None if BLOCK_SCALES[0] in options else -2]]


def attend(q: Tensor, k: Tensor | None, v: Tensor | None, options: Options, return_lse: bool) -> _Results:
    mutated = _mutated(options) if "cache.k" in options else []
    op = _cached_in_nvfp4 if BLOCK_SCALES[0] in options else cached_attention if mutated else attention
    results: _Results = op(q, k, v, return_lse, *_pack(options), *mutated)
    return results


def write(k: Tensor, v: Tensor | None, slots: Tensor, options: Options) -> None:
    op = _write_in_nvfp4 if BLOCK_SCALES[0] in options else write_cache
    with torch.no_grad():
        op(k, v, slots, *_pack(options), *_mutated(options))

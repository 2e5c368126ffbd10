"""torch.nn.functional.scaled_dot_product_attention, computed by Foveal."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveal._api._flatten import BOTTOM_RIGHT, TOP_LEFT, flatten
from foveal._runtime import _backend, _launch, _torch
from foveal._runtime._arguments import Options
from foveal._runtime._torch import is_observed
from foveal._runtime._unusual import explain_failure, overrides_functions

# What the kernels take, for adapters that leave the rest to their framework.
DTYPES = torch.float16, torch.bfloat16, torch.float32
MAX_HEAD_SIZE = 576


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the signature and the conventions of torch's function, but refuses dropout.

    Tensors are [..., H, S, D], their leading axes broadcast, `is_causal` lines up the first query with the first key,
    and autocast applies. They may be nested, and the mask may be a CausalBias. Unlike in torch, any other mask may be
    combined with `is_causal`.
    """
    return sdpa_with(None, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def sdpa_with(
    keywords: dict[str, Any] | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`keywords` has a `precision` and a `sparsity`, each possibly None. Only self-attention gets the sparsity."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        kinds = ", ".join(type(x).__name__ for x in (query, key, value))
        raise TypeError(f"query, key and value have the types {kinds}; pass torch tensors")
    refuse_dropout("dropout_p", dropout_p)
    options: Options = {}
    if keywords:
        is_dense = keywords["sparsity"] is not None and not _suits_sol(query, key, attn_mask, is_causal)
        options = flatten(keywords | {"sparsity": None} if is_dense else keywords, None, query, _torch)
    if is_causal:
        options["causal"] = TOP_LEFT
    if scale is not None:
        options["scale"] = scale
    try:
        needs_op = is_observed((query, key, value, attn_mask, scale))
        if needs_op:
            if _is_causal_bias(attn_mask):
                options["causal"], attn_mask = _alignment(attn_mask, query, key, is_causal), None
                needs_op = is_observed((query, key, value, scale))
            elif kinds := [type(x) for x in (query, key, value, attn_mask) if _may_answer_sdpa(x)]:
                arguments = query, key, value, attn_mask, dropout_p, is_causal
                return _ask_subclass(kinds, keywords, arguments, {"scale": scale, "enable_gqa": enable_gqa})
        if attn_mask is not None:
            options["mask"] = attn_mask
        q, k, v = autocast(query, key, value)
        if q.is_nested:
            return _attend_nested(q, k, v, options, enable_gqa)
        return _attend_dense(q, k, v, options, enable_gqa, needs_op)
    except RuntimeError:
        explain_failure({"query": query, "key": key, "value": value, "attn_mask": attn_mask})
        raise
    except AttributeError:  # a plain call cannot afford to ask first
        if not (attn_mask is None or isinstance(attn_mask, Tensor)):
            raise TypeError(f"attn_mask is a {type(attn_mask).__name__}; pass a torch tensor") from None
        raise


class Redirection(TorchFunctionMode):
    """Answers calls of torch's SDPA with another function."""

    def __init__(self, answer: Callable[..., Tensor]) -> None:
        super().__init__()
        self.answer, self.has_met_sdpa = answer, False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.unflatten:  # which torch 2.11 cannot compile from inside a mode
            function = torch.unflatten
        if function is not F.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        self.has_met_sdpa = True
        depth = torch._C._len_torch_function_stack()
        if depth == 0 or isinstance(torch._C._get_function_stack_at(depth - 1), Redirection):
            return self.answer(*args, **(kwargs or {}))

        # A mode that was entered earlier may change what the call means, as diffusers' skipping of layers does. So it
        # trades places with this one, and sees the call first.
        earlier = torch._C._pop_torch_function_stack()
        torch._C._push_on_torch_function_stack(self)
        torch._C._push_on_torch_function_stack(earlier)
        try:
            return function(*args, **(kwargs or {}))
        finally:
            torch._C._pop_torch_function_stack()
            torch._C._pop_torch_function_stack()
            torch._C._push_on_torch_function_stack(earlier)


def unsupported_reason(query: Tensor, value: Tensor) -> str | None:
    """Why a model's layers stay off Foveal. Checked before the call, as compiled code cannot catch the core's error."""
    if max(query.size(-1), value.size(-1)) > MAX_HEAD_SIZE:
        return f"their heads have more than {MAX_HEAD_SIZE} channels"
    if query.dtype not in DTYPES or query.device.type not in ("cpu", "cuda", "meta"):
        return f"they are {query.dtype} on {query.device.type}"
    return None


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ValueError(f"{name} is {probability}; Foveal is for inference, so pass 0 or put the model in eval mode")


def autocast(*operands: Tensor) -> tuple[Tensor, ...]:
    if not torch._C._is_any_autocast_enabled():
        return operands
    device = operands[0].device.type
    if not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in operands)


def _suits_sol(query: Tensor, key: Tensor, mask: Any, is_causal: bool) -> bool:
    if is_causal or query.is_nested or min(query.ndim, key.ndim) < 2 or query.shape[-2] != key.shape[-2]:
        return False
    return mask is None or (
        type(mask) is Tensor and mask.dtype == torch.bool and all(n == 1 for n in mask.shape[-3:-1])
    )


def _is_causal_bias(mask: Any) -> bool:
    module = sys.modules.get("torch.nn.attention.bias")  # whose import takes seconds
    return module is not None and isinstance(mask, module.CausalBias)


def _alignment(bias: Any, q: Tensor, k: Tensor, is_causal: bool) -> int:
    """As in torch, only a lower right bias that is not square has a use for its sizes."""
    if is_causal or q.is_nested or not hasattr(bias, "variant"):
        raise ValueError("attn_mask is a CausalBias; pass it as it was made, with dense tensors and without is_causal")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return TOP_LEFT
    if (bias.seq_len_q, bias.seq_len_kv) != (q.shape[-2], k.shape[-2]):
        raise ValueError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}); "
            f"pass the lengths of query and key, {q.shape[-2]} and {k.shape[-2]}"
        )
    return BOTTOM_RIGHT


def _may_answer_sdpa(x: Any) -> bool:
    return overrides_functions(x) and not x.is_nested


def _ask_subclass(
    kinds: list[Any], keywords: dict[str, Any] | None, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """A subclass gets the call under torch's name, which it may know. Foveal answers the calls that it makes of it."""
    with Redirection(partial(sdpa_with, keywords)):
        for kind in kinds:
            out: Tensor = kind.__torch_function__(F.scaled_dot_product_attention, tuple(kinds), args, kwargs)
            if out is not NotImplemented:
                return out
    raise TypeError(f"a {kinds[0].__name__} does not take scaled_dot_product_attention; pass a plain tensor")


def _attend_dense(q: Tensor, k: Tensor, v: Tensor, options: Options, enable_gqa: bool, needs_op: bool) -> Tensor:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = len(q_shape)
    is_fused = rank == len(k_shape) == len(v_shape) and _has_fused_shapes(q_shape, k_shape, v_shape, enable_gqa)
    if is_fused and rank == 4:
        return _attend(q, k, v, _new_out(q, k, v, options.get("mask"), q_shape, v_shape), options, needs_op)

    rank = max(rank, len(k_shape), len(v_shape))
    out = _new_out(q, k, v, options.get("mask"), q_shape, v_shape)[None] if is_fused else None
    q, k, v = _broadcast(q, k, v, enable_gqa)
    batch = q.shape[:-3]
    if rank > 4 and "mask" in options and options["mask"].ndim > 3:
        options["mask"] = options["mask"].expand(*batch, -1, -1, -1).flatten(0, -4)
    q, k, v = (x.flatten(0, -4) for x in (q, k, v))
    out = _attend(q, k, v, q.new_empty((*q.shape[:3], v.shape[3])) if out is None else out, options, needs_op)
    return torch.unflatten(out, 0, batch) if rank > 4 else out[(0,) * (4 - rank)]


def _has_fused_shapes(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    """Whether operands of one rank are [B, H, S, D] or [H, S, D], and share at most their heads of k and v."""
    if not (len(q) == 3 or (len(q) == 4 and q[0] == k[0] == v[0])):
        return False
    return k[-3] == v[-3] and (q[-3] == k[-3] or k[-3] == 1 or (enable_gqa and q[-3] != 1))


def _new_out(q: Tensor, k: Tensor, v: Tensor, mask: Any, q_shape: torch.Size, v_shape: torch.Size) -> Tensor:
    """Models call view() on the result. torch's fused kernels lay it out like q, and its plain math contiguously."""
    if q_shape[-1] == v_shape[-1]:
        if q.is_contiguous() or (
            q.stride()[-1] == k.stride()[-1] == v.stride()[-1] == 1
            and (mask is None or q.is_cuda or (mask.ndim in (2, len(q_shape)) and not mask.requires_grad))
        ):
            return torch.empty_like(q)
    elif q.is_cuda and q.stride(-3) < q.stride(-2):  # only the GPU's fused kernels take Dv != D
        return q.new_empty((*q_shape[:-3], q_shape[-2], q_shape[-3], v_shape[-1])).transpose(-3, -2)
    return q.new_empty((*q_shape[:-1], v_shape[-1]))


def _attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: Options, needs_op: bool) -> Tensor:
    """All are [B, H, S, D]. The result has the strides of `out`, and may be `out`."""
    if not (needs_op or q.is_meta or _backend.checker.get()):
        # Five transposed views would cost more than all the rest of the call, so the binding swaps the axes.
        options["heads_first"] = True
        _launch.attend(q, k, v, options, False, out, None)
        return out

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    result: Tensor = _torch.attend(q, k, v, options, False, None, None)[0].transpose(1, 2)
    if torch._C._are_functorch_transforms_active() or type(result) is not type(out):
        return result.contiguous()  # `out` may lack a mapped axis, or a wrapped tensor, that k or v has
    return result if out.transpose(1, 2).is_contiguous() else out.copy_(result)


def _attend_nested(q: Any, k: Any, v: Any, options: Options, enable_gqa: bool) -> Tensor:
    if "mask" in options or not all(x.is_nested and x.layout == q.layout and x.size(0) == q.size(0) for x in (k, v)):
        raise ValueError("query is nested; pass no attn_mask, and as many sequences of key and value, nested alike")
    if q.layout == torch.strided:
        sequences = zip(q.unbind(), k.unbind(), v.unbind(), strict=True)
        outs = [_attend_dense(*each, dict(options), enable_gqa, is_observed(each)) for each in sequences]
        return torch.nested.as_nested_tensor(outs)

    for name, x in ("query", q), ("key", k), ("value", v):
        if x.ndim > 4 or x._ragged_idx != x.ndim - 2 or x.ndim != q.ndim or x.lengths() is not None:
            raise ValueError(f"{name} is jagged, of shape {list(x.shape)}; pass [B, H, tokens, D], with no gaps in it")
    if k.shape[-2] != v.shape[-2] and not torch.equal(k.offsets(), v.offsets()):
        raise ValueError("key and value are jagged with different lengths; pass a value for each key")
    lengths = {"max_q_len": q._maybe_max_seqlen, "max_kv_len": k._maybe_max_seqlen}
    options |= flatten({"q_offsets": q.offsets(), "kv_offsets": k.offsets(), **lengths}, None, q, _torch)
    queries, keys, values = (x[0].transpose(0, 1) for x in _broadcast(q.values(), k.values(), v.values(), enable_gqa))
    out = _torch.attend(queries, keys, values, options, False, None, None)[0]
    bounds = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
    if q.ndim == 3:
        return torch.nested.nested_tensor_from_jagged(out[:, 0], q.offsets(), **bounds)
    return torch.nested.nested_tensor_from_jagged(out, q.offsets(), **bounds).transpose(1, 2)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the operands the same batch axes, at least one, and gives k and v the same heads."""
    for name, x in ("query", q), ("key", k), ("value", v):
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [..., tokens, channels]")
    q, k, v = (x if x.ndim >= 4 else x[(None,) * (4 - x.ndim)] for x in (q, k, v))

    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    if k.shape[-3] != v.shape[-3] and enable_gqa:
        kv_heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if not enable_gqa and not all(x.shape[-3] == 1 or x.shape[-3] == heads for x in (k, v)):
        raise ValueError(
            f"query, key and value have {q.shape[-3]}, {k.shape[-3]} and {v.shape[-3]} heads; "
            "pass enable_gqa=True to share a key among several query heads"
        )
    return q.expand(*batch, heads, -1, -1), k.expand(*batch, kv_heads, -1, -1), v.expand(*batch, kv_heads, -1, -1)

"""Foveal as an attention backend of the AutoDeploy of TensorRT-LLM 1.2. Only `register` needs TensorRT-LLM."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from foveal._api._attention import cached_attention
from foveal._api._cache import CacheOfOneCall
from foveal._api._sdpa import refuse_dropout
from foveal._runtime._releases import check_release

__all__ = ["Descriptor", "cached_attention_with_cache", "register"]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch_info: Tensor,
    seq_len: Tensor,
    input_pos: Tensor,
    cache_loc: Tensor,
    seq_start: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: float | None,
    sinks: Tensor | None = None,
    sliding_window_size: int | None = None,
    logit_cap: float | None = None,
) -> Tensor:
    if batch_info.shape != (3,):
        raise ValueError(f"batch_info has shape {list(batch_info.shape)}; it must be (prompts, their tokens, decodes)")
    (batch, tokens), has_heads = q.shape[:2], q.ndim == 4
    q, k, v = _by_head("q", q, k_cache), _by_head("k", k, k_cache), _by_head("v", v, v_cache)
    count = batch if tokens == 1 else seq_len.shape[0]  # the metadata are whole buffers, whose ends are stale
    seq_len, input_pos, cache_loc, seq_start = (x[:count] for x in (seq_len, input_pos, cache_loc, seq_start))
    offsets = None
    if tokens != 1:  # Reading the count of sequences would synchronise, so the stale ones become empty.
        is_live = torch.arange(count, device=q.device) < batch_info[0] + batch_info[2]
        seq_len, input_pos, cache_loc = (x * is_live for x in (seq_len, input_pos, cache_loc))
        seq_start = seq_start.where(is_live, seq_start[0] + seq_len.sum(dtype=seq_start.dtype))
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        offsets = _offsets(seq_start, seq_len)

    # A row of the cache is a sequence's only page.
    cache = CacheOfOneCall(k_cache, v_cache, input_pos, page_table=cache_loc[:, None])
    out: Tensor = cached_attention(
        q,
        k,
        v,
        cache,
        q_offsets=offsets,
        scale=scale,
        sinks=None if sinks is None else sinks.flatten(),
        window=_if_positive(sliding_window_size),
        softcap=_if_positive(logit_cap),
    )
    out = out.view(batch, tokens, *out.shape[-2:])
    return out if has_heads else out.flatten(2)


def _by_head(name: str, x: Tensor, cache: Tensor) -> Tensor:
    channels = cache.shape[-1]
    if x.ndim == 4:
        return x
    if x.ndim != 3 or x.shape[2] % channels != 0:
        raise ValueError(
            f"{name} has shape {list(x.shape)}; it must be [b, s, heads, {channels}] or [b, s, heads * {channels}]"
        )
    return torch.unflatten(x, 2, (x.shape[2] // channels, channels))


def _offsets(starts: Tensor, lengths: Tensor) -> Tensor:
    """A gap between two sequences becomes a negative offset, which is reported as a fault with no synchronisation."""
    ends = starts + lengths
    return torch.cat([starts[:1], ends[:-1].where(ends[:-1] == starts[1:], -1), ends[-1:]])


def _if_positive(value: Any) -> Any:
    return value if value is not None and value > 0 else None


_library = torch.library.Library("foveal", "FRAGMENT")
_library.define(
    "cached_attention_with_cache(Tensor q, Tensor k, Tensor v, Tensor batch_info, Tensor seq_len, Tensor input_pos, "
    "Tensor cache_loc, Tensor seq_start, Tensor(a!) k_cache, Tensor(b!) v_cache, float? scale, Tensor? sinks=None, "
    "int? sliding_window_size=None, float? logit_cap=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("cached_attention_with_cache", _attend, "CompositeImplicitAutograd")

cached_attention_with_cache = torch.ops.foveal.cached_attention_with_cache
"""Takes the arguments of auto_deploy::torch_cached_attention_with_cache."""


class Descriptor:
    """What AutoDeploy asks about the op. `register` adds the caches and the metadata of AutoDeploy's torch backend."""

    _assumes_causal = False

    @classmethod
    def is_paged(cls) -> bool:
        return False

    @classmethod
    def get_attention_layout(cls) -> str:
        return "bsnd"

    @classmethod
    def get_num_qkv_args(cls) -> int:
        return 3

    @classmethod
    def get_cached_attention_op(cls) -> Any:
        return cached_attention_with_cache.default

    @classmethod
    def get_constants(cls, source_attn_node: Node) -> list[Any]:
        """The op's arguments from `scale` on, for the uncached call that it replaces."""
        given = _arguments_of(source_attn_node)
        refuse_dropout("dropout_p", given["dropout_p"])
        if not cls._assumes_causal and (given["attn_mask"] is not None or not given["is_causal"]):
            raise ValueError(
                f"{source_attn_node.name} has attn_mask={given['attn_mask']} and is_causal={given['is_causal']}; "
                "the cached op is causal and takes no mask. If that is right for it, use register(assume_causal=True)"
            )
        if given.get("layout", "bsnd") != "bsnd":
            raise ValueError(f"{source_attn_node.name} has layout={given['layout']!r}; the cached op needs 'bsnd'")
        return [given.get(name) for name in ("scale", "sinks", "sliding_window", "logit_cap")]


def _arguments_of(node: Node) -> dict[str, Any]:
    declared = _declared(node.target)
    positional = zip((argument.name for argument in declared), node.args, strict=False)
    return {argument.name: argument.default_value for argument in declared} | dict(positional) | node.kwargs


def _declared(op: Any) -> list[torch.Argument]:
    arguments: list[torch.Argument] = getattr(op, "default", op)._schema.arguments
    return arguments


def register(*, assume_causal: bool = False) -> None:
    """Makes `attn_backend="foveal"` known to AutoDeploy.

    Args:
        assume_causal: as AutoDeploy's own backends do, drop a layer's mask and attend causally, rather than refuse it.
    """
    check_release("AutoDeploy", import_module("tensorrt_llm").__version__, may_be_later=False)
    registry = import_module("tensorrt_llm._torch.auto_deploy.custom_ops.attention_interface").AttentionRegistry
    if not registry.has("foveal"):
        base = registry.get("torch")
        _check_arguments_of(base.get_cached_attention_op())
        registry.register("foveal")(type("FovealAttention", (Descriptor, base), {}))
    registry.get("foveal")._assumes_causal = assume_causal


def _check_arguments_of(op: Any) -> None:
    """The release candidates of 1.2 differ."""
    theirs, ours = _declared(op), _declared(cached_attention_with_cache)
    if [x.type for x in theirs] != [x.type for x in ours]:
        names, wanted = (", ".join(x.name for x in each) for each in (theirs, ours))
        raise RuntimeError(f"this AutoDeploy's cached op takes ({names}); use a release in which it takes ({wanted})")

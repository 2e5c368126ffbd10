"""The transformers backend. Importing this module makes `attn_implementation="foveal"` available."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from foveal._api._attention import attention, merge
from foveal._api._sdpa import autocast, refuse_dropout
from foveal.transformers import _paged, _selection
from foveal.transformers._causal_mask import CausalMask
from foveal.transformers._coverage import keywords_of
from foveal.transformers._masks import make_mask

_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_READ = (*_PACKING, "output_attentions", _paged.KEYWORD, _selection.TOKEN_COUNTS)
# The others are already in the mask or in q and k, or have no effect on a result.
_UNDERSTOOD = frozenset((*_READ, "sliding_window", "position_ids", "cache_position", "deterministic", "use_cache"))


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    sinks: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """As with "eager", the mask says what a query sees, so `sliding_window` is read from it and not from a keyword."""
    refuse_keywords(module, dropout, keywords)

    query, key, value = autocast(query, key, value)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    selects = indices is not None or block_indices is not None
    if "write_index" in keywords:  # a step of continuous batching
        if selects:
            raise ValueError("this model selects keys for each query, which continuous batching on Foveal cannot take")
        if sinks is not None:
            raise _paged.refusal(module, "the layer has a sink for each token")
        call = _paged.call_of(module, keywords, attention_mask, position_bias)
        return call.attend(query, key, value, options), None

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    attend: Callable[..., Tensor] = attention if sinks is None else partial(_with_token_sinks, sinks)
    mask = attention_mask
    if selects and isinstance(mask, CausalMask):
        mask = mask.dense()
    if block_indices is not None:
        return attend(q, k, v, **_selection.of_blocks(module, block_indices, k, mask, keywords), **options), None
    if indices is not None:
        selection = _selection.of_keys(indices, q, k)
        if isinstance(selection, Tensor):
            mask = _combine(selection, mask)
        else:
            options["key_list"] = selection
    elif mask is None:
        # A model that asks for no mask may still be causal. Top-left, since a static cache's last keys are unused.
        if q.shape[1] > 1 and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
            options["causal"] = "top_left"
    elif isinstance(mask, CausalMask) and mask.band is not None and mask.shape[2:] == (q.shape[1], k.shape[1]):
        keys, window, mask = mask.band
        options.update(causal=True, window=window)
        k, v = k[:, :keys], v[:, :keys]
        position_bias = None if position_bias is None else position_bias[..., :keys]
    elif isinstance(mask, CausalMask):
        mask = mask.dense()
    elif mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attention_mask has dtype {mask.dtype}; pass a bool mask, or a float one to add to the scores")
    mask = _combine(mask, position_bias)

    q_offsets, kv_offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if q_offsets is None:
        return attend(q, k, v, mask=mask, **options), None
    if q.shape[0] != 1:
        raise ValueError(f"cu_seq_lens_q is given for a batch of {q.shape[0]}; pack the sequences into a batch of 1")
    kv_offsets = q_offsets if kv_offsets is None else kv_offsets
    if mask is not None or selects:  # they span all packed sequences, so the boundaries become a mask
        together = _sequence_ids(q_offsets, q.shape[1])[:, None] == _sequence_ids(kv_offsets, k.shape[1])
        return attend(q, k, v, mask=_combine(together, mask), **options), None
    options.update(max_q_len=keywords.get("max_length_q"), max_kv_len=keywords.get("max_length_k"))
    return attend(q[0], k[0], v[0], q_offsets=q_offsets, kv_offsets=kv_offsets, **options)[None], None


def _with_token_sinks(sinks: Tensor, q: Tensor, k: Tensor, v: Tensor, /, **options: Any) -> Tensor:
    """Inkling 2 has a sink for each query. That is a result over one more key, whose value is zero."""
    shape = [len(q) if q.ndim == 4 else 1, q.shape[-2], q.shape[-3], 1]
    if list(sinks.shape) != shape:
        raise ValueError(f"sinks has shape {list(sinks.shape)}; it must be {shape}, one logit for each query and head")
    out, lse = attention(q, k, v, return_lse=True, **options)
    merged: Tensor = merge([out, out.new_zeros(out.shape[-1]).expand_as(out)], [lse, sinks.float().view_as(lse)])[0]
    return merged


def refuse_keywords(module: torch.nn.Module, dropout: float, keywords: dict[str, Any]) -> None:
    refuse_dropout("dropout", dropout)
    for name, given in keywords.items():
        if given is not None and name not in _UNDERSTOOD and not _is_unused(type(module), name):
            raise ValueError(f'this model passes {name}, which Foveal does not take; use attn_implementation="eager"')
    if keywords.get("output_attentions"):
        raise ValueError(
            'output_attentions is True, but Foveal never forms the weights; use attn_implementation="eager"'
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_unused(layer: type, keyword: str) -> bool:
    """All of a model's keywords reach its attention function. Eager ignores those that the layer's code never names."""
    named = keywords_of(layer)
    return named is not None and keyword not in named


def _combine(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype != torch.bool:
        return first + second
    return first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)


def _sequence_ids(offsets: Tensor, tokens: int) -> Tensor:
    return torch.bucketize(torch.arange(tokens, device=offsets.device), offsets, right=True)


AttentionInterface.register("foveal", _attend)
AttentionMaskInterface.register("foveal", make_mask)

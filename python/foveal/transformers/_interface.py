"""The transformers backend. Importing this module makes `attn_implementation="foveal"` available.

As with "eager", the mask alone says what a query sees, so `sliding_window` is read from it and not from the keywords. A
mask is None or a 4-D tensor, with the meaning that they have for "sdpa", or else a band.

A band stands for a causal mask and is never built densely. It has to be a 4-D tensor too, or `generate` would not pass
it on, so its shape carries what the host knows: it is int8 [B, 1, 1 + window, keys]. The last query lines up with the
last of the keys, a window of 0 is none, and each row holds the padding mask. With no padding B is 0.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils.import_utils import is_tracing

from foveal._attention import attention
from foveal._sdpa import autocast, refuse_dropout

_BAND_DTYPE = torch.int8


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    config, device = options.get("config"), options.get("device")
    _refuse_own_attention(config)

    if mask_function is masking_utils.bidirectional_mask_function and attention_mask is not None:
        # All queries see the same keys, so one row serves them all.
        row = masking_utils.sdpa_mask(batch_size, 1, kv_length, 0, kv_offset, mask_function, attention_mask, **options)
        return None if row is None else row.expand(-1, -1, q_length, -1)

    # One query's mask is one row, and small. A static cache's offset is a tensor, which a trace cannot read.
    window = _causal_window(mask_function, config, options)
    if window is None or q_length == 1 or (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        return masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **options
        )

    keys = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) + q_length - kv_offset
    window = window if window < keys else 0
    padding = masking_utils.prepare_padding_mask(attention_mask, keys, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + keys]
        if is_tracing(padding) or not padding.all():
            return padding.to(_BAND_DTYPE)[:, None, None, :].expand(-1, -1, 1 + window, -1)
    if window == 0 and keys == q_length:
        return None
    return torch.empty((0, 1, 1 + window, keys), dtype=_BAND_DTYPE, device=device)


def _causal_window(mask_function: Callable[..., Any], config: Any, options: dict[str, Any]) -> int | None:
    """The window of a plainly causal mask, or 0 if it has none. None for any other mask."""
    # transformers forbids the skip if the function also has packing or an overlay, or if the model reads the mask.
    if not options.get("allow_is_causal_skip", True):
        return None
    if mask_function is masking_utils.causal_mask_function:
        return 0
    local_size: int | None = options.get("local_size")
    slides = local_size == getattr(config, "sliding_window", None)
    return local_size if slides and local_size != getattr(config, "attention_chunk_size", None) else None


def _refuse_own_attention(config: Any) -> None:
    """Some older models accept any backend's name, and would add its mask to scores that they compute themselves."""
    if torch.compiler.is_compiling():
        return
    modeling = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if hasattr(modeling, "create_causal_mask") and not hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(f'{config.model_type} models call no attention backend; use attn_implementation="eager"')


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
    **keywords: Any,
) -> tuple[Tensor, None]:
    refuse_dropout("dropout", dropout)
    for name in ("indices", "block_indices", "sinks"):
        if keywords.get(name) is not None:
            raise ValueError(f'this model passes {name}, which Foveal does not take; use attn_implementation="eager"')
    if keywords.get("output_attentions"):
        raise ValueError(
            'output_attentions is True, but Foveal never forms the weights; use attn_implementation="eager"'
        )

    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    mask = attention_mask
    if mask is None:
        # Top-left, because a prompt in a static cache has more keys than queries, and the last ones are unused.
        if q.shape[1] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            options["causal"] = "top_left"
    elif mask.dtype == _BAND_DTYPE:
        padded, _, rows, keys = mask.shape
        options.update(causal=True, window=(rows - 1) if rows > 1 else None)
        k, v, mask = k[:, :keys], v[:, :keys], mask[:, :, :1] != 0 if padded else None
        position_bias = None if position_bias is None else position_bias[..., :keys]
    mask = _combine(mask, position_bias)

    q_offsets, kv_offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if q_offsets is None:
        return attention(q, k, v, mask=mask, **options), None
    if q.shape[0] != 1:
        raise ValueError(f"cu_seq_lens_q is given for a batch of {q.shape[0]}; pack the sequences into a batch of 1")
    kv_offsets = q_offsets if kv_offsets is None else kv_offsets
    if mask is not None:  # it spans the whole pack, so the sequences join it
        together = _sequence_ids(q_offsets, q.shape[1])[:, None] == _sequence_ids(kv_offsets, k.shape[1])
        return attention(q, k, v, mask=_combine(together, mask), **options), None
    options.update(max_q_len=keywords.get("max_length_q"), max_kv_len=keywords.get("max_length_k"))
    return attention(q[0], k[0], v[0], q_offsets=q_offsets, kv_offsets=kv_offsets, **options)[None], None


def _combine(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype != torch.bool:
        return first + second
    return first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)


def _sequence_ids(offsets: Tensor, tokens: int) -> Tensor:
    return torch.bucketize(torch.arange(tokens, device=offsets.device), offsets, right=True)


AttentionInterface.register("foveal", _attend)
AttentionMaskInterface.register("foveal", _mask)

"""`flash_attn.bert_padding`: between padded batches, [B, S, ...], and packed tokens, [T, ...]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """(tokens, their flat indices, cu_seqlens, the longest length, each length without the tokens of `unused_mask`)."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_pack(hidden_states, kept, kept.sum(1)), attention_mask.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(hidden_states: Tensor, attention_mask_in_length: Tensor) -> tuple[Any, ...]:
    """Each row of the mask lists the lengths of the sequences in that row of the batch, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(batch: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(batch.flatten(0, 1), indices), indices, offsets, int(lengths.max())

"""What the layers of one forward pass share, translated once from transformers' inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import find_packed_sequence_indices
from transformers.utils.import_utils import is_tracing

from foveal._cache import KVCache
from foveal._options import QKNorm


@dataclass(frozen=True)
class LayerState:
    cache: KVCache
    norm: QKNorm | None  # in float32, so that no step converts it


@dataclass(frozen=True)
class Step:
    options: dict[str, Any]  # of `attention` and `cached_attention`
    layers: list[LayerState] | None

    def run(self, decoder: Any, hidden: Tensor) -> Tensor:
        for layer in decoder.layers[: decoder.config.num_hidden_layers]:
            hidden = layer(hidden, step=self)
        out: Tensor = decoder.norm(hidden)
        return out


def mask_options(mask: Any, positions: Tensor | None, hidden: Tensor, keys: int, may_be_packed: bool) -> dict[str, Any]:
    """Padding becomes one row of a mask for each sequence. As in transformers, a 4-D mask is all that counts."""
    batch = hidden.shape[0]
    if mask is None:
        if may_be_packed and positions is not None:
            sequences = find_packed_sequence_indices(positions)
            mask = None if sequences is None else sequences[:, None, :, None] == sequences[:, None, None, :]
        return {"causal": True, "mask": mask}
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; pass a tensor with 2 or 4 axes")
    if mask.ndim not in (2, 4) or mask.shape[0] not in (1, batch) or mask.shape[-1] < keys:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; it must cover the cached tokens and the new ones, "
            f"as [{batch}, {keys}] or with 4 axes"
        )
    mask = mask[..., :keys].to(hidden.device)
    if mask.ndim == 4:
        return {"causal": False, "mask": mask}
    is_padded = is_tracing(mask) or not mask.all()
    return {"causal": True, "mask": mask.bool()[:, None, None, :] if is_padded else None}


def rows_needed(positions: Tensor | None, hidden: Tensor, keys: int) -> int:
    """Of the RoPE table. A trace cannot read positions, so there one beyond the table is the call's to report."""
    if positions is None:
        return keys
    batch, tokens, _ = hidden.shape
    if positions.shape != (batch, tokens) and positions.shape != (1, tokens):
        raise ValueError(f"position_ids has shape {list(positions.shape)}; it must be [{batch} or 1, {tokens}]")
    if is_tracing(positions):
        return keys
    least, most = map(int, torch.aminmax(positions.cpu()))
    if least < 0:
        raise ValueError(f"position_ids holds {least}; use positions from 0 on, for padding too")
    return most + 1

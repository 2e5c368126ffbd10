"""The keys that an indexer selects for each query: DeepSeek V3.2's `indices`, and MiniMax M3's `block_indices`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from foveal._api._options import KeyList
from foveal.transformers._store import require

TOKEN_COUNTS = "foveal_token_counts"

# Reading a key costs about as much as using it for this many rows. A GPU's tile has 64 rows however few are filled.
_ROWS_PER_READ = {"cpu": 16, "cuda": 64}
_SCORES_PADDING = (
    "in this release of transformers the model's indexer also scores padding, so what it selects after padding depends "
    "on the backend; upgrade to transformers 5.27, or pad only on the right"
)


def of_keys(indices: Tensor, q: Tensor, k: Tensor) -> KeyList | Tensor:
    """A list, or a bool mask where that costs less: a list's keys are read for each query, and a mask's for all."""
    (_, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    entries = indices.masked_fill(indices >= keys, -1)[:, None]  # as transformers' own mask has it
    read, group = _ROWS_PER_READ.get(q.device.type, 1), heads // kv_heads
    if queries * entries.shape[-1] * (read + group) < keys * (read + queries * group):
        return KeyList(entries)
    # Column `keys` takes the entries that show no key.
    mask = entries.new_zeros(*entries.shape[:-1], keys + 1, dtype=torch.bool)
    return mask.scatter_(-1, entries.masked_fill(entries < 0, keys).long(), True)[..., :keys]


def of_blocks(
    module: Any, block_indices: Tensor, k: Tensor, mask: Tensor | None, keywords: dict[str, Any]
) -> dict[str, Any]:
    """All the mask's options, for a layer that leaves causality and padding to its backend."""
    if TOKEN_COUNTS not in keywords or keywords.get("cu_seq_lens_q") is not None:
        raise ValueError(
            "this model passes block_indices for packed sequences, or with no word of its padding; use "
            'attn_implementation="eager"'
        )
    key_list, counts = KeyList(block_indices, keys=module.indexer.block_size), keywords[TOKEN_COUNTS]
    if counts is None or counts.ndim != 2:  # transformers 5.17 has a plain mask
        if mask is not None:
            mask = mask if mask.dtype == torch.bool else mask == 0  # as the model reads it
            require(mask[..., -1, :-1] | ~mask[..., -1, 1:], _SCORES_PADDING)
        return {"key_list": key_list, "mask": mask}
    # The counts end at the last query, and start below 0 by a static cache's unused slots.
    steps = (torch.arange(k.shape[1], device=k.device) - counts[:, :1]).clamp(max=counts.shape[1] - 2)
    is_token, lengths = counts.diff().gather(1, steps) > 0, counts[:, 0] + counts.shape[1] - 1
    return {"key_list": key_list, "mask": is_token[:, None, None], "kv_lengths": lengths, "causal": True}


def pass_token_counts_on(layer: Module) -> None:
    """MiniMax M3 gives its mask, the running counts of real tokens, to its indexer but not to a backend."""
    if _add_token_counts not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_add_token_counts, with_kwargs=True)


def _add_token_counts(layer: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if layer.config._attn_implementation != "foveal" or layer.indexer is None:
        return args, keywords
    return args, keywords | {TOKEN_COUNTS: keywords.get("attention_mask")}

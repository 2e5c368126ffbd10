"""The paged cache of transformers' continuous batching, as the arguments of Foveal's calls.

A layer calls the cache's `update` and then the backend, with one dict of keywords. `update` adds a `Call` to that dict.
Nothing here reads a tensor on the host, so a step can be captured in a CUDA graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from foveal._api._attention import FEWEST_SHARING_SEQUENCES, attend, find_prefixes
from foveal._api._cache import CacheOfOneCall, KVCache

KEYWORD = "foveal_call"


@dataclass
class Call:
    """With `pages`, k and v are the step's new tokens. Without, they are all the keys that the step sees, packed."""

    options: dict[str, Any]
    pages: KVCache | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # all layers' pages are views of one tensor of bytes
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: dict[str, Any]) -> Tensor:
        """Takes [1, heads, T, channels], and returns [1, T, heads, channels]."""
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        # An append is safe: transformers shares a page only after the step that fills the page.
        out: Tensor = attend(q, k, v, self.pages, scores | self.options | {"causal": True})
        return out[None]


class PagedCache(PagedAttentionCache):
    """Full layers read their pages in place. transformers gathers for the rest: a window's ring, and MLA's latents."""

    reads_in_place: bool
    _lengths: Tensor
    _table: Tensor
    _prefixes: Tensor | None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        require_foveal(self.config)
        group: Any = self.layer_to_allocator[layer_idx]
        offsets, longest = kwargs["cu_seq_lens_k"][group.layer_type], kwargs["max_length_k"][group.layer_type]
        slots, tables = kwargs["read_index"][group.index], kwargs["block_table"]
        options = {"q_offsets": kwargs["cu_seq_lens_q"], "max_q_len": kwargs["max_length_q"]}

        # A step of whole prompts has neither a table nor slots to read.
        if self.reads_in_place and group.supports_block_table and (tables is not None or slots.numel()):
            # A layer's K and V views also span the block's other pages, so they overlap. Keep one page of each block.
            pages_per_block = group.block_physical_stride // group.tokens_per_page
            k, v = (pool[::pages_per_block] for pool in group.get_cache_for_block_table(layer_idx))
            if is_first := layer_idx == group.layer_indices[0]:  # the group's later layers share these
                self._lengths = offsets.diff()
                if tables is None:
                    self._table = _table_of(slots, offsets, longest, group)
                else:
                    self._table = tables[group.index] // pages_per_block
            pages = CacheOfOneCall(k, v, self._lengths, page_table=self._table, lengths_include_new=True)
            if is_first:
                may_share = self.allow_block_sharing and len(self._lengths) >= FEWEST_SHARING_SEQUENCES
                self._prefixes = find_prefixes(pages) if may_share else None
            kwargs[KEYWORD] = Call(options | {"prefixes": self._prefixes}, pages)
            return key_states, value_states

        # transformers caps a padded bound at the cache's size, which a window's keys and a long chunk can exceed.
        options.update(kv_offsets=offsets, max_kv_len=longest if longest < self.max_tokens_read else None)
        kwargs[KEYWORD] = Call(options | {"window": getattr(group, "sliding_window", None)})
        gathered: tuple[Tensor, Tensor] = super().update(key_states, value_states, layer_idx, kwargs)
        return gathered


def call_of(layer: torch.nn.Module, keywords: dict[str, Any], mask: Tensor | None, bias: Tensor | None) -> Call:
    """The call that `update` left for a layer."""
    call: Call | None = keywords.get(KEYWORD)
    if call is None:
        raise refusal(layer, "the layer attends to keys that it did not store in Foveal's paged cache")
    if mask is not None or bias is not None:
        raise refusal(layer, "the layer has a mask or a position bias of its own")
    return call


def refusal(module: torch.nn.Module, reason: str) -> ValueError:
    return ValueError(f"{type(module).__name__} cannot run continuous batching on Foveal: {reason}; use model.generate")


def _table_of(slots: Tensor, offsets: Tensor, longest: int, group: Any) -> Tensor:
    """The page table of a step with prompts, for which transformers lists only each key's slot."""
    first_keys = offsets[:-1, None] + torch.arange(0, longest, group.tokens_per_page, device=slots.device)
    first_slots = slots[first_keys.clamp(max=len(slots) - 1)]  # the entries past a length go unread
    table: Tensor = first_slots // group.block_physical_stride
    return table.int()


def require_foveal(config: Any) -> None:
    """Another backend would get no mask from Foveal's manager, and attend across requests."""
    if (name := config._attn_implementation) != "foveal":
        raise ValueError(
            f'the model has switched to "{name}", but its continuous batching manager was made for Foveal; stop the '
            "manager, and call model.destroy_cached_continuous_batching_manager()"
        )

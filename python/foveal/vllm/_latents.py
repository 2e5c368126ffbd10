"""The cache of an MLA layer, dense or sparse: its formats, and the write."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import DS_MLA_STATE_CONTENT_BYTES

from foveal._api._attention import write_cache
from foveal._api._cache import CacheOfOneCall, KVCache
from foveal._api._sweep import blank
from foveal.vllm._layer import FP8_CACHES
from foveal.vllm._start import Limits

RECORDS = "fp8_ds_mla"
# The arguments that vLLM gives to every MLA layer's implementation, and that are no options.
SIZES = (
    *("num_heads", "head_size", "scale", "num_kv_heads", "kv_cache_dtype", "kv_b_proj"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim"),
)
PLAIN_ARGUMENTS = (*SIZES, "attn_type", "q_lora_rank")


def joined(parts: Sequence[Tensor]) -> Tensor:
    """A latent's channels and then RoPE's, of which a model may have none."""
    parts = [part for part in parts if part.shape[-1]]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class LatentCache:
    """A base of each MLA layer's implementation."""

    head_size: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    kv_cache_dtype: str

    def view(self, pool: Tensor, scale: Tensor, *, is_latent: bool) -> KVCache:
        """`pool` is [pages, page size, the latent's channels and then RoPE's, or a record's bytes].

        As a latent cache, K is a whole token and V its latent. Otherwise K is the latent and V is the rest.
        """
        pages = pool.unsqueeze(2)
        scales: dict[str, Any] = {}
        if self.kv_cache_dtype in FP8_CACHES:
            pages = pages.view(FP8_CACHES[self.kv_cache_dtype])
            scales = {"k_scale": scale, "v_scale": None if is_latent else scale}
        latents = pages[..., : self.kv_lora_rank]
        k, v = (pages, latents) if is_latent else (latents, pages[..., self.kv_lora_rank :])
        return CacheOfOneCall(k, v, lengths_include_new=True, **scales)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """Stores a token's two parts as K and V, which saves a kernel that would join them. A record is made whole."""
        if kv_cache.numel() == 0:  # vLLM is measuring its memory
            return
        slots = slot_mapping.flatten()
        tokens = slots.shape[0]  # a piecewise graph pads the tokens, and not their slots
        parts = kv_c_normed[:tokens, None], k_pe[:tokens].view(tokens, 1, self.qk_rope_head_dim)
        if self.kv_cache_dtype == RECORDS or self.qk_rope_head_dim == 0:
            write_cache(joined(parts), None, self.view(kv_cache, k_scale, is_latent=True), slots)
        else:
            write_cache(*parts, self.view(kv_cache, k_scale, is_latent=False), slots)

    def blank_cache(self, limits: Limits, batch: int) -> KVCache:
        """With no memory, for the planner."""
        dtype, width = self._stored_token(limits.dtype)
        pool = blank(dtype, limits.table_width, limits.page_size, width)
        cache = self.view(pool, blank(torch.float32, 1), is_latent=True)
        cache.lengths, cache.page_table = blank(torch.int32, batch), blank(torch.int32, batch, limits.table_width)
        return cache

    def write_nothing(self, limits: Limits, scale: Tensor, device: torch.device) -> None:
        """Which compiles the write."""
        dtype, width = self._stored_token(limits.dtype)
        pool = torch.zeros(2, limits.page_size, width, dtype=dtype, device=device)
        latents, rotated = pool.new_zeros(2, self.head_size, dtype=limits.dtype).tensor_split([self.kv_lora_rank], -1)
        self.do_kv_cache_update(latents, rotated, pool, torch.full((2,), -1, device=device), self.kv_cache_dtype, scale)

    def _stored_token(self, model_dtype: torch.dtype) -> tuple[torch.dtype, int]:
        """The layer decides the format, whatever dtype the spec has."""
        if self.kv_cache_dtype == RECORDS:
            return torch.uint8, DS_MLA_STATE_CONTENT_BYTES[RECORDS]
        return torch.uint8 if self.kv_cache_dtype in FP8_CACHES else model_dtype, self.head_size

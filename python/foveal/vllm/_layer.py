"""One attention layer: vLLM's arguments, as Foveal's."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import get_dcp_group
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImpl

from foveal._api._attention import attend, merge, write_cache
from foveal._api._cache import CacheOfOneCall, KVCache
from foveal._api._options import Alibi
from foveal.vllm._faults import FaultCheck
from foveal.vllm._nvfp4 import NVFP4, view_nvfp4

FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def refuse_options(names: Collection[str]) -> None:
    if names:
        raise NotImplementedError(f"Foveal does not support this model's attention options: {', '.join(names)}")


@dataclass
class Step:
    """The attention metadata, under the names that vLLM's own code may read.

    The tensors are vLLM's buffers, so a captured graph sees each step's values.
    """

    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int | None
    block_table: Tensor
    causal: bool | Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    is_sharded: bool = False  # under decode context parallelism `seq_lens` count only this rank's older keys
    prefixes: Tensor | None = None


class Impl(FaultCheck, AttentionImpl):
    supports_dcp = can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse_options(others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.sliding_window, self.sinks = float(scale), sliding_window, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.logits_soft_cap, self.kv_cache_dtype, self.attn_type = logits_soft_cap, kv_cache_dtype, attn_type
        self.has_cache = attn_type not in ("encoder", "encoder_only")
        self.options = {causal: self._options(causal) for causal in (False, True)}
        self._kv_view_cache: tuple[Tensor, KVCache] | None = None  # vLLM clears this name when it frees a cache

    def _options(self, causal: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": causal, "scale": self.scale}
        if self.sliding_window and self.attn_type != "encoder_decoder":
            options["window"] = self.sliding_window - 1, 0 if causal else self.sliding_window - 1
        if self.logits_soft_cap:
            options["softcap"] = self.logits_soft_cap
        if self.alibi_slopes is not None:
            options["alibi"] = Alibi(self.alibi_slopes, symmetric=not causal)
        if self.sinks is not None:
            options["sinks"] = self.sinks
        if envs.VLLM_BATCH_INVARIANT:
            options["batch_invariant"] = True
        return options

    def view(self, pool: Tensor, k_scale: Tensor, v_scale: Tensor) -> KVCache:
        """`pool` is [pages, Hkv, page size, K's channels and then V's]. Making the view allocates nothing."""
        scales: dict[str, Any] = {"k_scale": k_scale, "v_scale": v_scale}
        if self.kv_cache_dtype == NVFP4:
            return view_nvfp4(pool, self.head_size, **scales)
        is_fp8 = self.kv_cache_dtype in FP8_CACHES
        pages = pool.transpose(1, 2).view(FP8_CACHES.get(self.kv_cache_dtype, pool.dtype))
        k, v = pages[..., : self.head_size], pages[..., self.head_size :]
        return CacheOfOneCall(k, v, lengths_include_new=True, **scales if is_fp8 else {})

    def _kept_view(self, layer: Any, pool: Tensor) -> KVCache:
        if self._kv_view_cache is None or self._kv_view_cache[0] is not pool:
            if owner := getattr(layer, "kv_sharing_target_layer_name", None):  # whose scales the stored values have
                layer = get_forward_context().no_compile_layers[owner]
            self._kv_view_cache = pool, self.view(pool, layer._k_scale, layer._v_scale)
        return self._kv_view_cache[1]

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if not self.has_cache:
            return
        if (tokens := slots.shape[0]) != key.shape[0]:  # a piecewise graph pads the tokens, and not their slots
            key, value = key[:tokens], value[:tokens]
        write_cache(key, value, self._kept_view(layer, kv_cache), slots)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Foveal's vLLM backend does not fuse the quantisation of the output")
        step = attn_metadata
        if step is None:  # vLLM is measuring its memory
            return output.zero_()
        call = {"q_offsets": step.query_start_loc, "max_q_len": step.max_query_len, "out": output}
        if not self.has_cache:
            attend(query, key, value, None, self.options[False] | call | {"max_kv_len": step.max_query_len})
        else:
            cache = self._kept_view(layer, kv_cache)
            cache.lengths, cache.page_table, call["max_kv_len"] = step.seq_lens, step.block_table, step.max_seq_len
            if isinstance(step.causal, Tensor):
                self._attend_by_request(query, cache, step.causal, call)
            elif step.is_sharded:
                self._attend_across_ranks(query, key, value, cache, step.causal, call)
            else:
                if step.prefixes is not None:
                    call["prefixes"] = step.prefixes
                attend(query, None, None, cache, self.options[step.causal] | call)
        self.check_status()
        return output

    def _attend_by_request(self, q: Tensor, cache: KVCache, is_causal: Tensor, call: dict[str, Any]) -> None:
        """One call for each kind of request, in which the others have no keys, and so get zeros."""
        lengths: Any = cache.lengths
        cache.lengths = lengths * (is_causal[: len(lengths)] != 0)
        out = attend(q, None, None, cache, self.options[True] | call)
        cache.lengths = lengths - cache.lengths
        out += attend(q, None, None, cache, self.options[False] | call | {"out": None})

    def _attend_across_ranks(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KVCache, causal: bool, call: dict[str, Any]
    ) -> None:
        """A rank attends with every rank's heads to its share of the older keys, and with its own to the new ones."""
        group = get_dcp_group()
        call, out = call | {"out": None, "return_lse": True}, call["out"]
        shard, shard_lse = attend(group.all_gather(q.contiguous(), 1), None, None, cache, self.shard_options() | call)
        new, new_lse = attend(q, k, v, None, self.options[causal] | call | {"max_kv_len": call["max_q_len"]})
        own = slice(group.rank_in_group * self.num_heads, (group.rank_in_group + 1) * self.num_heads)
        shards, lses = group.all_gather(shard[None], 0)[:, :, own], group.all_gather(shard_lse[None], 0)[:, own]
        merge([new, *shards], [new_lse, *lses], out=(out, torch.empty_like(new_lse)))

    def shard_options(self) -> dict[str, Any]:
        return self.options[False] | {"sinks": None}  # the sinks join the new keys, so that they count once

"""One sparse MLA layer. vLLM's indexer picks each token's keys, and vLLM absorbs the projections for every token.

The indexer has a row for each token of the step, and a key list has one for each query of a sequence. The two agree if
each token is a sequence, so the rows are read where they lie, and no kernel turns them into slots.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer, SparseMLACommonMetadata
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.platforms import current_platform

from foveal._api._attention import attend
from foveal._api._options import KeyList
from foveal.vllm._faults import FaultCheck
from foveal.vllm._latents import PLAIN_ARGUMENTS, RECORDS, SIZES, LatentCache, joined
from foveal.vllm._layer import FP8_CACHES, refuse_options

TOKENS_OF_A_CALL = 1024  # Hopper's kernel takes a key list for this many sequences
_RECORD_CHANNELS = 512, 64


@dataclass(kw_only=True)
class SparseStep(SparseMLACommonMetadata):
    """The attention metadata. What it adds has a row for each token."""

    q_lengths: Tensor  # 0 for padding, whose row of the indexer's may hold anything
    lengths: Tensor
    first_table: Tensor  # of the first call alone: all rows of a long step could take a gigabyte

    def calls(self) -> Iterator[tuple[slice, Tensor]]:
        """The tokens of each, and their page table."""
        for start in range(0, self.num_actual_tokens, TOKENS_OF_A_CALL):
            rows = slice(start, min(start + TOKENS_OF_A_CALL, self.num_actual_tokens))
            yield rows, self.block_table.index_select(0, self.req_id_per_token[rows]) if start else self.first_table


class SparseImpl(FaultCheck, LatentCache, MLACommonBaseImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = supports_pcp = False

    def __init__(
        self,
        *,
        indexer: Any = None,
        topk_indices_buffer: Tensor | None = None,
        index_group_builder: Any = None,  # it shares the slots of a list among layers, and there are none to share
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> None:
        refuse_options([name for name, value in arguments.items() if not (value is None or name in PLAIN_ARGUMENTS)])
        super().__init__(**{name: arguments[name] for name in SIZES})
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        self.sinks = sinks
        if obstacle := self._obstacle(indexer, kv_sharing_target_layer_name is not None):
            raise NotImplementedError(f"Foveal does not support sparse MLA {obstacle}")

    def _obstacle(self, indexer: Any, shares_cache: bool) -> str | None:
        if current_platform.is_cpu() and isinstance(getattr(indexer, "indexer_op", None), SparseAttnIndexer):
            return "on the CPU, where vLLM's indexer does not run"
        if self.topk_indices_buffer is None:
            return "with neither an indexer nor a topk_indices_buffer"
        if self.kv_cache_dtype == RECORDS and (self.kv_lora_rank, self.qk_rope_head_dim) != _RECORD_CHANNELS:
            return f"with {RECORDS} unless the latent has 512 channels and RoPE 64; use --kv-cache-dtype auto or fp8"
        if shares_cache and self.kv_cache_dtype in FP8_CACHES:
            return f"with layers that share an fp8 cache and each have a scale; use --kv-cache-dtype auto or {RECORDS}"
        return None

    def record_logical_topk_ready(self) -> None:
        """vLLM's own backends start to convert the lists here."""

    def options(self, picks: Tensor, q_lengths: Tensor) -> dict[str, Any]:
        """`picks` is [tokens, entries]. Causality is the indexer's: it lists no key that lies ahead."""
        keys = KeyList(picks[:, None, None])
        return {"key_list": keys, "q_lengths": q_lengths, "causal": False, "scale": self.scale, "sinks": self.sinks}

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[Tensor, None]:
        step, parts = attn_metadata, q if isinstance(q, tuple) else (q,)
        out = parts[0].new_empty(*parts[0].shape[:2], self.kv_lora_rank)
        cache = self.view(kv_c_and_k_pe_cache, layer._k_scale, is_latent=True)
        for rows, table in step.calls():
            cache.lengths, cache.page_table = step.lengths[rows], table
            call = self.options(self.topk_indices_buffer[rows], step.q_lengths[rows]) | {"out": out[rows, None]}
            attend(joined([part[rows, None] for part in parts]), None, None, cache, call)
        self.check_status()
        return out, None

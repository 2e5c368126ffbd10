"""Serves the MLA layers that share a page table, as `Builder` does the others."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder, QueryLenSupport
from vllm.v1.attention.backend import AttentionCGSupport

from foveal._api._sweep import Call, blank
from foveal.vllm._layer import FP8_CACHES
from foveal.vllm._mla_layer import Decodes, MlaPrefill
from foveal.vllm._start import Limits, StartUp


class MlaBuilder(StartUp, MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    # Absorbed attention has 3.4 times the arithmetic for each query, and saves expanding the keys, so it pays only
    # for few queries. Hopper's packed rows take any number, but on other GPUs this is what the decode kernel takes.
    # vLLM raises the threshold to fit a draft.
    reorder_batch_threshold = 16

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        self.layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._prefills = vllm_config.attention_config.mla_prefill_backend is None  # or the user has named another
        for layer in self.layers if self._prefills else ():
            sizes = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
            layer.prefill_backend = MlaPrefill(layer.num_heads, layer.impl.scale, *sizes, vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._drafts = any(layer.is_draft_layer for layer in self.layers)
        self.start(device)

    def obstacle(self) -> str | None:
        config = self.vllm_config
        if self._prefills and config.attention_config.use_prefill_query_quantization:
            return "use_prefill_query_quantization"
        is_fp8 = any(layer.impl.kv_cache_dtype in FP8_CACHES for layer in self.layers)
        if self.device.type == "cpu" and is_fp8 and self.splits_prompts():
            return (
                "an FP8 cache for MLA on the CPU with chunked prefill or prefix caching, since vLLM cannot expand its "
                "latents there; pass --no-enable-chunked-prefill --no-enable-prefix-caching"
            )
        return None

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decodes:
        return Decodes(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            query_start_loc=query_start_loc_device,
            max_query_len=int(max_query_len),
            max_seq_len=None if self._drafts else int(max_seq_len),  # a drafter's lengths grow on the device
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        step = super().build_for_cudagraph_capture(common_attn_metadata)
        step.decode.max_seq_len = None  # a replay may have any length that the page table holds
        return step

    def kind_of(self, layer: Any) -> tuple[Any, ...]:
        impl = layer.impl
        return (
            impl.num_heads,
            impl.qk_nope_head_dim,
            impl.kv_lora_rank,
            impl.v_head_dim,
            impl.scale,
            impl.kv_cache_dtype,
        )

    def largest_calls(self, layer: Any, limits: Limits) -> Iterator[Call]:
        impl, dtype, batch = layer.impl, limits.dtype, limits.sequences
        packed = {"q_offsets": blank(torch.int32, batch + 1), "scale": impl.scale}

        cache, drafts = impl.blank_cache(limits, batch), self.reorder_batch_threshold
        q = blank(dtype, batch * drafts, self.dcp_world_size * impl.num_heads, impl.head_size)
        for causal in (True, False) if self.non_causal_multi_token_decode else (True,):
            yield Call(q, None, None, cache, packed | {"max_q_len": drafts, "causal": causal})

        if self._prefills:
            rows, chunk = batch - 1 + limits.tokens, self.chunked_prefill_workspace_size
            q = blank(dtype, rows, impl.num_heads, impl.qk_head_dim)
            for keys, options in (rows, {"causal": True}), (chunk, {"kv_offsets": packed["q_offsets"]}):
                k, v = (blank(dtype, keys, impl.num_heads, size) for size in (impl.qk_head_dim, impl.v_head_dim))
                yield Call(q, k, v, None, packed | {"max_q_len": limits.tokens} | options)

    def run_single_kernels(self, layer: Any, limits: Limits, device: torch.device) -> None:
        layer.impl.write_nothing(limits, layer._k_scale, device)

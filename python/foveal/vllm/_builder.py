"""Serves the layers that share a page table: checks and compiles for them at start-up, and describes each step."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from foveal._api._attention import FEWEST_SHARING_SEQUENCES, merge, write_cache
from foveal._api._sweep import Call, blank
from foveal._runtime._launch import find_prefixes, new_prefixes
from foveal.vllm._layer import Step
from foveal.vllm._nvfp4 import NVFP4, head_bytes, nvfp4_obstacle
from foveal.vllm._start import Limits, StartUp, blanked


class Builder(StartUp, AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        known = vllm_config.compilation_config.static_forward_context
        self.layers = [known[name] for name in layer_names if name in known]
        self._ranks, self._rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self._drafts = any(layer.is_draft_layer for layer in self.layers)
        self.supports_draft_decode_metadata_update = self._ranks == 1
        if self._ranks > 1:
            self._shard_lengths = torch.zeros(self.limits().sequences, dtype=torch.int32, device=device)
        self._prefixes = None
        if self._may_share_pages():
            self._prefixes = new_prefixes(torch.empty(self.limits().sequences, device=device))
        self.start(device)

    def _may_share_pages(self) -> bool:
        impls = [layer.impl for layer in self.layers]
        sees_all = all(impl.attn_type == "decoder" and not impl.sliding_window for impl in impls)
        if any(impl.kv_cache_dtype == NVFP4 for impl in impls):  # a call with block scales shares nothing
            return False
        is_caching = self.vllm_config.cache_config.enable_prefix_caching
        return is_caching and sees_all and self._ranks == 1 and self.limits().sequences >= FEWEST_SHARING_SEQUENCES

    def obstacle(self) -> str | None:
        config = self.vllm_config
        if any(getattr(layer, "doc_range_segments", False) for layer in self.layers):
            return "this model's bidirectional document ranges"
        if envs.VLLM_BATCH_INVARIANT and self.splits_prompts():
            return (
                "VLLM_BATCH_INVARIANT with chunked prefill or prefix caching, under which other requests decide where "
                "a prompt is cut; pass --no-enable-chunked-prefill --no-enable-prefix-caching"
            )
        if obstacle := nvfp4_obstacle(self.layers, config.cache_config.kv_cache_layout):
            return obstacle
        if self._ranks == 1:
            return None
        found = {
            "a sliding window": any(layer.impl.sliding_window for layer in self.layers),
            "ALiBi": any(layer.impl.alibi_slopes is not None for layer in self.layers),
            "layers that share a cache": any(layer.kv_sharing_target_layer_name for layer in self.layers),
            "cross or encoder attention": any(layer.attn_type != "decoder" for layer in self.layers),
            "a diffusion model": config.diffusion_config is not None,
            "--dcp-comm-backend a2a": config.parallel_config.dcp_comm_backend == "a2a",
        }
        return next((f"decode context parallelism with {name}" for name, is_found in found.items() if is_found), None)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        lengths = common.seq_lens
        if self._ranks > 1:
            interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
            older = (lengths - common.query_start_loc.diff()).clamp_(min=0)
            shard = get_dcp_local_seq_lens(older, self._ranks, self._rank, interleave)
            lengths = self._shard_lengths[: len(shard)].copy_(shard)  # a captured graph holds this address
        table, prefixes = common.block_table_tensor, None
        # Chunked local attention makes a sequence of each chunk, and so can exceed the scheduler's limit.
        if self._prefixes is not None and FEWEST_SHARING_SEQUENCES <= len(lengths) <= len(self._prefixes):
            prefixes = find_prefixes(table, lengths, self.kv_cache_spec.block_size, self._prefixes[: len(lengths)])
        return Step(
            query_start_loc=common.query_start_loc,
            max_query_len=int(common.max_query_len),
            seq_lens=lengths,
            max_seq_len=None if self._drafts else int(common.max_seq_len),  # a drafter's lengths grow on the device
            block_table=table,
            causal=common.causal,
            slot_mapping=common.slot_mapping,
            num_actual_tokens=common.num_actual_tokens,
            is_sharded=self._ranks > 1,
            prefixes=prefixes,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step = self.build(0, common_attn_metadata)
        step.max_seq_len = None  # a replay may have any length that the page table holds
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Only a step's prefixes follow from the lengths, and they stay right as those change."""

    def kind_of(self, layer: Any) -> tuple[Any, ...]:
        impl = layer.impl
        heads = impl.num_heads, impl.num_kv_heads, impl.head_size, layer.head_size_v
        scores = impl.scale, impl.sliding_window, impl.logits_soft_cap, *impl.options[True]
        return *heads, *scores, impl.kv_cache_dtype, impl.attn_type

    def largest_calls(self, layer: Any, limits: Limits) -> Iterator[Call]:
        impl, dtype, batch = layer.impl, limits.dtype, limits.sequences
        rows = batch - 1 + limits.tokens
        q, k = (blank(dtype, rows, heads, impl.head_size) for heads in (impl.num_heads, impl.num_kv_heads))
        v = blank(dtype, rows, impl.num_kv_heads, layer.head_size_v)
        packed = {"q_offsets": blank(torch.int32, batch + 1), "max_q_len": limits.tokens}
        on_host = {causal: blanked(options) | packed for causal, options in impl.options.items()}
        if not impl.has_cache:
            yield Call(q, k, v, None, on_host[False])
            return

        pool = blank(layer.kv_cache_torch_dtype, limits.table_width, *_page_shape(layer, limits))
        scales = (blank(torch.float32, scale.numel()) for scale in (layer._k_scale, layer._v_scale))
        cache = impl.view(pool, *scales)
        cache.lengths, cache.page_table = blank(torch.int32, batch), blank(torch.int32, batch, limits.table_width)
        causalities = [False] if impl.attn_type != "decoder" else [True, False] if self._may_look_ahead() else [True]
        for causal in causalities:
            yield (
                Call(q, k, v, None, on_host[causal]) if self._ranks > 1 else Call(q, None, None, cache, on_host[causal])
            )
            if self._prefixes is not None:
                yield Call(
                    q, None, None, cache, on_host[causal] | {"prefixes": blank(torch.int32, *self._prefixes.shape)}
                )
        if self._ranks > 1:
            all_heads = blank(dtype, rows, self._ranks * impl.num_heads, impl.head_size)
            yield Call(all_heads, None, None, cache, impl.shard_options() | packed)

    def _may_look_ahead(self) -> bool:
        """Whether a decoder's step may be other than causal. vLLM subclasses the builder in order to change that."""
        config = self.vllm_config
        asked = config.attention_config.use_non_causal or config.diffusion_config is not None
        return bool(asked or self._drafts or type(self) is not Builder)

    def run_single_kernels(self, layer: Any, limits: Limits, device: torch.device) -> None:
        impl = layer.impl
        if not impl.has_cache:
            return
        pool = torch.zeros(2, *_page_shape(layer, limits), dtype=layer.kv_cache_torch_dtype, device=device)
        k, v = (
            pool.new_zeros(2, impl.num_kv_heads, size, dtype=limits.dtype)
            for size in (impl.head_size, layer.head_size_v)
        )
        cache = impl.view(pool, layer._k_scale, layer._v_scale)
        write_cache(k, v, cache, torch.full((2,), -1, device=device))
        if self._ranks > 1:
            parts = self._ranks + 1
            merge([v] * parts, [v.new_zeros(impl.num_kv_heads, 2, dtype=torch.float32)] * parts)


def _page_shape(layer: Any, limits: Limits) -> tuple[int, int, int]:
    impl, sizes = layer.impl, (layer.head_size, layer.head_size_v)
    return impl.num_kv_heads, limits.page_size, head_bytes(*sizes) if impl.kv_cache_dtype == NVFP4 else sum(sizes)

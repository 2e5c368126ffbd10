"""Serves the layers that share a page table: checks and compiles for them at start-up, and describes each step."""

from typing import Any

import torch
from vllm import envs
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from foveal import _core
from foveal._runtime._launch import status
from foveal.vllm._layer import Impl, Step
from foveal.vllm._warmup import Limits, warm_up

_logger = init_logger("vllm.foveal")


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        _logger.info_once("Using Foveal %s as the attention backend.", _core.VERSION)
        known = vllm_config.compilation_config.static_forward_context
        self.layers = [known[name] for name in layer_names if name in known]
        self._ranks, self._rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self._drafts = any(layer.is_draft_layer for layer in self.layers)
        self.supports_draft_decode_metadata_update = self._ranks == 1
        if obstacle := self._obstacle():
            raise NotImplementedError(f"Foveal does not support {obstacle}")
        if self._ranks > 1:
            self._shard_lengths = torch.zeros(self.limits().sequences, dtype=torch.int32, device=device)
        if device.type == "cuda":  # a CPU compiles nothing, and raises at a bad value
            warm_up(self.layers, self.limits(), device)
            watch_faults(known.values(), status(device))

    def _obstacle(self) -> str | None:
        config = self.vllm_config
        if any(getattr(layer, "doc_range_segments", False) for layer in self.layers):
            return "this model's bidirectional document ranges"
        splits_prompts = config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
        if envs.VLLM_BATCH_INVARIANT and splits_prompts:
            return (
                "VLLM_BATCH_INVARIANT with chunked prefill or prefix caching, under which other requests decide where "
                "a prompt is cut; pass --no-enable-chunked-prefill --no-enable-prefix-caching"
            )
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

    def limits(self) -> Limits:
        config = self.vllm_config
        scheduler, longest = config.scheduler_config, config.model_config.max_model_len
        if config.model_config.is_encoder_decoder:
            longest = max(longest, scheduler.max_num_encoder_input_tokens)
        return Limits(
            dtype=config.model_config.dtype,
            sequences=scheduler.max_num_seqs,
            tokens=scheduler.max_num_batched_tokens,
            keys=longest,
            page_size=self.kv_cache_spec.block_size,
            ranks=self._ranks,
            # vLLM subclasses the builder in order to change a step's causality.
            may_look_ahead=type(self) is not Builder
            or self._drafts
            or config.attention_config.use_non_causal
            or config.diffusion_config is not None,
        )

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        lengths = common.seq_lens
        if self._ranks > 1:
            interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
            older = (lengths - common.query_start_loc.diff()).clamp_(min=0)
            shard = get_dcp_local_seq_lens(older, self._ranks, self._rank, interleave)
            lengths = self._shard_lengths[: len(shard)].copy_(shard)  # a captured graph holds this address
        return Step(
            query_start_loc=common.query_start_loc,
            max_query_len=int(common.max_query_len),
            seq_lens=lengths,
            max_seq_len=None if self._drafts else int(common.max_seq_len),  # a drafter's lengths grow on the device
            block_table=common.block_table_tensor,
            causal=common.causal,
            slot_mapping=common.slot_mapping,
            num_actual_tokens=common.num_actual_tokens,
            is_sharded=self._ranks > 1,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step = self.build(0, common_attn_metadata)
        step.max_seq_len = None  # a replay may have any length that the page table holds
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing that follows from the lengths."""


def watch_faults(layers: Any, faults: torch.Tensor) -> None:
    """The status keeps its bits, so only the last layer of each kind need look. `layers` are in the model's order."""
    ours = [layer for layer in layers if isinstance(getattr(layer, "impl", None), Impl)]
    for layer in {(layer.is_draft_layer, layer.attn_type): layer for layer in ours}.values():
        layer.impl.status = faults

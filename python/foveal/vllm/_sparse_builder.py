"""Serves the sparse MLA layers that share a page table, and describes each step token by token."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, max_decode_query_len
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from foveal._api._sweep import Call, blank
from foveal.vllm._sparse_layer import TOKENS_OF_A_CALL, SparseStep
from foveal.vllm._start import Limits, StartUp, blanked


class SparseBuilder(StartUp, AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    requires_block_table_width = supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device, block_table_width: int
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self.reorder_batch_threshold = max_decode_query_len(vllm_config)

        # A captured graph holds these addresses.
        tokens = self.limits().tokens
        self._tokens = torch.arange(tokens, dtype=torch.int32, device=device)
        self._requests, self._q_lengths, self._lengths = (torch.zeros_like(self._tokens) for _ in range(3))
        self._table = self._tokens.new_zeros(min(tokens, TOKENS_OF_A_CALL) * block_table_width)
        self.start(device)

    def obstacle(self) -> str | None:
        """The backend and the layers have refused all that there is to refuse."""
        return None

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseStep:
        common = common_attn_metadata
        tokens, table = common.num_actual_tokens, common.block_table_tensor
        rows, width = min(tokens, TOKENS_OF_A_CALL), table.shape[1]
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(common, self.reorder_batch_threshold)
        step = SparseStep(
            num_reqs=common.num_reqs,
            num_actual_tokens=tokens,
            num_decodes=decodes,
            num_prefills=prefills,
            num_decode_tokens=decode_tokens,
            query_start_loc=common.query_start_loc,
            max_query_len=common.max_query_len,
            seq_lens=common.seq_lens,
            max_seq_len=common.max_seq_len,
            slot_mapping=common.slot_mapping,
            block_table=table,
            block_size=self.kv_cache_spec.block_size,
            topk_tokens=self.layers[0].impl.topk_indices_buffer.shape[1],
            req_id_per_token=self._requests[:tokens],
            q_lengths=self._q_lengths[:tokens],
            lengths=self._lengths[:tokens],
            first_table=self._table[: rows * width].view(rows, width),
        )
        self.update_draft_decode_metadata(step)
        return step

    def update_draft_decode_metadata(self, metadata: SparseStep) -> None:
        """Gives each token its request's length and pages. It reads only the device, so a drafter's graph holds it."""
        step, requests = metadata, metadata.req_id_per_token
        tokens, ends = self._tokens[: step.num_actual_tokens], step.query_start_loc[1:]
        torch.lt(tokens, ends[-1:], out=step.q_lengths)
        torch.searchsorted(ends[:-1], tokens, right=True, out_int32=True, out=requests)  # padding joins the last one
        torch.index_select(step.seq_lens, 0, requests, out=step.lengths)
        torch.index_select(step.block_table, 0, requests[:TOKENS_OF_A_CALL], out=step.first_table)

    def kind_of(self, layer: Any) -> tuple[Any, ...]:
        impl = layer.impl
        sizes = impl.num_heads, impl.head_size, impl.kv_lora_rank, impl.topk_indices_buffer.shape[1]
        return *sizes, impl.scale, impl.sinks is None, impl.kv_cache_dtype

    def largest_calls(self, layer: Any, limits: Limits) -> Iterator[Call]:
        impl, batch = layer.impl, min(limits.tokens, TOKENS_OF_A_CALL)
        q = blank(limits.dtype, batch, 1, impl.num_heads, impl.head_size)
        picks = blank(torch.int32, batch, impl.topk_indices_buffer.shape[1])
        options = blanked(impl.options(picks, blank(torch.int32, batch)))
        yield Call(q, None, None, impl.blank_cache(limits, batch), options)

    def run_single_kernels(self, layer: Any, limits: Limits, device: torch.device) -> None:
        layer.impl.write_nothing(limits, layer._k_scale, device)

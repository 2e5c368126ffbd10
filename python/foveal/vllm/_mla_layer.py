"""One MLA layer. vLLM does the projections: it absorbs them for decode, and expands the latents for prefill."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonDecodeMetadata, MLACommonImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from foveal._api._attention import attend
from foveal.vllm._faults import FaultCheck
from foveal.vllm._latents import PLAIN_ARGUMENTS, LatentCache, joined
from foveal.vllm._layer import refuse_options


@dataclass
class Decodes(MLACommonDecodeMetadata):
    """The step's requests with few new tokens. Under decode context parallelism `seq_lens` count this rank's keys."""

    query_start_loc: Tensor
    max_query_len: int
    max_seq_len: int | None


class MlaImpl(FaultCheck, LatentCache, MLACommonImpl):
    supports_dcp = can_return_lse_for_decode = True
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        # vLLM's prefill would ignore a window or a softcap.
        refuse_options([name for name, value in arguments.items() if not (value is None or name in PLAIN_ARGUMENTS)])
        super().__init__(**arguments)
        self.supports_quant_query_input = False  # q keeps its 16 bits over an FP8 cache

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(q, tuple):
            q = joined(q)
        step: Decodes = attn_metadata.decode
        cache = self.view(kv_c_and_k_pe_cache, layer._k_scale, is_latent=True)
        cache.lengths, cache.page_table = step.seq_lens, step.block_table
        call = {"q_offsets": step.query_start_loc, "max_q_len": step.max_query_len, "max_kv_len": step.max_seq_len}
        call |= {"causal": attn_metadata.causal, "scale": self.scale, "return_lse": self.need_to_return_lse_for_decode}
        result = attend(q, None, None, cache, call)
        self.check_status()
        return (result[0], result[1].T) if self.need_to_return_lse_for_decode else (result, None)

    def forward_mha(self, *arguments: Any, **keywords: Any) -> None:
        super().forward_mha(*arguments, **keywords)
        self.check_status()


class MlaPrefill(MLAPrefillBackend):
    """Plain attention on expanded keys: the new tokens', and each chunk of the older ones. vLLM merges the results."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        refuse_options([] if output_scale is None else ["output_scale"])
        step = self._prefill_metadata
        keys = {"causal": True, "max_kv_len": step.max_query_len}
        return self._attend(q, k, v, step, keys, out, return_softmax_lse)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        return self._attend(
            q, k, v, chunk, {"kv_offsets": chunk.cu_seq_lens, "max_kv_len": chunk.max_seq_len}, out, True
        )

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Any, keys: dict[str, Any], out: Tensor | None, with_lse: bool
    ) -> Any:
        call = {"q_offsets": queries.query_start_loc, "max_q_len": queries.max_query_len, "scale": self.scale}
        return attend(q, k, v, None, call | keys | {"return_lse": with_lse, "out": (out, None) if with_lse else out})

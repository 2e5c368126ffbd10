"""The calls of vLLM's FlashAttention-3, of FlashAttention-4 and of FlashMLA."""

from functools import partial
from typing import Any

import torch

from foveal._tools.bench.contenders import Runner
from foveal_benchmarks.race.inputs import Inputs

# vLLM's defaults on an H100. A step that a CUDA graph can hold gets a fixed bound on its splits, and any other step 0,
# which leaves the bound to the kernel.
GRAPH_TOKENS, GRAPH_SPLITS = 512, 32
FEWEST_SPARSE_HEADS = 64  # of FlashMLA's sparse decode


def vllm_fa3(library: Any, inputs: Inputs) -> Runner:
    """vLLM schedules a step once for all layers, and can fuse the rounding of q into an earlier kernel."""
    if not library.FA3_AVAILABLE:
        raise ImportError(library.FA3_UNAVAILABLE_REASON)
    step, layer = inputs.step, inputs.step.layer
    common = {
        "cu_seqlens_q": inputs.q_offsets,
        "max_seqlen_q": step.q_len,
        "max_seqlen_k": step.max_kv_len,
        "causal": True,
        "window_size": (layer.window - 1, 0) if layer.window else (-1, -1),
        "num_splits": GRAPH_SPLITS if step.tokens <= GRAPH_TOKENS else 0,
    }
    schedule = library.get_scheduler_metadata(
        batch_size=len(step.requests),
        num_heads_q=layer.q_heads,
        num_heads_kv=layer.kv_heads,
        headdim=layer.head_dim,
        cache_seqlens=inputs.lengths,
        qkv_dtype=layer.cache_dtype,
        page_size=layer.page_size,
        has_softcap=bool(layer.softcap),
        **common,
    )
    scale = torch.ones((), device=step.device).expand(len(step.requests), layer.kv_heads) if layer.fp8 else None
    attend = partial(
        library.flash_attn_varlen_func,
        inputs.q.to(layer.cache_dtype),
        seqused_k=inputs.lengths,
        block_table=inputs.page_table,
        softcap=layer.softcap or 0.0,
        scheduler_metadata=schedule,
        q_descale=scale,
        k_descale=scale,
        v_descale=scale,
        fa_version=3,
        **common,
    )
    return lambda copy: attend(*inputs.pools[copy])


def fa4(library: Any, inputs: Inputs) -> Runner:
    step, layer = inputs.step, inputs.step.layer
    attend = partial(
        library.flash_attn_varlen_func,
        inputs.q,
        cu_seqlens_q=inputs.q_offsets,
        max_seqlen_q=step.q_len,
        max_seqlen_k=step.max_kv_len,
        seqused_k=inputs.lengths,
        page_table=inputs.page_table,
        causal=True,
        window_size=(layer.window - 1, 0) if layer.window else (None, None),
        softcap=layer.softcap or 0.0,
    )
    return lambda copy: attend(*inputs.pools[copy])[0]


def flashmla(library: Any, inputs: Inputs) -> Runner:
    """The first call, which is checked and not timed, fills the schedule."""
    if inputs.step.layer.selected:
        return _sparse_flashmla(library, inputs)
    schedule, _ = library.get_mla_metadata()
    attend = partial(
        library.flash_mla_with_kvcache,
        inputs.q.unflatten(0, (-1, inputs.step.q_len)),
        block_table=inputs.page_table,
        cache_seqlens=inputs.lengths,
        head_dim_v=inputs.step.layer.v_dim,
        tile_scheduler_metadata=schedule,
        causal=True,
    )
    return lambda copy: attend(inputs.pools[copy][0])[0].flatten(0, 1)


def _sparse_flashmla(library: Any, inputs: Inputs) -> Runner:
    """Decode's q is padded with heads outside the timing."""
    layer, (pool, _), selections = inputs.step.layer, inputs.pools[0], inputs.selections
    if not layer.records:
        prefill = partial(library.flash_mla_sparse_fwd, inputs.q, pool.flatten(0, 1), sm_scale=layer.scale)
        return lambda copy: prefill(indices=selections[copy])[0]
    decode = partial(
        library.flash_mla_with_kvcache,
        torch.nn.functional.pad(inputs.q, (0, 0, 0, -layer.q_heads % FEWEST_SPARSE_HEADS))[:, None],
        pool,
        block_table=None,
        cache_seqlens=None,
        head_dim_v=layer.v_dim,
        tile_scheduler_metadata=library.get_mla_metadata()[0],
        is_fp8_kvcache=True,
    )
    return lambda copy: decode(indices=selections[copy])[0][:, 0, : layer.q_heads]

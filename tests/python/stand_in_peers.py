"""Stand-ins for the GPU peers of the races: each computes on the CPU what the real call's arguments ask for."""

from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch

from foveal._tools import oracle
from foveal_benchmarks.race.inputs import latents_of


def attend(q, q_offsets, pools, tables, lengths, causal, left=-1, softcap=None, scale=None):
    """Returns out and the LSE. An FP8 q brings FP8 weights, as in FlashAttention-3."""
    outs, lses = [], []
    for rows, pages, length in zip(q.split(q_offsets.diff().tolist()), tables, lengths.tolist(), strict=True):
        k, v = (pool[pages].flatten(0, 1)[None, :length].float() for pool in pools)
        mask = torch.ones(len(rows), length, dtype=torch.bool)
        mask = mask.tril(length - len(rows)) if causal else mask
        mask = mask.triu(length - len(rows) - left) if left >= 0 else mask
        steps = oracle.attend(rows[None].float(), k, v, mask, scale=scale, softcap=softcap)
        weights = steps.weights
        if q.dtype == torch.float8_e4m3fn:
            unit = weights.amax(-1, keepdim=True) / 256
            weights = (weights / unit).to(q.dtype).float() * unit
        outs.append(oracle.weighted(weights, v)[0].bfloat16())
        lses.append(steps.lse[0])
    return torch.cat(outs), torch.cat(lses)


def _vllm_fa3(q, k, v, *, scheduler_metadata, seqused_k, block_table, softcap, fa_version, **given):
    scales = [given.pop(f"{name}_descale") for name in "qkv"]
    assert fa_version == 3
    assert q.dtype == k.dtype == scheduler_metadata["qkv_dtype"]
    assert all(each is None or each.eq(torch.ones(len(seqused_k), k.shape[2])).all() for each in scales)
    assert all(value is scheduler_metadata[name] for name, value in given.items())
    assert given["max_seqlen_q"] == given["cu_seqlens_q"].diff().max()
    assert seqused_k.max() <= given["max_seqlen_k"] <= block_table.shape[1] * k.shape[1]
    left, _ = given["window_size"]
    return attend(q, given["cu_seqlens_q"], (k, v), block_table, seqused_k, given["causal"], left, softcap)[0]


def _fa4(q, k, v, *, cu_seqlens_q, max_seqlen_q, max_seqlen_k, seqused_k, page_table, causal, window_size, softcap):
    left = -1 if window_size[0] is None else window_size[0]
    return attend(q, cu_seqlens_q, (k, v), page_table, seqused_k, causal, left, softcap)


def _on_blocks(q, k, v, counts, indices, full_counts, full_indices, block_size):
    """With no function for a mask, both kinds of block are seen whole."""
    keep = torch.zeros(*counts.shape, k.shape[1] // block_size[1], dtype=torch.int32)
    for count, index in (counts, indices), (full_counts, full_indices):
        assert count.dtype == index.dtype == torch.int32
        keep.scatter_add_(-1, index.long(), (torch.arange(index.shape[-1]) < count[..., None]).int())
    return oracle.attend(
        q, k, v, keep.repeat_interleave(block_size[0], 2).repeat_interleave(block_size[1], 3).log()
    ).out


def compiled_flex(q, k, v, *, block_mask, kernel_options):
    """Uncompiled, FlexAttention ignores the lists of blocks."""
    assert block_mask.BLOCK_SIZE[0] % (kernel_options or {}).get("BLOCK_M", 128) == 0
    lists = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    return _on_blocks(*(x.transpose(1, 2) for x in (q, k, v)), *lists, block_mask.BLOCK_SIZE).transpose(1, 2)


def _dense_fa3(q, k, v, *, causal, window_size):
    assert (causal, window_size) == (False, (-1, -1))
    return oracle.attend(q, k, v).out


def _sparse_flashmla(q, kv, indices, sm_scale=None, d_v=512):
    k = kv[indices[:, 0]].float()
    return oracle.attend(q[:, None].float(), k, k[..., :d_v], scale=sm_scale).out[:, 0].bfloat16(), None, None


def _flashmla(q, k_cache, *, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, causal=False, **sparse):
    if sparse:
        assert sparse["is_fp8_kvcache"]
        assert q.shape[2] in (64, 128)
        return _sparse_flashmla(q[:, 0], latents_of(k_cache.flatten(0, 1)), sparse["indices"])[0][:, None], None
    offsets, pools = torch.arange(len(q) + 1) * q.shape[1], (k_cache, k_cache[..., :head_dim_v])
    out, lse = attend(q.flatten(0, 1), offsets, pools, block_table, cache_seqlens, causal)
    return out.unflatten(0, q.shape[:2]), lse


def _xqa(query, kv_cache, *, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale, window_left):
    assert not workspace_buffer.any()
    offsets = torch.arange(len(query) + 1)
    return attend(query, offsets, kv_cache, block_tables, seq_lens, True, window_left, scale=bmm1_scale)[0]


class _Prefill:
    def __init__(self, workspace, backend="auto"):
        pass

    def plan(self, q_offsets, offsets, ids, last_lengths, heads, kv_heads, dim, page_size, *, causal, **options):
        lengths = (offsets.diff() - 1) * page_size + last_lengths
        self.q_offsets, self.page, self.dtype = q_offsets, (page_size, kv_heads, dim), options["kv_data_type"]
        self.rest = ids.split(offsets.diff().tolist()), lengths, causal, options["window_left"]
        self.softcap = options["logits_soft_cap"]

    def run(self, q, pools, return_lse=False):
        assert (pools[0].shape[1:], pools[0].dtype) == (self.page, self.dtype)
        both = attend(q, self.q_offsets, pools, *self.rest, self.softcap)
        return both if return_lse else both[0]


class _Decode(_Prefill):
    def __init__(self, workspace, *, use_tensor_cores, backend):
        pass

    def plan(self, offsets, *rest, **options):
        super().plan(torch.arange(len(offsets)), offsets, *rest, causal=False, **options)


class _Cascade:
    def __init__(self, levels, workspace):
        self.levels = [_Prefill(workspace) for _ in range(levels)]

    def plan(self, q_offsets, offsets, ids, last_lengths, *sizes, causal, **options):
        for level, *tables in zip(self.levels, q_offsets, offsets, ids, last_lengths, strict=True):
            level.plan(*tables, *sizes, causal=causal and level is self.levels[-1], **options)

    def run(self, q, pools):
        outs, lses = map(torch.stack, zip(*(level.run(q, pools, True) for level in self.levels), strict=True))
        return (outs * lses.softmax(0)[..., None]).sum(0).bfloat16()


class _Mla:
    def __init__(self, workspace, *, backend):
        pass

    def plan(self, **given):
        self.given = SimpleNamespace(**given)

    def run(self, *, query, kv_cache):
        given, k = self.given, kv_cache[:, :, None]
        assert kv_cache.shape[1:] == (given.page_size, given.head_dim_ckv + given.head_dim_kpe)
        q_offsets, offsets, ids, lengths = given.metadata
        pools, tables = (k, k[..., : given.head_dim_ckv]), ids.split(offsets.diff().tolist())
        return attend(query, q_offsets, pools, tables, lengths, given.causal, scale=given.sm_scale)[0]


MODULES = {
    "vllm.vllm_flash_attn.flash_attn_interface": SimpleNamespace(
        FA3_AVAILABLE=True, get_scheduler_metadata=dict, flash_attn_varlen_func=_vllm_fa3
    ),
    "vllm.third_party.flashmla.flash_mla_interface": SimpleNamespace(
        get_mla_metadata=lambda: (object(), None),
        flash_mla_with_kvcache=_flashmla,
        flash_mla_sparse_fwd=_sparse_flashmla,
    ),
    "flash_attn.cute.interface": SimpleNamespace(
        flash_attn_varlen_func=_fa4,
        BlockSparseTensorsTorch=lambda *lists, block_size: (*lists, block_size),
        flash_attn_func=lambda *qkv, block_sparse_tensors: (_on_blocks(*qkv, *block_sparse_tensors), None),
    ),
    "flash_attn_interface": SimpleNamespace(
        __spec__=ModuleSpec("flash_attn_interface", None), flash_attn_func=_dense_fa3
    ),
    "flashinfer": SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=_Prefill,
        BatchDecodeWithPagedKVCacheWrapper=_Decode,
        MultiLevelCascadeAttentionWrapper=_Cascade,
        decode=SimpleNamespace(xqa_batch_decode_with_kv_cache=_xqa),
        mla=SimpleNamespace(
            BatchMLAPagedAttentionWrapper=_Mla, MLAPlanMetadata=SimpleNamespace(csr=lambda *tables: tables)
        ),
    ),
}

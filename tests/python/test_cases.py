"""Inputs that have broken other attention libraries. Those that need a GPU or a framework are with their subjects."""

import itertools
import math

import numpy as np
import pytest
import torch

import foveal
from backends import EMULATED, GPU, HOST, on
from oracle import assert_accurate, assert_all, assert_same_bits, indices, normal, operands, paged, ramp


def assert_packed_accurate(out, q, k, v, q_offsets, kv_offsets, **options):
    for rows, keys in zip(itertools.pairwise(q_offsets), itertools.pairwise(kv_offsets), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        assert_accurate(out[None, rows], q[None, rows], k[None, keys], v[None, keys], **options)


class TestMasks:
    @pytest.mark.parametrize("additive", [False, True])
    def test_a_row_that_sees_no_key_is_zero(self, backend, additive):
        q, k, v = operands(backend, 8, 8)
        mask = torch.ones(8, 8, dtype=torch.bool, device=backend.device)
        mask[3] = False
        mask = torch.where(mask, 0.0, -torch.inf) if additive else mask
        out, lse = foveal.attention(q, k, v, mask=mask, return_lse=True)
        assert_all(out[:, 3], 0)
        assert_all(lse[..., 3], -math.inf)
        assert_accurate(out, q, k, v, mask=mask)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_the_most_negative_bias_is_still_finite(self, backend, dtype):
        mask = torch.zeros(8, 8, dtype=dtype, device=backend.device)
        mask[2] = torch.finfo(dtype).min
        assert_all(foveal.attention(*ramp(backend, 8, 8), mask=mask), 3.5)

        q, k, v = operands(backend, 8, 300)
        mask = torch.zeros(8, 300, dtype=dtype, device=backend.device)
        mask[:, :256] = torch.finfo(dtype).min
        assert_accurate(foveal.attention(q, k, v, mask=mask), q, k[:, 256:], v[:, 256:])

    def test_a_continued_prompt_sees_its_history(self, backend):
        q, k, v = ramp(backend, 2, 5)
        assert_all(foveal.attention(q, k, v, causal=True), [1.5, 2])
        cache = foveal.KVCache(k.clone(), v.clone(), indices(backend, [3]))
        assert_all(foveal.cached_attention(q, k[:, 3:], v[:, 3:], cache), [1.5, 2])

    def test_the_sdpa_drop_in_is_top_left(self, backend):
        q, k, v = (x.transpose(1, 2) for x in ramp(backend, 2, 5))
        assert_all(foveal.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2), [0, 0.5])

    def test_a_window_counts_the_querys_own_key(self, backend):
        assert_all(foveal.attention(*ramp(backend, 8, 8), causal=True, window=4)[:, -1], 5.5)

    def test_a_window_has_a_right_side(self, backend):
        assert_all(foveal.attention(*ramp(backend, 16, 16), window=(2, 2))[:, [0, 8]], [1, 8])

    def test_softcap_lets_no_hidden_key_through(self, backend):
        assert_all(foveal.attention(*ramp(backend, 4, 4), causal=True, softcap=1), [0, 0.5, 1, 1.5])
        q, k, v = ramp(backend, 1, 16)
        cache = paged(backend, k, v, [5], page_size=16)
        assert_all(foveal.cached_attention(q, None, None, cache, softcap=1), 2)

    def test_a_cyclic_cache_evicts_no_key_that_its_chunk_needs(self, backend):
        q, k, v = ramp(backend, 12, 12)
        slots = (torch.full_like(x[:, :4], torch.nan) for x in (k, v))
        cache = foveal.KVCache(*slots, indices(backend, [0]), ring=foveal.Ring())
        outs = []
        for chunk in zip(q.split(6, 1), k.split(6, 1), v.split(6, 1), strict=True):
            outs.append(foveal.cached_attention(*chunk, cache, window=4))
            cache.lengths += 6
        assert_all(torch.cat(outs, 1), [0, 0.5, 1, *(p - 1.5 for p in range(3, 12))])
        assert_all(cache.v, [8, 9, 10, 11])

    @pytest.mark.parametrize("window", [128, 1024, 4096])  # wider windows are cut into more splits
    def test_a_sink_counts_once(self, backend, window):
        q, k, v = ramp(backend, 1, 4096)
        sinks = torch.full((2,), math.log(window), device=backend.device)
        out, lse = foveal.attention(q, k, v.fill_(1), window=window, sinks=sinks, return_lse=True)
        assert_all(out, 0.5)
        assert_all(lse, math.log(2 * window))

    def test_a_key_mask_may_have_gaps(self, backend):
        mask = indices(backend, [1, 0, 0, 1, 1, 1]).bool()
        assert_all(foveal.attention(*ramp(backend, 6, 6), mask=mask), 3)

    @pytest.mark.parametrize("q_len", [1, 200])
    def test_no_kernel_drops_the_mask(self, backend, q_len):
        mask = torch.arange(8, device=backend.device) == 6
        assert_all(foveal.attention(*ramp(backend, q_len, 8), mask=mask), 6)


class TestStaleMemoryAndZeroLengths:
    @pytest.mark.parametrize("q_len", [1, 4])
    @pytest.mark.parametrize("page_size", [None, 16])
    def test_spare_slots_do_not_matter(self, backend, q_len, page_size):
        lengths = [1, 37, 129]
        q, new_k, new_v = operands(backend, q_len, q_len, batch=3)
        _, k, v = operands(backend, 1, 256, batch=3)
        spare = (torch.arange(256, device=backend.device) >= indices(backend, lengths)[:, None])[..., None, None]

        def run(filler):
            stored = k.masked_fill(spare, filler), v.masked_fill(spare, filler)
            if page_size is None:
                return foveal.cached_attention(q, new_k, new_v, foveal.KVCache(*stored, indices(backend, lengths)))
            return foveal.cached_attention(q, new_k, new_v, paged(backend, *stored, lengths, page_size))

        clean = run(0)
        assert clean.isfinite().all()
        assert_same_bits(run(torch.nan), clean)
        assert_same_bits(run(torch.inf), clean)

    @pytest.mark.parametrize("q_len", [1, 80])
    @pytest.mark.parametrize("additive", [False, True])
    def test_the_padding_of_e4m3_inputs_does_not_matter(self, backend, q_len, additive):
        q, k, v = operands(backend, q_len, 300, batch=2)
        keep = (torch.rand(2, 300) < 0.7).to(backend.device)
        mask = (torch.where(keep, 0.0, -torch.inf) if additive else keep)[:, None, None]

        def run(filler):
            inputs = q, *(x.masked_fill(~keep[..., None, None], filler) for x in (k, v))
            return foveal.attention(*(x.to(torch.float8_e4m3fn) for x in inputs), mask=mask)

        clean = run(0)
        assert clean.isfinite().all()
        assert_same_bits(run(torch.nan), clean)
        assert_same_bits(run(448), clean)

    def test_rows_past_the_last_packed_sequence_are_zero(self, backend):
        q, k, v = (x[0] for x in operands(backend, 64, 64))
        offsets = [0, 10, 40]
        out = foveal.attention(q, k, v, q_offsets=indices(backend, offsets), out=torch.full_like(q, torch.nan))
        assert_packed_accurate(out, q, k, v, offsets, offsets)
        assert_all(out[40:], 0)

    @pytest.mark.parametrize("causal", [False, True])
    def test_there_may_be_no_keys(self, backend, causal):
        out, lse = foveal.attention(*operands(backend, 4, 0), causal=causal, return_lse=True)
        assert_all(out, 0)
        assert_all(lse, -math.inf)

    def test_sequences_without_keys_end(self, backend):
        # The hang was a race between thread blocks, so only a GPU needs the full size.
        copies, runs = (64, 1000) if backend.device == "cuda" else (1, 1)
        q_offsets = list(itertools.accumulate([256] * 4 * copies, initial=0))
        kv_offsets = list(itertools.accumulate([0, 300, 0, 1] * copies, initial=0))
        q, k, v = (x[0] for x in operands(backend, q_offsets[-1], kv_offsets[-1], dim=192, v_dim=128))
        offsets = {"q_offsets": indices(backend, q_offsets), "kv_offsets": indices(backend, kv_offsets)}
        for _ in range(runs):
            out = foveal.attention(q, k, v, **offsets, max_q_len=256, max_kv_len=300)
        assert_all(out.unflatten(0, (-1, 256))[::2], 0)
        assert_packed_accurate(out, q, k, v, q_offsets[-5:], kv_offsets[-5:])

    def test_a_causal_batch_of_unequal_lengths(self, backend):
        q, k, v = (x[0] for x in operands(backend, 1630, 1630, heads=1, kv_heads=1, dim=128))
        offsets = [0, 1500, 1630]
        out = foveal.attention(q, k, v, q_offsets=indices(backend, offsets), causal=True)
        assert_packed_accurate(out, q, k, v, offsets, offsets, causal=True)


class TestIndexWidthsAndPages:
    def test_a_page_lies_beyond_4_gib(self, backend):
        shape = (131_080, 16, 8, 128)
        if backend.device == "cpu":  # the system backs only the pages of these that are touched
            k, v = (torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16) for _ in "kv")
        elif torch.cuda.mem_get_info()[0] < 9 * 2**30:
            pytest.skip("needs 9 GiB of GPU memory")
        else:
            k, v = (torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for _ in "kv")
        v[-1] = 3
        q, new_k, new_v = operands(backend, 1, 1, heads=8, kv_heads=8, dim=128)
        cache = foveal.KVCache(k, v, indices(backend, [15]), page_table=indices(backend, [[shape[0] - 1]]))
        assert_all(foveal.cached_attention(q, new_k, new_v.fill_(3), cache), 3)
        assert_same_bits(k[-1, 15], new_k[0, 0])

    def test_a_batch_is_larger_than_a_grid_axis(self, backend):
        batch = 66_000
        q = normal(backend, batch, 1, 2, 64)
        _, k, v = operands(backend, 1, 16)
        lengths, table = indices(backend, [2] * batch), indices(backend, [[0]] * batch)
        cache = foveal.KVCache(k, v.fill_(1), lengths, page_table=table)
        assert_all(foveal.cached_attention(q, None, None, cache, out=torch.full_like(q, torch.nan)), 1)

    @on(HOST + GPU + EMULATED[1:])  # the emulator reports a read past any tensor's end
    def test_nothing_past_the_page_table_is_read(self, backend):
        q, k, v = operands(backend, 1, 17)
        cache = paged(backend, k, v, [17], page_size=16)
        assert_accurate(foveal.cached_attention(q, None, None, cache), q, k, v)

        cache.page_table = torch.cat([cache.page_table, indices(backend, [[2**30] * 30])], 1)[:, :2]
        assert_accurate(foveal.cached_attention(q, None, None, cache), q, k, v)
        assert cache.status == 0

    @pytest.mark.parametrize(("length", "appends"), [(513, False), (512, True)])
    def test_a_length_past_the_capacity_is_reported(self, backend, length, appends):
        q, k, v = operands(backend, 1, 512)
        cache = paged(backend, k, v, [length], page_size=256)
        before = cache.k.clone()
        new = (k[:, :1], v[:, :1]) if appends else (None, None)
        if backend.reports_faults:
            assert foveal.cached_attention(q, *new, cache).isnan().all()
            assert cache.status == 1
        else:
            with pytest.raises(ValueError, match=rf"cache\.lengths\[0\] is {length}.* 512"):
                foveal.cached_attention(q, *new, cache)
        assert_same_bits(cache.k, before)

    @pytest.mark.parametrize("page_size", [1, 3, 16, 128, 256, 1024])
    @pytest.mark.parametrize("q_len", [1, 130])
    def test_any_page_size(self, backend, page_size, q_len):
        q, k, v = operands(backend, q_len, 1100)
        out = foveal.cached_attention(q, None, None, paged(backend, k, v, [1100], page_size))
        assert_accurate(out, q, k, v, causal=True)

    def test_every_batch_size_steps_through_the_same_pages(self, backend):
        batches = range(1, 65) if backend.device == "cuda" else [1, 2, 5]
        q, k, v = operands(backend, 1, 1000, batch=batches[-1], heads=8, dim=256)
        v.copy_(torch.arange(1000)[:, None, None] // 16)
        cache = paged(backend, k, v, [1000] * len(q), page_size=16)
        for batch in batches:
            first = foveal.KVCache(cache.k, cache.v, cache.lengths[:batch], page_table=cache.page_table[:batch])
            assert_accurate(foveal.cached_attention(q[:batch], None, None, first), q[:batch], k[:batch], v[:batch])


class TestStridesAndShapes:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_pointers_need_no_alignment(self, backend, dtype):
        def shifted(x, elements):
            return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)

        q, k, v = operands(backend, 32, 32, dtype=dtype)
        mask = normal(backend, 32, 32, dtype=dtype)
        out = foveal.attention(shifted(q, 1), shifted(k, 3), shifted(v, 5), mask=shifted(mask, 1), out=shifted(q, 7))
        assert_accurate(out, q, k, v, mask=mask)

    def test_q_is_a_slice_of_a_fused_projection(self, backend):
        q, new_k, new_v = normal(backend, 3, 1, 12, 64).split([8, 2, 2], dim=2)
        _, k, v = operands(backend, 1, 41, batch=3)
        cache = foveal.KVCache(k, v, indices(backend, [40] * 3))
        out = foveal.cached_attention(q, new_k, new_v, cache)
        assert_same_bits(out, foveal.cached_attention(q.contiguous(), new_k.contiguous(), new_v.contiguous(), cache))
        assert_accurate(out, q, k, v)

    @pytest.mark.parametrize("dim", [40, 72, 80, 96, 136])
    def test_any_head_size(self, backend, dim):
        q, k, v = operands(backend, 33, 70, dim=dim, dtype=torch.float16)
        assert_accurate(foveal.attention(q, k, v, causal=True), q, k, v, causal=True)

    @on(GPU)
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_a_vit_block_in_16_bits(self, backend, dtype):
        q, k, v = normal(backend, 1, 576, 3, 16, 64, dtype=dtype).unbind(2)
        assert_accurate(foveal.attention(q, k, v), q, k, v)

    @pytest.mark.parametrize("heads", [10, 12, 14, 32])
    def test_any_gqa_ratio(self, backend, heads):
        q, k, v = operands(backend, 1, 50, heads=heads)
        v.copy_(torch.arange(2)[:, None])
        assert_all(foveal.attention(q, k, v).transpose(1, 2), [head // (heads // 2) for head in range(heads)])


class TestNumerics:
    def test_all_scores_may_be_very_negative(self, backend):
        q, k, v = ramp(backend, 4, 4, dim=128)
        assert_all(foveal.attention(q.fill_(32), k.fill_(-32), v), 1.5)

    def test_the_lse_is_a_natural_log_and_merges(self, backend):
        q, k, v = ramp(backend, 1, 8)
        first = foveal.attention(q, k[:, :2], v[:, :2].fill_(0), return_lse=True)
        second = foveal.attention(q, k[:, 2:], v[:, 2:].fill_(1), return_lse=True)
        assert_all(first[1], math.log(2))
        assert_all(second[1], math.log(6))
        out, lse = foveal.merge(*zip(first, second, strict=True))
        assert_all(out, 0.75)
        assert_all(lse, math.log(8))

    def test_queries_before_the_first_key_are_empty(self, backend):
        out, lse = foveal.attention(*ramp(backend, 4, 2), causal=True, return_lse=True)
        assert_all(out, [0, 0, 0, 0.5])
        assert_all(lse[..., :2], -math.inf)

    def test_empty_parts_merge(self, backend):
        def part(out, lse):
            return normal(backend, 1, 3, 2, 64).fill_(out), torch.full((1, 2, 3), lse, device=backend.device)

        empty = foveal.merge(*zip(part(0, -math.inf), part(0, -math.inf), strict=True))
        assert_all(empty[0], 0)
        assert_all(empty[1], -math.inf)
        out, lse = foveal.merge(*zip(empty, part(2, 0.5), strict=True))
        assert_all(out, 2)
        assert_all(lse, 0.5)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("keys", ["rising", "falling", 5, 1000, 1999])
    def test_the_largest_score_may_come_in_any_tile(self, backend, dtype, keys):
        q, k, v = operands(backend, 300, 2000, heads=1, kv_heads=1, dtype=dtype)
        scores = torch.arange(2000) / 4 if isinstance(keys, str) else 200.0 * (torch.arange(2000) == keys)
        k.copy_((scores.flip(0) if keys == "falling" else scores)[:, None, None])
        assert_accurate(foveal.attention(q.fill_(1), k, v, scale=1 / 64), q, k, v, scale=1 / 64)

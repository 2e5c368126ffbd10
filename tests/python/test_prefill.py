"""The corners of prepare, staging, the scan of masks and the portable kernel, which drawn cases rarely reach."""

import pytest
import torch

import foveal
from backends import BAD_BEAM, BAD_PAGE, BAD_POSITION, EMULATED, GPU, on
from foveal._api import _formats
from maker import HEADS, KV_HEADS, Maker, attend
from oracle import assert_accurate, assert_same_bits, operands

on_both_kernels = on(GPU + EMULATED)
on_portable = on(GPU[:1] + EMULATED[:1])


def assert_matches_the_reference(backend, make_call):
    call = make_call(Maker(backend.device))
    results = attend(call)
    with foveal.use_backend("reference"):
        expected = attend(make_call(Maker("cpu")))
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.cpu(), wanted, rtol=2**-8, atol=2**-8)
    assert "cache" not in call or call["cache"].status == 0


@on_portable
@pytest.mark.parametrize(
    ("dim", "rotated", "first_channel", "style"),
    [(72, 32, 24, "neox"), (328, 64, 264, "neox"), (37, 10, 3, "gptj"), (71, 64, 7, "gptj")],
    ids=["a team with idle lanes", "wider than a warp", "odd channels", "odd and wider than a warp"],
)
def test_transforms_find_their_channels(backend, dim, rotated, first_channel, style):
    def make_call(make):
        rope = make.rope(rotated, style=style, first_channel=first_channel, axes=make.below(3, rotated // 2))
        placed = {"positions": make.below(400, 3, 2, 19), "position_offsets": make.ints(100, 0)}
        logn = 1 + make.normal(19, dtype=torch.float32) / 8
        return make.tokens(2, 19, dim=dim) | make.bias_and_norm(dim) | placed | {"rope": rope, "logn": logn}

    assert_matches_the_reference(backend, make_call)


@on_portable
@pytest.mark.parametrize("dim", [72, 320])
def test_prepare_and_decode_store_the_same_bits(backend, dim):
    def pools_after(step):
        make = Maker(backend.device)
        tokens, cache = make.tokens(1, 20, dim=dim), make.paged_cache(3, dim=dim)
        options = make.bias_and_norm(dim) | {"rope": make.rope(32, first_channel=8), "cache": cache}
        for first in range(0, 20, step):
            call = options | {name: x[:, first : first + step] for name, x in tokens.items()}
            assert foveal.explain(**call).startswith("prepare" if step == 20 else "decode")
            attend(call)
            cache.lengths += step
        return torch.stack([cache.k, cache.v])

    assert_same_bits(pools_after(20), pools_after(1))


@on_both_kernels
@pytest.mark.parametrize("shift", [False, True], ids=["rotated", "shifted"])
def test_prompts_that_lap_their_ring(backend, shift):
    def make_call(make):
        ring, padding = foveal.Ring(size=37, start=5), make.ints(0, 2, 9)
        cache = make.paged_cache(
            200, 0, 11, page_size=7, width=6, ring=ring, left_padding=padding, position_shift=shift
        )
        masks = {"window": 40, "sink_tokens": 3, "mask": make.below(8, 3, 1, 90, 290) > 0}
        packing = {"q_offsets": make.ints(1, 91, 171, 200), "max_q_len": 90}
        return make.tokens(202) | make.bias_and_norm() | masks | packing | {"rope": make.rope(64), "cache": cache}

    assert_matches_the_reference(backend, make_call)


@on_both_kernels
def test_sink_tokens_far_behind_uncached_queries(backend):
    def make_call(make):
        q = make.tokens(60)["q"]
        packing = {"q_offsets": make.ints(0, 20, 60), "kv_offsets": make.ints(3, 250, 280)}
        options = {"causal": True, "window": 70, "sink_tokens": 5, "alibi": foveal.Alibi.for_heads(HEADS)}
        return make.tokens(283) | packing | options | {"q": q, "rope": make.rope(64)}

    assert_matches_the_reference(backend, make_call)


@on_portable
def test_a_latent_ring(backend):
    def make_call(make):
        pool = make.normal(2, 48, 1, 96)
        cache = foveal.KVCache(pool, pool[..., :64], make.ints(100, 7), ring=foveal.Ring())
        tokens = {"q": make.normal(2, 30, HEADS, 96), "k": make.normal(2, 30, 1, 96), "v": None}
        return tokens | {"cache": cache, "window": 48, "rope": make.rope(32, first_channel=64)}

    assert_matches_the_reference(backend, make_call)


@on_both_kernels
@pytest.mark.parametrize("staged", [False, True], ids=["in place", "staged"])
def test_keys_and_values_in_different_pools(backend, staged):
    def make_call(make):
        second_k, second_v = make.normal(2, 16, 16, KV_HEADS, 64)
        cache = make.paged_cache(70, 21, second_k=second_k, second_v=second_v, v_page_table=make.pages(2, 8))
        for table in cache.page_table, cache.v_page_table:
            table |= make.below(2, 2, 8) << 31
        return make.tokens(2, 40) | {"cache": cache} | ({"window": 50, "sink_tokens": 18} if staged else {})

    assert_matches_the_reference(backend, make_call)


@on_portable
def test_a_sequence_with_no_queries_still_appends(backend):
    def make_call(make):
        packing = {"q_offsets": make.ints(0, 0, 3, 5), "kv_offsets": make.ints(0, 90, 90, 130)}
        cache = make.paged_cache(4, 30, 0)
        return make.tokens(130) | packing | {"q": make.normal(5, HEADS, 64), "cache": cache, "causal": False}

    assert_matches_the_reference(backend, make_call)


@on_portable
def test_stacked_heads_keep_their_own_biases(backend):
    def make_call(make):
        heads = 2 * 19
        return make.tokens(2, 150, dim=36) | {
            "q": make.normal(2, 3, heads, 36),
            "tree": foveal.Tree(make.ints(1, 3, 5).view(1, 3, 1), make.ints(0, 1, 1)[None]),
            "block_map": foveal.BlockMap(make.below(4, 2, 1, 2, 3) > 0, rows=2, keys=70),
            "alibi": foveal.Alibi.for_heads(heads),
            "relative_bias": foveal.RelativeBias(make.normal(heads, 8), max_distance=20),
        }

    assert "heads by" in foveal.explain(**make_call(Maker(backend.device)))
    assert_matches_the_reference(backend, make_call)


@on(EMULATED[1:] + GPU[1:])
@pytest.mark.parametrize("share", [0.1, 1.0], ids=["by list", "by map"])
def test_a_long_call_takes_a_map_of_small_blocks_either_way(backend, share):
    queries, keys = (100, 12_000) if backend.emulated else (3000, 15_000)
    q, k, v = operands(backend, queries, keys, batch=2, heads=4, kv_heads=2, dim=16)
    keep = torch.rand(2, 1, -(-queries // 64), -(-keys // 192), device=backend.device) < share
    keep[..., :2] = False
    v[:, :384] = torch.nan  # a visit would spread these
    block_map = foveal.BlockMap(keep, rows=64, keys=192)
    assert foveal.explain(q, k, v, block_map=block_map).startswith("block list")
    rows = torch.arange(0, queries, queries // 20, device=backend.device)
    mask = keep[:, :, rows // 64].repeat_interleave(192, -1)[..., :keys]
    out = foveal.attention(q, k, v, block_map=block_map)
    assert_accurate(out[:, rows], q[:, rows], k, v.nan_to_num(), mask=mask)


@on_both_kernels
def test_tiles_that_either_mask_hides_are_skipped(backend):
    def make_call(make):
        keep = torch.ones(2, 1, 200, 1600, dtype=torch.bool, device=make.device)
        keep[0, :, :, :768] = keep[1, 0, 199, 1183] = keep[1, 0, 0, 1184] = False
        dense = (torch.arange(1570, device=make.device) // 384 != 2).expand(1, 1, 200, -1)
        call = make.tokens(2, 1570) | {"q": make.normal(2, 200, 2, 64), "mask": dense}
        call["v"][0, :768] = call["v"][:, 768:1152] = torch.nan  # a visit would spread these
        return call | {"bit_mask": foveal.BitMask(_formats.pack_bits(keep))}

    assert_matches_the_reference(backend, make_call)


def beam_call(make):
    beams = foveal.Beams(make.below(2, 2, 2, 128), make.ints(9, 9, 30, 30))
    return make.tokens(4, 20) | {"cache": make.paged_cache(50, 50, 41, 41, beams=beams)}


@on_both_kernels
def test_beams(backend):
    assert_matches_the_reference(backend, beam_call)


def assert_spoils(backend, make_call, spoil, rows, status):
    """`spoil` makes `rows` NaN. It leaves the other sequences alone."""
    expected = attend(make_call(Maker(backend.device)))[0]
    call = make_call(Maker(backend.device))
    spoil(call)
    out, lse, *_ = attend(call)
    assert call["cache"].status == status
    assert out[rows].isnan().all()
    assert lse.transpose(1, 2)[rows].isnan().all()
    others = [index for index in range(len(out)) if index != rows[0]]
    assert_same_bits(out[others], expected[others])


@on_both_kernels
def test_faults_that_staging_meets(backend):
    def spoil_beam(call):
        call["cache"].beams.indirection[0, 1, 33] = 2

    def spoil_page_to_append_to(call):
        call["cache"].page_table[1, 4] = 32

    assert_spoils(backend, beam_call, spoil_beam, (1,), BAD_BEAM)
    assert_spoils(backend, beam_call, spoil_page_to_append_to, (1, slice(14, None)), BAD_PAGE)


@on_portable
def test_bad_positions_and_depths(backend):
    def make_call(make):
        tree = foveal.Tree(make.ints(-1).expand(2, 20, 1), make.below(20, 2, 20))
        options = {"rope": make.rope(32), "positions": make.below(512, 2, 20), "tree": tree}
        return make.tokens(2, 20) | options | {"cache": make.paged_cache(5, 9)}

    for position in -1, 512, 2**31 - 1:
        assert_spoils(backend, make_call, lambda call, x=position: call["positions"][1, 7].fill_(x), (1,), BAD_POSITION)
    assert_spoils(backend, make_call, lambda call: call["tree"].depths[0, 3].fill_(20), (0, 3), BAD_POSITION)


@on_both_kernels
def test_invariant_bits_depend_on_neither_pages_nor_batch_mates(backend):
    make = Maker(backend.device)
    tokens, stored = make.tokens(2, 150), make.normal(2, 2, 240, KV_HEADS, 64)

    def first_rows(batch, rows, page_size):
        width = 240 // page_size
        table = torch.arange(batch * width, dtype=torch.int32, device=backend.device).view(batch, width)
        pools = stored.clone().view(2, -1, page_size, KV_HEADS, 64)
        cache = foveal.KVCache(*pools, make.ints(77, 3)[:batch], page_table=table)
        call = {name: x[:batch, :rows] for name, x in tokens.items()} | {"q_lengths": make.ints(40, 150)[:batch]}
        out, lse, *_ = attend(call | {"cache": cache, "window": 90, "batch_invariant": True})
        return torch.cat([out[0, :40].flatten().float(), lse[0, :, :40].flatten()])

    assert_same_bits(first_rows(1, 40, 3), first_rows(2, 150, 48))

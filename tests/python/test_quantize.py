"""The corners of the passes that quantise Q, K and V, and of the GPU kernels that read their codes."""

import pytest
import torch

import foveal
from backends import BAD_PAGE, EMULATED, GPU, SM_89, on
from maker import HEADS, KV_HEADS, Maker
from oracle import assert_same_bits

E4M3 = torch.float8_e4m3fn
LIMITS = {"int8": 0.045, "fp8": 0.06}

on_every_kernel = on(GPU + EMULATED + SM_89)
on_hopper = on(GPU + EMULATED[1:])
on_portable = on(GPU[:1] + EMULATED[:1] + SM_89)


def attend(call):
    assert "quantize: " in foveal.explain(**call)
    return (foveal.cached_attention if "cache" in call else foveal.attention)(**call, return_lse=True)


def assert_is_near_the_reference(backend, make_call, precision="int8"):
    out, lse = (x.cpu().double() for x in attend(make_call(Maker(backend.device)) | {"precision": precision}))
    call = make_call(Maker("cpu"))
    with foveal.use_backend("reference"):
        exact, exact_lse = (foveal.cached_attention if "cache" in call else foveal.attention)(**call, return_lse=True)
    assert (out - exact).norm() <= LIMITS[precision] * exact.double().norm()
    assert not out[~exact.any(-1)].any()
    assert not out[..., ~exact.flatten(0, -2).any(0)].any()
    assert torch.equal(lse.isinf(), exact_lse.isinf())
    assert (lse - exact_lse)[~lse.isinf()].abs().mean() < 0.02


@on_every_kernel
@pytest.mark.parametrize("precision", LIMITS)
def test_offsets_of_k_and_ranges_of_v_cost_nothing(backend, precision):
    def make_call(make):
        call = make.tokens(1, 1700, dim=72) | {"q": make.normal(1, 70, HEADS, 72)}
        call["k"] += 8 * make.normal(KV_HEADS, 72)
        call["v"] *= 2.0 ** (make.below(20, 72) - 10)
        call["v"][..., 5] = call["q"][0, 3] = 0
        return call

    assert_is_near_the_reference(backend, make_call, precision)


@on_hopper
def test_e4m3_inputs_are_read_in_place_behind_sink_tokens(backend):
    def make_call(make):
        call = make.tokens(1, 400) | {"q": make.normal(1, 70, HEADS, 64)}
        return {name: x.to(E4M3) for name, x in call.items()} | {"window": 100, "sink_tokens": 4}

    assert_is_near_the_reference(backend, make_call, "fp8")


@on(GPU[1:] + EMULATED[1:])
@pytest.mark.parametrize("precision", LIMITS)
def test_the_cpu_rounds_as_hopper_does(backend, precision):
    """Two schemes that rounded differently would lie as far from each other as from the exact result."""

    def make_call(make):
        call = make.tokens(1, 900) | {"q": make.normal(1, 70, HEADS, 64), "causal": True, "window": 750}
        call["k"] += 8 * make.normal(KV_HEADS, 64)
        return call | {"mask": make.below(9, 900) > 0, "precision": precision}

    hopper = attend(make_call(Maker(backend.device)))[0].cpu().double()
    with foveal.use_backend("cpu"):
        cpu = foveal.attention(**make_call(Maker("cpu")))
    with foveal.use_backend("reference"):
        exact = foveal.attention(**make_call(Maker("cpu")))
    assert (cpu - hopper).norm() < 0.1 * (exact - hopper).norm()


@on_portable
@pytest.mark.parametrize(("dim", "v_dim", "dtype"), [(37, 21, torch.bfloat16), (576, 512, torch.float32)])
def test_any_head_size_and_strides(backend, dim, v_dim, dtype):
    def make_call(make):
        q, k = (make.normal(1, rows, 1, dim, dtype=dtype) for rows in (70, 150))
        v = make.normal(1, 150, 1, v_dim, dtype=dtype)
        return {"q": q, "k": k, "v": v.mT.contiguous().mT, "mask": make.normal(70, 150, dtype=torch.float32)}

    assert_is_near_the_reference(backend, make_call)


@on_every_kernel
def test_packed_sequences_find_their_tiles(backend):
    def make_call(make):
        q_offsets, kv_offsets = make.ints(2, 140, 140, 170, 300), make.ints(100, 400, 410, 410, 668)
        call = make.tokens(670) | {"q": make.normal(303, HEADS, 64), "causal": True, "window": 100}
        return call | {"q_offsets": q_offsets, "kv_offsets": kv_offsets}

    assert_is_near_the_reference(backend, make_call)


@on_hopper
@pytest.mark.parametrize("storage", ["pages", "ring"])
def test_dead_slots_of_a_cache_are_not_read(backend, storage):
    def make_call(make):
        call = make.tokens(200) | {"q_offsets": make.ints(0, 140, 141, 200), "window": 90}
        if storage == "ring":
            cache = make.paged_cache(1000, 50, 0, page_size=7, width=20, ring=foveal.Ring())
            return call | {"cache": cache, "sink_tokens": 3}
        cache = make.paged_cache(340, 50, 30, page_size=7, width=70, left_padding=make.ints(0, 0, 21))
        cache.page_table[0, :35] = -1
        cache.k[cache.page_table[2, :3]] = cache.v[cache.page_table[2, 13:]] = torch.nan
        return call | {"cache": cache}

    assert_is_near_the_reference(backend, make_call)


@on_every_kernel
def test_keys_that_a_padding_mask_hides_change_no_bit(backend):
    make = Maker(backend.device)
    call = make.tokens(2, 300) | {"q": make.normal(2, 40, HEADS, 64), "precision": "int8"}
    keep = make.below(3, 2, HEADS, 1, 300) > 0
    before = attend(call | {"mask": keep})
    hidden = ~keep.view(2, KV_HEADS, -1, 300).any(2).mT
    call["k"][hidden], call["v"][hidden] = torch.nan, torch.inf
    for result, wanted in zip(attend(call | {"mask": keep}), before, strict=True):
        assert wanted.isfinite().all()
        assert_same_bits(result, wanted)


@on_every_kernel
def test_e4m3_inputs_come_with_their_scales(backend):
    def make_call(make):
        codes = {name: (40 * x).to(E4M3) for name, x in make.tokens(2, 140).items()}
        scales = [(1 + make.below(4, 2, heads)) / 128 for heads in (HEADS, KV_HEADS, KV_HEADS)]
        return codes | {"qkv_scales": scales}

    assert_is_near_the_reference(backend, make_call)


@on_every_kernel
def test_a_nan_reaches_the_results(backend):
    call = Maker(backend.device).tokens(3, 140, dim=72) | {"precision": "int8"}
    call["q"][0, 7, 0, 1] = call["k"][1, 9, 0, 2] = call["v"][2, 139, 1, 3] = torch.nan
    expected = torch.zeros(3, 140, HEADS, 72, dtype=torch.bool)
    expected[0, 7, 0] = expected[1, :, :2] = expected[2, :, 2:, 3] = True
    assert torch.equal(attend(call)[0].isnan().cpu(), expected)


@on_every_kernel
def test_a_bad_page_spoils_only_its_sequence(backend):
    make = Maker(backend.device)
    cache = make.paged_cache(70, 21, v_page_table=make.pages(2, 8))
    cache.v_page_table[0, 1] = 99
    out, lse = attend(make.tokens(2, 40) | {"cache": cache, "precision": "int8"})
    assert cache.status == BAD_PAGE
    assert all(x[0].isnan().all() and x[1].isfinite().all() for x in (out, lse))


@on_every_kernel
def test_an_invariant_sequence_has_the_same_bits_alone(backend):
    make = Maker(backend.device)
    q, (_, k, v) = make.normal(140, HEADS, 64), make.tokens(1900).values()
    options = {"precision": "int8", "batch_invariant": True}
    packed = attend(
        {"q": q, "k": k, "v": v, "q_offsets": make.ints(0, 70, 140), "kv_offsets": make.ints(0, 50, 1900)} | options
    )
    alone = attend({"q": q[None, 70:], "k": k[None, 50:], "v": v[None, 50:]} | options)
    assert_same_bits(packed[0][70:], alone[0][0])

"""8-bit caches, and outputs of 8 and 4 bits, in prepare and both prefill kernels."""

import dataclasses

import pytest
import torch

import foveal
from backends import BAD_PAGE, EMULATED, GPU, SM_89, on
from maker import HEADS, KV_HEADS, Maker, attend
from oracle import assert_same_bits

FP8, NVFP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

on_both_kernels = on(GPU + EMULATED)
on_portable = on(GPU[:1] + EMULATED[:1])


def in_8_bits(cache, dtype):
    scale = torch.tensor([0.04, 0.031], device=cache.k.device)
    k, v = ((x.float() * 25).clamp(-127, 127).to(dtype) for x in (cache.k, cache.v))
    return dataclasses.replace(cache, k=k, v=v, k_scale=scale, v_scale=scale.flip(0))


def on_the_reference(make_call):
    with foveal.use_backend("reference"):
        return attend(make_call(Maker("cpu")))


def assert_matches_the_reference(backend, make_call):
    call = make_call(Maker(backend.device))
    results, expected = attend(call), on_the_reference(make_call)
    for result, wanted in zip(results[:2], expected[:2], strict=True):
        torch.testing.assert_close(result.cpu(), wanted, rtol=2**-8, atol=2**-8)
    for pool, wanted in zip(results[2:], expected[2:], strict=True):
        assert_same_bits(pool.cpu(), wanted)
    assert call["cache"].status == 0


def quarter_turns(make, channels):
    """A RoPE that rounds nothing, so that every backend must store the same codes."""
    turns = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]], device=make.device)
    return foveal.Rope(turns[make.below(4, 512, channels // 2)])


@on([*GPU, *EMULATED])
@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_a_mixed_batch(backend, dtype):
    def make_call(make):
        cache = in_8_bits(make.paged_cache(70, 0, 21, left_padding=make.ints(3, 0, 0)), dtype)
        packing = {"q_offsets": make.ints(0, 40, 139, 140), "max_q_len": 99}
        return make.tokens(140) | packing | {"rope": quarter_turns(make, 32), "cache": cache}

    assert_matches_the_reference(backend, make_call)


@on([*GPU, EMULATED[0], *SM_89])
def test_every_code_is_read_exactly(backend):
    codes = torch.arange(256, dtype=torch.uint8, device=backend.device).view(2, 1, 2, 64).view(FP8)
    cache = foveal.KVCache(torch.zeros_like(codes), codes, Maker(backend.device).ints(1, 1), v_scale=0.5)
    q = torch.zeros(2, 70, 2, 64, dtype=torch.float16, device=backend.device)
    out = foveal.cached_attention(q, None, None, cache, causal=False)
    torch.testing.assert_close(out, (codes.half() / 2).expand_as(out), rtol=0, atol=0, equal_nan=True)


@on([*GPU, EMULATED[1]])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_latent_cache_of_codes(backend, precision):
    def make_call(make):
        pool = make.normal(2, 128, 1, 96).to(FP8)
        cache = foveal.KVCache(pool, pool[..., :64], make.ints(50, 7), k_scale=0.7)
        tokens = {"q": make.normal(2, 70, HEADS, 96), "k": make.normal(2, 70, 1, 96), "v": None}
        return tokens | {"cache": cache, "precision": precision}

    (out, _, pool, _), (wanted, _, wanted_pool, _) = (
        attend(make_call(Maker(backend.device))),
        on_the_reference(make_call),
    )
    assert (out.cpu() - wanted).norm() <= (0.045 if precision else 2**-10) * wanted.norm()
    assert_same_bits(pool.cpu(), wanted_pool)


@on_portable
@pytest.mark.parametrize(("dim", "dtype"), [(37, torch.float16), (272, torch.float16), (48, torch.float32)], ids=str)
def test_codes_of_any_head_size(backend, dim, dtype):
    def make_call(make):
        tokens = {name: x.to(dtype) for name, x in make.tokens(1, 70, dim=dim).items()}
        return tokens | {"cache": in_8_bits(make.paged_cache(30, dim=dim), FP8)}

    assert_matches_the_reference(backend, make_call)


@on_portable
def test_a_shifted_ring_of_codes(backend):
    def make_call(make):
        cache = make.paged_cache(200, 0, page_size=7, width=6, ring=foveal.Ring(), position_shift=True)
        options = {"window": 39, "sink_tokens": 3, "rope": make.rope(64)}
        return make.tokens(2, 70) | options | {"cache": in_8_bits(cache, torch.int8)}

    assert_matches_the_reference(backend, make_call)


@on_both_kernels
def test_a_bad_page_of_codes(backend):
    make = Maker(backend.device)
    cache = in_8_bits(make.paged_cache(30, 30), torch.int8)
    cache.page_table[1, 0] = 999
    out = foveal.cached_attention(**make.tokens(2, 70), cache=cache)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()
    assert cache.status == BAD_PAGE


def values_and_steps(result, v_dim):
    """What the codes stand for, and the distance to the next code."""
    if isinstance(result, torch.Tensor):
        values = result.cpu().float()
        return values, (values.abs() / 8).clamp(min=2**-9)
    codes, scales = (x.view(torch.uint8).cpu() for x in result)
    units = E2M1[torch.stack([codes & 15, codes >> 4], -1).long()].flatten(-2)
    rows = scales.view(-1, scales.shape[1] // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(scales.shape)
    rows = rows[: codes.shape[:-2].numel(), : HEADS * v_dim // 16].view(FP8).float()
    scale = rows.repeat_interleave(16, -1).view(units.shape)
    return units * scale, 2 * scale


@on([*GPU, EMULATED[1]])  # which falls back on the portable kernel for odd and wide heads
@pytest.mark.parametrize(
    ("dtype", "v_dim", "precision"),
    [(FP8, 40, None), (FP8, 21, None), (NVFP4, 48, None), (NVFP4, 272, None), (NVFP4, 144, "int8")],
    ids=str,
)
def test_outputs_are_rounded_results(backend, dtype, v_dim, precision):
    make = Maker(backend.device)
    call = make.tokens(3, 70) | {"v": make.normal(3, 70, KV_HEADS, v_dim), "q_lengths": make.ints(70, 33, 71)}
    call |= {"causal": True, "precision": precision}
    exact = 3 * foveal.attention(**call).cpu().float()
    values, steps = values_and_steps(foveal.attention(**call, out_dtype=dtype, out_scale=3.0), v_dim)
    assert ((values - exact).abs() <= steps / 2 + exact.abs() * 2**-10)[:2].all()
    assert not values[1, 33:].any()
    assert values[2].isnan().all()


@on([*GPU, EMULATED[0]])
@pytest.mark.parametrize("dtype", [FP8, NVFP4], ids=str)
@pytest.mark.parametrize("stride", [1, 2], ids=["contiguous", "strided"])
def test_outputs_have_the_references_bits(backend, dtype, stride):
    def result(make):
        """Each query sees one key, so that its result is that value exactly."""
        call = make.tokens(2, 70) | {"q": torch.zeros(2, 70, HEADS, 64, dtype=torch.float16, device=make.device)}
        codes = torch.zeros(2, 70, HEADS, 64 if dtype == FP8 else 32, stride, dtype=torch.uint8, device=make.device)
        scales = torch.zeros(256, 16, dtype=torch.uint8, device=make.device)
        out = codes[..., 0].view(dtype)
        foveal.attention(**call, window=(0, 0), out=out if dtype == FP8 else (out, scales.view(FP8)), out_scale=200.0)
        return codes.cpu(), scales.cpu()

    results = result(Maker(backend.device))
    with foveal.use_backend("reference"):
        for got, wanted in zip(results, result(Maker("cpu")), strict=True):
            assert_same_bits(got, wanted)

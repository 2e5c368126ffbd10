"""Caches with block scales. The conformance suite combines NVFP4 with every option, and records share its code."""

import math
from dataclasses import replace

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, HOST, REFERENCE, on
from conformance.codes import NVFP4, to_nvfp4
from foveal._api._formats import E4M3, decode_records
from oracle import assert_accurate, assert_same_bits, indices, normal

ALL = HOST + EMULATED[1:] + GPU
RECORD_DIMS = {656: 576, 584: 512}
both_records = pytest.mark.parametrize("size", RECORD_DIMS)


def to_records(x):
    """The bytes of [pages, page size, 1, D], as the contract lays them out."""
    block = 128 if x.shape[-1] == 576 else 64
    blocks, tail = x[..., :-64].float().unflatten(-1, (-1, block)), x[..., -64:].bfloat16().view(torch.uint8)
    exponents = (blocks.abs().amax(-1).double() / 448).log2().ceil().clamp(min=-13).float()
    codes = (blocks / 2 ** exponents[..., None]).flatten(-2).to(E4M3).view(torch.uint8)
    if block == 128:
        return torch.cat([codes, (2**exponents).view(torch.uint8), tail], -1)
    scales = torch.nn.functional.pad(exponents + 127, (0, 1)).to(torch.uint8)
    return torch.cat([torch.cat([codes, tail], -1).flatten(1), scales.flatten(1)], 1).view(*x.shape[:-1], 584)


def uneven(backend, *shape, dtype=torch.bfloat16):
    """Each 64 channels have a size of their own."""
    sizes = 2.0 ** torch.randint(-18, 2, (*shape[:-1], shape[-1] // 64)).repeat_interleave(64, -1)
    return (torch.randn(shape) * sizes).to(backend.device, dtype)


def record_cache(pool, *lengths, **fields):
    return foveal.KVCache(pool, pool[..., :512], *lengths, **fields)


def nvfp4_cache(backend, pages, page_size, heads, dim, *lengths):
    """Each page has its codes and then its scales, as in vLLM."""
    pool = torch.zeros(2, pages, page_size * heads * dim * 9 // 16, dtype=torch.uint8, device=backend.device)
    codes, scales = (x.view(2, pages, page_size, heads, -1) for x in pool.tensor_split([pool.shape[2] // 9 * 8], 2))
    k_scales, v_scales = scales.view(E4M3)
    return foveal.KVCache(*codes.view(NVFP4), *lengths, k_block_scales=k_scales, v_block_scales=v_scales)


@on(ALL)
@both_records
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_write_cache_lays_records_out(backend, size, dtype):
    x = uneven(backend, 3, 5, 1, RECORD_DIMS[size], dtype=dtype)
    x[0, :3, 0, 0] = torch.tensor([448, 450, 0])  # the largest magnitude with a scale of 1, and one that needs 2
    x[0, 2] = 0
    pool = torch.zeros(3, 5, 1, size, dtype=torch.uint8, device=backend.device)
    slots = torch.randperm(15).to(backend.device)
    foveal.write_cache(x.flatten(0, 1)[slots], None, record_cache(pool), slots)
    assert_same_bits(pool, to_records(x))


@on(ALL)
def test_write_cache_lays_nvfp4_out(backend):
    k, v = uneven(backend, 2, 12, 40, 64)  # more heads than a warp converts at once
    cache = replace(nvfp4_cache(backend, 3, 4, 40, 64), k_scale=2.0**-6)
    foveal.write_cache(k, v, cache, torch.arange(12, device=backend.device))
    for x, codes, scales in (k * 64, cache.k, cache.k_block_scales), (v, cache.v, cache.v_block_scales):
        for found, expected in zip((codes, scales), to_nvfp4(x.float()), strict=True):
            assert_same_bits(found.view(torch.uint8).flatten(0, 1), expected)


@on(ALL)
@both_records
@pytest.mark.parametrize(("q_len", "heads"), [(1, 16), (20, 2)], ids=["decode", "prefill"])
def test_records_are_appended_and_read(backend, size, q_len, heads):
    dim = RECORD_DIMS[size]
    q, x = normal(backend, 1, q_len, heads, dim), uneven(backend, 6, 8, 1, dim)
    expected_pool, k = to_records(x), x.view(1, 48, 1, dim)
    new = k[:, -q_len:].clone()
    k[:, -q_len:] = 0
    pool = to_records(x).view(E4M3)  # as FlashMLA has it
    cache = record_cache(pool, indices(backend, [48 - q_len]), page_table=indices(backend, [list(range(6))]))
    out = foveal.cached_attention(q, new, None, cache)
    assert_same_bits(pool, expected_pool)
    stored = decode_records(expected_pool).view(1, 48, 1, dim).bfloat16()
    assert_accurate(out, q, stored, stored[..., :512], causal=True)


@on(ALL)
def test_listed_records_may_have_any_scales(backend):
    """vLLM's are no powers of two."""
    q, pool = normal(backend, 2, 1, 64, 576), to_records(normal(backend, 8, 16, 1, 576))
    pool[..., 512:528].view(torch.float32).mul_(0.5 + torch.rand(8, 16, 1, 4).to(backend.device))
    slots = torch.rand(2, 1, 1, 128).topk(40).indices.to(backend.device)
    cache = record_cache(pool, indices(backend, [0, 0]))
    out = foveal.cached_attention(q, None, None, cache, key_list=foveal.KeyList(slots, slots=True))
    k = decode_records(pool).flatten(0, 1)[slots[:, 0, 0]]
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.transpose(1, 2), k.transpose(1, 2)[..., :512]
    )
    assert (out - exact).norm() < 2 * torch.finfo(out.dtype).eps * exact.norm()


@on(EMULATED + GPU)
@both_records
def test_long_lists_of_records_lap_the_stages(backend, size):
    dim = RECORD_DIMS[size]
    q, pool = normal(backend, 5, 1, 70, dim), to_records(uneven(backend, 16, 32, 1, dim))
    slots, counts = torch.rand(5, 1, 1, 512).topk(330).indices.to(backend.device), [330, 1, 33, 200, 64]
    listed = foveal.KeyList(slots, counts=indices(backend, counts).view(5, 1, 1), slots=True)
    out = foveal.cached_attention(q, None, None, record_cache(pool, indices(backend, [0] * 5)), key_list=listed)
    for b, count in enumerate(counts):
        k = decode_records(pool).flatten(0, 1)[slots[b, 0, :, :count]].bfloat16()
        assert_accurate(out[b, None], q[b, None], k, k[..., :512])


@on(CPU + EMULATED[1:] + GPU)
@both_records
def test_a_ring_of_records_agrees_with_the_reference(backend, size):
    dim = RECORD_DIMS[size]
    rope = foveal.Rope(torch.rand(64, 32, 2).to(backend.device), first_channel=dim - 64)
    cache = record_cache(to_records(normal(backend, 2, 12, 1, dim)), indices(backend, [30, 4]), ring=foveal.Ring())
    q, k = normal(backend, 2, 15, 2, dim), normal(backend, 2, 15, 1, dim)
    with foveal.cross_check():
        assert foveal.cached_attention(q, k, None, cache, window=12, rope=rope).isfinite().all()


@on(ALL)
def test_a_nan_is_stored_as_one(backend):
    k, q = normal(backend, 2, 1, 1, 512), normal(backend, 2, 1, 1, 512)
    k[0, 0, 0, 70] = math.nan
    lengths = indices(backend, [0, 0])
    caches = record_cache(to_records(k * 0 + 1), lengths), nvfp4_cache(backend, 2, 1, 1, 512, lengths)
    for cache, v in zip(caches, (None, q), strict=True):
        assert foveal.cached_attention(q, k, v, cache).isnan().flatten(1).all(1).tolist() == [True, False]


@on(EMULATED + GPU)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_decode_reads_every_nvfp4_code_under_every_scale(backend, dtype):
    """A sequence has one key. The heads of q are unit vectors, so the LSE shows K's channels as the result does V's."""
    cache = nvfp4_cache(backend, 64, 4, 1, 64, indices(backend, [1] * 64))
    codes = (torch.arange(16) + torch.arange(4)[:, None] * 5).flatten() % 16
    scales = torch.arange(256).where(torch.arange(256) % 128 != 127, 0).byte().view(E4M3).view(64, 1, 1, 4)
    for pool, block_scales in (cache.k, cache.k_block_scales), (cache.v, cache.v_block_scales):
        pool.view(torch.uint8).copy_(codes[::2] + 16 * codes[1::2])
        block_scales.copy_(scales)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = (torch.cat([sizes, -sizes])[codes] * scales.float().repeat_interleave(16, -1)).to(backend.device)
    q = torch.eye(64, dtype=dtype, device=backend.device).expand(64, 1, -1, -1)
    assert foveal.explain(q, None, None, cache).startswith("decode")
    out, lse = foveal.cached_attention(q, None, None, cache, scale=1, return_lse=True)
    assert torch.equal(out.float(), values.expand_as(out))
    torch.testing.assert_close(lse.flatten(), values.flatten(), rtol=1e-6, atol=1e-7)


@on(CPU + GPU[:1])
def test_the_torch_ops_declare_the_block_scales_as_written(backend):
    def step(cache, q, k, v):
        foveal.write_cache(v[0], k[0], cache, indices(backend, [0, 1]))
        return foveal.cached_attention(q, k, v, cache)

    def new_cache():
        pools = [torch.zeros(1, 4, 2, 16, dtype=torch.uint8, device=backend.device).view(NVFP4) for _ in "kv"]
        scales = {f"{half}_block_scales": normal(backend, 1, 4, 2, 2, dtype=E4M3) for half in "kv"}
        return foveal.KVCache(*pools, indices(backend, [2]), **scales)

    tokens, eager, compiled = normal(backend, 3, 1, 2, 2, 32), new_cache(), new_cache()
    assert_same_bits(torch.compile(step, fullgraph=True, backend="aot_eager")(compiled, *tokens), step(eager, *tokens))
    assert_same_bits(compiled.v_block_scales, eager.v_block_scales)


@on(REFERENCE)
def test_cross_check_finds_a_wrong_block_scale(backend):
    from foveal._api import _cross_check

    cache = nvfp4_cache(backend, 2, 4, 2, 64)
    foveal.write_cache(*normal(backend, 2, 8, 2, 64), cache, torch.arange(8))
    exact = {"cache.k": cache.k, "cache.k_block_scales": cache.k_block_scales}
    wrong = exact | {"cache.k_block_scales": (cache.k_block_scales.float() * 2).to(E4M3)}
    assert _cross_check._compare_cache(exact, exact) == 0
    with pytest.raises(_cross_check.DisagreementError):
        _cross_check._compare_cache(wrong, exact)


@on(CPU)
def test_refusals(backend):
    lengths = indices(backend, [0])
    four_bits, records = nvfp4_cache(backend, 1, 4, 1, 64, lengths), torch.zeros(1, 4, 1, 584, dtype=torch.uint8)

    def refused(message, cache, dim=64, **fields):
        x = normal(backend, 1, 1, 1, dim)
        with pytest.raises((ValueError, TypeError), match=message):
            foveal.cached_attention(x, x, x if dim < 512 else None, replace(cache, **fields))

    refused("cache.k_block_scales is missing", four_bits, k_block_scales=None)
    refused("cache.v_block_scales is missing", four_bits, v_block_scales=None)
    refused(r"D / 16 = 4\]", four_bits, k_block_scales=four_bits.k_block_scales[..., :2])
    refused("overlap", four_bits, v_block_scales=four_bits.k_block_scales)
    refused("NVFP4 needs a multiple of 16", four_bits, dim=72)
    refused("aligned to 8 bytes", four_bits, k=torch.zeros(1, 4, 1, 33, dtype=torch.uint8)[..., 1:].view(NVFP4))
    refused("has only one", four_bits, second_k=four_bits.k, second_v=four_bits.v)
    refused(
        "must be float4_e2m1fn_x2 to have block scales",
        four_bits,
        k=normal(backend, 1, 4, 1, 64),
        v=normal(backend, 1, 4, 1, 64),
    )
    refused("a record's bytes = 656", record_cache(records, lengths), dim=576)
    refused("view its bytes as its dtype", record_cache(records, lengths))
    refused(r"must be the view cache.k\[..., :512\]", record_cache(records, lengths), dim=512, v=records[..., :448])
    refused("records hold their own scales", record_cache(records, lengths), dim=512, k_scale=2.0)
    refused("must be contiguous", record_cache(records[:, ::2], lengths), dim=512)

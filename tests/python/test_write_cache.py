"""write_cache stores each token in its slot, in the cache's format, and touches nothing else."""

import numpy as np
import pytest
import torch

import foveal
from backends import BAD_PAGE, BAD_SCALE, CPU, EMULATED, GPU, HOST, on
from oracle import assert_same_bits

FP8 = torch.float8_e4m3fn
PAGES = 6


def pools(layout, page_size, heads, dim, dtype, device):
    """Random bits, so that a stray write shows. Returns the memory, and K and V as views of it."""
    shape, order = {
        "apart": ((2, PAGES, page_size, heads, dim), (0, 1, 2, 3, 4)),
        "interleaved by pages": ((PAGES, 2, page_size, heads, dim), (1, 0, 2, 3, 4)),
        "heads first, K beside V": ((PAGES, heads, page_size, 2, dim), (3, 0, 2, 1, 4)),
        "channels first": ((2, PAGES, heads, dim, page_size), (0, 1, 4, 2, 3)),
    }[layout]
    memory = (20 * torch.randn(shape)).to(dtype).to(device)
    return memory, lambda x: x.permute(order).unbind()


def stored(x, dtype, scale):
    if dtype == x.dtype:
        return x
    x = x.float() * (1 / scale[:, None])
    return (x.round().clamp(-128, 127) if dtype == torch.int8 else x.clamp(-448, 448)).to(dtype)


def put(pool, slots, rows):
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if slot >= 0:
            pool[slot // pool.shape[1], slot % pool.shape[1]] = row


@on(HOST + GPU + EMULATED)
@pytest.mark.parametrize(
    ("layout", "page_size", "heads", "dim", "dtype", "cache_dtype", "slot_dtype"),
    [
        ("apart", 16, 8, 128, torch.bfloat16, torch.bfloat16, torch.int64),
        ("apart", 7, 3, 20, torch.float32, torch.float32, torch.int32),
        ("interleaved by pages", 48, 2, 64, torch.float16, torch.float16, torch.int32),
        ("channels first", 8, 5, 33, torch.float16, torch.int8, torch.int64),
        ("apart", 16, 40, 256, torch.bfloat16, torch.int8, torch.int64),
        ("heads first, K beside V", 16, 4, 128, torch.bfloat16, FP8, torch.int64),
    ],
)
def test_tokens_reach_their_slots(backend, layout, page_size, heads, dim, dtype, cache_dtype, slot_dtype):
    device = backend.device
    memory, views = pools(layout, page_size, heads, dim, cache_dtype, device)
    expected = memory.cpu().clone()
    k, v = torch.randn(37, 3, heads, dim).to(dtype).to(device)[:, 1:].unbind(1)  # views of a fused projection
    slots = torch.randperm(PAGES * page_size)[:37].to(slot_dtype)
    slots[[0, 5, 36]] = torch.tensor([-1, torch.iinfo(slot_dtype).min, -1], dtype=slot_dtype)
    scales = 0.004 + 0.03 * torch.rand(2, heads)
    named = dict(zip(("k_scale", "v_scale"), scales.to(device), strict=True)) if cache_dtype != dtype else {}
    cache = foveal.KVCache(*views(memory), **named)

    foveal.write_cache(k, v, cache, slots.to(device).repeat_interleave(2)[::2])

    for pool, rows, scale in zip(views(expected), (k, v), scales, strict=True):
        put(pool, slots, stored(rows.cpu(), cache_dtype, scale))
    assert memory.cpu().float().equal(expected.float())
    assert cache.status == 0


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
def test_a_write_and_a_read_equal_an_append(backend, cache_dtype):
    """In a latent cache, which takes no v."""
    device = backend.device
    q, k = (torch.randn(1, 20, heads, 96, dtype=torch.bfloat16).to(device) for heads in (4, 1))
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[2, 0]], [20]))
    scale = {"k_scale": 0.02} if cache_dtype == FP8 else {}
    written, appended = (
        foveal.KVCache(pool, pool[..., :64], lengths, page_table=table, lengths_include_new=True, **scale)
        for pool in torch.zeros(2, 3, 16, 1, 96).to(cache_dtype).to(device)
    )
    foveal.cached_attention(q, k, None, appended)
    foveal.write_cache(k[0], None, written, torch.tensor([*range(32, 48), *range(4)], device=device))
    assert_same_bits(written.k, appended.k)
    assert_same_bits(*(foveal.cached_attention(q, None, None, cache) for cache in (written, appended)))


def call(device="cpu", cache_dtype=torch.float16, **fields):
    k, v = torch.randn(2, 3, 2, 16, dtype=torch.float16).to(device)
    cache = foveal.KVCache(*torch.zeros(2, 4, 8, 2, 16).to(cache_dtype).to(device), **fields)
    return {"k": k, "v": v, "cache": cache, "slots": torch.tensor([9, 0, 31], device=device)}


def latent_cache():
    pool = torch.zeros(4, 8, 2, 16, dtype=torch.float16)
    return foveal.KVCache(pool, pool[..., :8])


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda a: {"slots": torch.tensor([0, 1, 32])}, ValueError, r"slots\[2\] is 32; it must be below 32"),
        (lambda a: {"slots": torch.tensor([0, 1, 2**35 + 1])}, ValueError, r"slots\[2\] is 34359738369"),
        (lambda a: {"slots": a["slots"][:2]}, ValueError, r"slots has shape \[2\]; it must be \[T = 3\]"),
        (lambda a: {"slots": a["slots"].float()}, TypeError, "slots has dtype float32; it must be int32 or int64"),
        (lambda a: {"slots": None}, ValueError, "slots is missing"),
        (lambda a: {"k": a["k"][None]}, ValueError, r"k has shape \[1, 3, 2, 16\]; it must be \[T, Hkv, D\]"),
        (lambda a: {"k": a["k"].repeat(1, 2, 1)}, ValueError, "k has 4 heads; it must have the 2 of cache.k"),
        (lambda a: {"k": a["k"].float()}, TypeError, "cache.k has dtype float16"),
        (lambda a: {"k": a["cache"].k[0, :3]}, ValueError, "cache.k overlaps k"),
        (lambda a: {"v": None}, ValueError, "v is missing"),
        (lambda a: {"cache": None}, TypeError, "cache is None"),
        (lambda a: {"cache": latent_cache()}, ValueError, "v is given, but cache.v is a view of cache.k"),
        (lambda a: call(v_page_table=torch.zeros(1, 1).int()), ValueError, "cache.v_page_table is given"),
        (lambda a: call(cache_dtype=torch.int8), ValueError, "cache.k_scale is absent"),
        (lambda a: call(cache_dtype=FP8, v_scale=0.0), ValueError, "cache.v_scale is 0"),
        (lambda a: call(k_scale=2.0), ValueError, "cache.k_scale is given, but cache.k has dtype float16"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(spoil, error, message):
    arguments = call()
    arguments |= spoil(arguments)
    with pytest.raises(error, match=message):
        foveal.write_cache(**arguments)
    assert arguments["cache"] is None or not arguments["cache"].k.float().any()


@on(GPU + EMULATED[1:])
def test_a_gpu_reports_a_bad_slot_or_scale(backend):
    arguments = call(backend.device, FP8) | {"slots": torch.tensor([2**35 + 1, 5, 32], device=backend.device)}
    foveal.write_cache(**arguments)
    assert arguments["cache"].status == BAD_PAGE
    assert arguments["cache"].k.float().flatten(2).any(2).nonzero().tolist() == [[0, 5]]

    arguments = call(backend.device, FP8, v_scale=-1.0)
    foveal.write_cache(**arguments)
    assert arguments["cache"].status == BAD_SCALE


def test_no_tokens_are_a_call_too(backend):
    arguments = call(backend.device)
    foveal.write_cache(**{name: x if name == "cache" else x[:0] for name, x in arguments.items()})
    assert not arguments["cache"].k.any()


def test_numpy_arrays():
    k, v = np.random.default_rng(0).standard_normal((2, 2, 1, 8), dtype=np.float32)
    memory = np.zeros((2, 3, 4, 1, 8), np.float32)
    with foveal.cross_check():
        foveal.write_cache(k, v, foveal.KVCache(*memory), np.array([6, -1]))
    assert (memory[:, 1, 2] == [k[0], v[0]]).all()
    assert np.count_nonzero(memory) == 16


@on(CPU)
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_write_comes_before_the_read(backend, compiler):
    def step(q, k, v, cache, slots):
        foveal.write_cache(k, v, cache, slots)
        return foveal.cached_attention(q, None, None, cache)

    q, k, v = torch.randn(3, 3, 2, 16)
    cache = foveal.KVCache(*torch.zeros(2, 1, 8, 2, 16), torch.tensor([3], dtype=torch.int32))
    out = torch.compile(step, backend=compiler, fullgraph=True)(q[None], k, v, cache, torch.arange(3))
    assert_same_bits(cache.v[0, :3], v)
    assert_same_bits(out, foveal.cached_attention(q[None], None, None, cache))

"""Streams, threads, devices and memory on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foveal
from backends import GPU, on
from oracle import assert_accurate, assert_all, assert_same_bits, indices, operands, paged

on_each = on(GPU)
on_one = on(GPU[:1])  # for what does not depend on the kernel

PREFILL, DECODE = (600, 600), (1, 8192)
both_phases = pytest.mark.parametrize("lengths", [PREFILL, DECODE], ids=["prefill", "decode"])


def occupy_the_stream(cycles=10**8):
    torch.cuda._sleep(cycles)


@on_each
@both_phases
def test_a_call_runs_on_the_callers_stream(backend, lengths):
    q, k, v = operands(backend, *lengths)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        foveal.attention(q, k, v.fill_(1))
        occupy_the_stream()
        assert_all(foveal.attention(q, k, v.fill_(2)), 2)


@on_each
def test_no_call_synchronises(backend):
    q, k, v = operands(backend, *PREFILL)
    cache = paged(backend, *operands(backend, 1, 2048)[1:], [1000], page_size=16)
    cache.lengths = cache.lengths.long()
    offsets, mask = indices(backend, [0, 100, 600]), torch.rand(600, 600, device="cuda") < 0.5

    def calls():
        out, lse = foveal.attention(q, k, v, mask=mask, return_lse=True)
        foveal.merge([out, out], [lse, lse])
        foveal.attention(q[0], k[0], v[0], q_offsets=offsets)
        foveal.cached_attention(q, k, v, cache)
        foveal.cached_attention(q[:, :1], k[:, :1], v[:, :1], cache)

    calls()
    occupy_the_stream(4 * 10**9)  # about two seconds
    still_running = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not still_running.query()
    torch.cuda.synchronize()


@on_each
def test_queued_calls_keep_their_own_lengths(backend):
    q, k, v = operands(backend, 1, 1024, batch=2)
    all_lengths = [5, 900], [700, 3]
    streams = [torch.cuda.Stream() for _ in range(2)]
    caches = [[foveal.KVCache(k, v, indices(backend, lengths)) for lengths in all_lengths] for _ in streams]
    serial = [foveal.cached_attention(q, None, None, cache) for cache in caches[0]]
    torch.cuda.synchronize()

    queued = []
    for stream, its_caches in zip(streams, caches, strict=True):
        with torch.cuda.stream(stream):
            occupy_the_stream()
            queued += [foveal.cached_attention(q, None, None, cache) for cache in its_caches]
    torch.cuda.synchronize()
    for out, expected in zip(queued, serial * 2, strict=True):
        assert_same_bits(out, expected)


@on_each
@both_phases
def test_the_same_call_gives_the_same_bits_on_two_busy_streams(backend, lengths):
    q, k, v = operands(backend, *lengths, batch=2, heads=8)
    expected = foveal.attention(q, k, v, causal=True)
    torch.cuda.synchronize()
    outs = []
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            occupy_the_stream()
            outs += [foveal.attention(q, k, v, causal=True) for _ in range(20)]
    torch.cuda.synchronize()
    for out in outs:
        assert_same_bits(out, expected)


@on_each
def test_the_workspace_may_hold_any_bits(backend, monkeypatch):
    calls = [operands(backend, *lengths) for lengths in (PREFILL, DECODE, (200, 8192))] * 2
    attend = foveal._core.attend

    def run(filler):
        def attend_on_filled_workspace(*arguments):
            attend(*arguments[:-1], lambda size: arguments[-1](size).view(torch.int8).fill_(filler))

        monkeypatch.setattr(foveal._core, "attend", attend_on_filled_workspace)
        return [foveal.attention(*call) for call in calls]

    for dirty, clean in zip(run(-1), run(0), strict=True):
        assert_same_bits(dirty, clean)


@on_each
def test_the_workspace_does_not_grow_with_the_scores(backend):
    tokens = 65_536
    q, k, v = operands(backend, tokens, tokens)
    out = torch.empty_like(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    foveal.attention(q, k, v, causal=True, out=out)
    assert torch.cuda.max_memory_allocated() - before < tokens * tokens // 64  # less than a bit for each score
    assert_accurate(out[:, -16:], q[:, -16:], k, v, causal=True)


@on_each
@both_phases
def test_a_thread_that_never_used_cuda_may_call(backend, lengths):
    q, k, v = operands(backend, *lengths)

    def call():
        with backend.use():
            return foveal.attention(q, k, v)

    expected = call()
    with ThreadPoolExecutor(1) as fresh_thread:
        assert_same_bits(fresh_thread.submit(call).result(), expected)


@on_each
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_may_be_on_another_gpu_than_the_current_one(backend):
    first = operands(backend, 512, 512, dim=128)
    second = [x.to("cuda:1") for x in first]
    foveal.attention(*first)
    assert_accurate(foveal.attention(*second), *second)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="cuda:1"):
        foveal.attention(first[0], *second[1:])


@on_one
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_mixed_devices_are_refused(backend, name):
    q, k, v = operands(backend, 4, 4)
    with foveal.use_backend(name), pytest.raises(ValueError, match="cuda:0"):
        foveal.attention(q, k.cpu(), v)


@on_one
def test_the_reference_takes_cuda_tensors(backend):
    q, k, v = operands(backend, 5, 5)
    cache = foveal.KVCache(torch.zeros_like(k), torch.zeros_like(v), indices(backend, [0]))
    with foveal.use_backend("reference"):
        assert foveal.explain(q, k, v, cache).startswith("reference")
        out, lse = foveal.cached_attention(q, k, v, cache, return_lse=True)
        merged, _ = foveal.merge([out, out], [lse, lse])
    assert_accurate(merged, q, k, v, causal=True)
    assert_same_bits(cache.k, k)
    assert_same_bits(cache.v, v)


@on_one
def test_a_latent_cache_stays_latent_on_the_reference(backend):
    q, k, _ = operands(backend, 5, 5)
    pages = torch.zeros_like(k)
    with foveal.use_backend("reference"):
        out = foveal.cached_attention(q, k, None, foveal.KVCache(pages, pages[..., :32], indices(backend, [0])))
    assert_accurate(out, q, k, k[..., :32], causal=True)
    assert_same_bits(pages, k)

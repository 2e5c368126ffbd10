"""Calls that run at the same time, from streams and from CUDA graphs, and calls that run out of memory."""

from itertools import accumulate, combinations_with_replacement
from unittest import mock

import pytest
import torch

import foveal
from backends import BAD_LENGTH, EMULATED, GPU, on
from oracle import assert_accurate, assert_same_bits, indices, operands, paged

KINDS = ["split prefill", "split decode", "queued prefill", "mixed batch"]


def calls_with_counters(backend, kind, cached):
    """Two calls on other queries, whose CTAs meet through counters and leave most SMs free."""
    q_lens, keys = {
        "split prefill": ([128], 32768),
        "split decode": ([1], 65536),
        "queued prefill": ([3000, 20, 2000, 4000], 4096),
        "mixed batch": ([1, 2000, 1, 4000], 16384),
    }[kind]
    q = operands(backend, sum(q_lens), 1, batch=2)[0]
    k, v = operands(backend, 1, keys, batch=len(q_lens))[1:]
    options = {"q_offsets": indices(backend, [0, *accumulate(q_lens)]), "max_q_len": max(q_lens)}
    if cached:
        cache = paged(backend, k, v, [keys] * len(q_lens), page_size=64)
        return [lambda q=each: foveal.cached_attention(q, None, None, cache, **options) for each in q]
    if len(q_lens) == 1:
        return [lambda q=each: foveal.attention(q[None], k, v) for each in q]
    options["kv_offsets"] = indices(backend, range(0, len(k) * keys + 1, keys))
    return [lambda q=each: foveal.attention(q, k.flatten(0, 1), v.flatten(0, 1), **options) for each in q]


@on(GPU[1:])
@pytest.mark.parametrize("cached", [False, True], ids=["no cache", "one KVCache"])
@pytest.mark.parametrize("kind", KINDS)
def test_calls_that_overlap_give_the_bits_of_calls_alone(backend, kind, cached):
    calls = calls_with_counters(backend, kind, cached)
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):  # which warms up, captures, and runs the first of each pair
        alone = [call() for call in calls]

    def as_graph(call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=streams[0]):
            outs = [call() for _ in range(4)]
        return lambda: graph.replay() or outs

    def as_eager(call):
        return lambda: [call() for _ in range(4)]

    for ways in combinations_with_replacement([as_eager, as_graph], 2):
        runs = [way(call) for way, call in zip(ways, calls, strict=True)]
        for _ in range(10):
            torch.cuda.synchronize()
            results = []
            for stream in streams:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(2_000_000)  # so that both streams are full before either starts
            for run, stream in zip(runs, streams, strict=True):
                with torch.cuda.stream(stream):
                    results.append(run())
            torch.cuda.synchronize()
            for outs, expected in zip(results, alone, strict=True):
                assert_same_bits(torch.stack(outs), expected.expand(4, *expected.shape))


@on(GPU[1:])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_branches_of_one_graph(backend, kind):
    first, second = calls_with_counters(backend, kind, cached=True)
    alone, side, graph = (first(), second()), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            outs = [second()]
        outs.insert(0, first())
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(20):
        graph.replay()
        assert_same_bits(torch.stack(outs), torch.stack(alone))


@on(GPU[1:])
def test_many_graphs_come_and_go(backend):
    call = calls_with_counters(backend, "split decode", cached=False)[0]
    alone, stream = call(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(300):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            out = call()
            graph.capture_end()
            graph.replay()
            assert_same_bits(out, alone)


@on(GPU[1:])
def test_a_green_context_with_few_sms(backend):
    q, k, v = operands(backend, 1, 2048, heads=1, kv_heads=1)
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
    context.set_context()
    try:
        out = foveal.attention(q, k, v)
        torch.cuda.synchronize()
    finally:
        context.pop_context()
    assert_accurate(out, q, k, v)


@pytest.mark.parametrize(
    ("backend", "way"),
    [
        pytest.param(*each.values, way, marks=each.marks, id=f"{each.id}-{way}")
        for each, way in [(EMULATED[1], "compiled"), *((GPU[0], way) for way in ("compiled", "captured", "both"))]
    ],
    indirect=["backend"],
)
def test_a_status_that_is_fetched_afterwards_has_the_fault(backend, way):
    q, k, v = operands(backend, 1, 40, batch=2)
    lengths = indices(backend, [30, 40])
    foveal.status(backend.device).zero_()

    def call():
        return foveal.attention(q, k, v, kv_lengths=lengths)

    if way == "captured":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        call = graph.replay
    else:
        call = torch.compile(
            call, fullgraph=True, **{"mode": "reduce-overhead"} if way == "both" else {"backend": "aot_eager"}
        )
    for _ in range(3):
        call()
    assert foveal.status(backend.device) == 0
    lengths[1] = 41
    call()
    assert foveal.status(backend.device) == BAD_LENGTH


@on(GPU[1:] + EMULATED[1:])
def test_a_call_writes_nothing_if_any_of_its_allocations_fails(backend):
    q, k, v = operands(backend, 70, 70)
    cache = foveal.KVCache(*operands(backend, 1, 32)[1:], indices(backend, [5]), ring=foveal.Ring())
    before = cache.k.clone(), cache.v.clone()
    new_empty, left = torch.Tensor.new_empty, 0

    def allocate(*arguments, **keywords):
        nonlocal left
        left -= 1
        if left < 0:
            raise torch.OutOfMemoryError
        return new_empty(*arguments, **keywords)

    with mock.patch.object(torch.Tensor, "new_empty", allocate):
        for allowed in range(3):  # out, the LSE and the workspace
            left = allowed
            with pytest.raises(torch.OutOfMemoryError):
                foveal.cached_attention(q, k, v, cache, window=16, return_lse=True)
            assert_same_bits(torch.stack((cache.k, cache.v)), torch.stack(before))
    out = foveal.cached_attention(q, k, v, cache, window=16)
    assert_accurate(out[:, -1:], q[:, -1:], k[:, -16:], v[:, -16:])

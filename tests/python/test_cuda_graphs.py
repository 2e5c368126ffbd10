"""Calls that are captured in CUDA graphs."""

from itertools import accumulate

import pytest
import torch

import foveal
from backends import GPU, on
from oracle import assert_accurate, assert_all, assert_same_bits, indices, operands, paged


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def assert_decodes(out, q, k, v, lengths):
    for b, length in enumerate(lengths):
        assert_accurate(out[b, None], q[b, None], k[b, None, :length], v[b, None, :length])


@on(GPU)
@pytest.mark.parametrize("lengths", [(600, 600), (1, 8192)], ids=["prefill", "decode"])
def test_a_graph_replays_on_new_values(backend, lengths):
    q, k, v = operands(backend, *lengths)
    foveal.attention(q, k, v)
    graph, out = capture(lambda: foveal.attention(q, k, v))
    for value in 1, 2, 3:
        v.fill_(value)
        graph.replay()
        assert_all(out, value)


@on(GPU)
def test_a_graph_replays_on_new_lengths(backend):
    q, k, v = operands(backend, 1, 4096, batch=2)
    cache = paged(backend, k, v, [16, 16], page_size=16)
    graph, out = capture(lambda: foveal.cached_attention(q, None, None, cache))
    for lengths in [16, 16], [3000, 1], [0, 4096]:
        cache.lengths.copy_(indices(backend, lengths))
        graph.replay()
        assert_decodes(out, q, k, v, lengths)


@on(GPU)
@pytest.mark.parametrize("q_lens", [[1], [1] * 24, [40] + [1] * 23, [1, 900]], ids=["one", "many", "mixed", "prompt"])
def test_a_call_sees_all_results_of_the_one_before(backend, q_lens):
    """Kernels start before the last has ended, and a prefill runs beside a decode that may end first or last."""
    q = operands(backend, sum(q_lens), 1)[0][0]
    cache = paged(backend, *operands(backend, 1, 2048, batch=len(q_lens))[1:], [2048] * len(q_lens), page_size=16)
    options = {"q_offsets": indices(backend, [0, *accumulate(q_lens)]), "max_q_len": max(q_lens), "scale": 4}

    def chain(between=lambda: None):
        outs = [q]
        for _ in range(8):
            outs.append(foveal.cached_attention(outs[-1], None, None, cache, **options))
            between()
        return outs[1:]

    expected = torch.stack(chain(torch.cuda.synchronize))
    graph, outs = capture(chain)
    for _ in range(5):
        for out in outs:
            out.fill_(torch.nan)
        graph.replay()
        assert_same_bits(torch.stack(outs), expected)


@on(GPU)
def test_a_graph_decodes_a_whole_sequence(backend):
    q, k, v = operands(backend, 40, 40)
    cache = paged(backend, torch.zeros_like(k), torch.zeros_like(v), [0], page_size=16)

    def step():
        token = (x.index_select(1, cache.lengths) for x in (q, k, v))
        out = foveal.cached_attention(*token, cache)
        cache.lengths += 1
        return out

    graph, out = capture(step)
    steps = []
    for _ in range(40):
        graph.replay()
        steps.append(out.clone())
    assert_accurate(torch.cat(steps, 1), q, k, v, causal=True)


@on(GPU[:1])
def test_inductor_captures_its_own_graphs(backend):
    def function(q, k, v, cache):
        return foveal.attention(q, k, v), foveal.cached_attention(q, None, None, cache)

    q, k, v = operands(backend, 1, 8192)
    cache = foveal.KVCache(k, v, indices(backend, [8192]))
    for tensor in k, v, cache._status:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for value in range(4):  # a warm-up, the capture and two replays
        v.fill_(value)
        for out in compiled(q, k, v, cache):
            assert_all(out, value)

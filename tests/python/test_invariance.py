"""With batch_invariant, a request's bits depend on neither its batch mates, nor the cache's layout, nor a graph."""

import itertools
from dataclasses import dataclass

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, on, on_each_family
from oracle import assert_accurate, assert_same_bits, indices, operands, paged

# The new tokens of a request, and all of its tokens.
SHAPES = {"decode": (1, 2000), "draft": (4, 1500), "chunk": (300, 1000), "prompt": (2000, 2000)}
EMULATED_SHAPES = {"decode": (1, 1100), "draft": (4, 600), "chunk": (70, 300), "prompt": (200, 200)}


@dataclass
class Request:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    @property
    def stored(self):
        return len(self.k) - len(self.q)


def new_request(backend, q_len, kv_len):
    return Request(*(x[0] for x in operands(backend, q_len, kv_len, heads=4, kv_heads=1)))


def subject_and_mates(backend, shape):
    shapes = EMULATED_SHAPES if backend.emulated else SHAPES
    short = [new_request(backend, 4, 4) for _ in range(3 if backend.emulated else 63)]
    long = [new_request(backend, *shapes[name]) for name in ("decode", "chunk")]
    return new_request(backend, *shapes[shape]), short, long


def offsets(backend, tensors):
    return indices(backend, list(itertools.accumulate(map(len, tensors), initial=0)))


def batch_of(backend, requests, page_size=None, spare=0):
    """The arguments of one packed call of cached_attention."""
    k, v = (torch.nn.utils.rnn.pad_sequence([getattr(r, name) for r in requests], batch_first=True) for name in "kv")
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, spare)) for x in (k, v))
    stored = [r.stored for r in requests]
    cache = (
        foveal.KVCache(k, v, indices(backend, stored)) if page_size is None else paged(backend, k, v, stored, page_size)
    )
    return {
        "q": torch.cat([r.q for r in requests]),
        "k": torch.cat([r.k[r.stored :] for r in requests]),
        "v": torch.cat([r.v[r.stored :] for r in requests]),
        "cache": cache,
        "q_offsets": offsets(backend, [r.q for r in requests]),
    }


def run(arguments, **options):
    return foveal.cached_attention(**arguments, **options, batch_invariant=True, return_lse=True)


def alone(backend, request):
    out, lse = run(batch_of(backend, [request]))
    assert_accurate(out[None], request.q[None], request.k[None], request.v[None], causal=True)
    return out, lse


def assert_holds(results, expected, after=()):
    """The packed results hold the expected ones, after those of these requests."""
    first = sum(len(request.q) for request in after)
    rows = slice(first, first + len(expected[0]))
    assert_same_bits(results[0][rows], expected[0])
    assert_same_bits(results[1][:, rows], expected[1])


@on_each_family("shape", decode=["decode", "draft"], prefill=["chunk", "prompt"], also=CPU)
def test_batch_mates_change_no_bit(backend, shape):
    subject, short, long = subject_and_mates(backend, shape)
    expected = alone(backend, subject)
    assert_holds(run(batch_of(backend, [subject, *short])), expected)
    assert_holds(run(batch_of(backend, [*long, subject])), expected, after=long)


@on_each_family("shape", decode=["decode"], prefill=["chunk"], also=CPU)
def test_the_layout_of_the_cache_changes_no_bit(backend, shape):
    subject, _, _ = subject_and_mates(backend, shape)
    expected = alone(backend, subject)
    for page_size in 3, 16, 256:
        assert_holds(run(batch_of(backend, [subject], page_size)), expected)
    roomy = batch_of(backend, [subject], 16, spare=8192)
    assert_holds(run(roomy), expected)
    assert_holds(run(roomy, max_kv_len=len(subject.k)), expected)


@on(CPU + GPU + EMULATED)
def test_a_prompt_with_no_cache_has_the_same_bits_when_it_is_packed(backend):
    subject, short, _ = subject_and_mates(backend, "prompt")
    options = {"causal": True, "batch_invariant": True, "return_lse": True}
    out, lse = foveal.attention(subject.q[None], subject.k[None], subject.v[None], **options)
    requests = [*short, subject]
    q, k, v = (torch.cat([getattr(r, name) for r in requests]) for name in "qkv")
    packed = foveal.attention(q, k, v, q_offsets=offsets(backend, [r.q for r in requests]), **options)
    assert_holds(packed, (out[0], lse[0]), after=short)


@on(CPU)
@pytest.mark.parametrize("shape", ["decode", "chunk"])
def test_the_number_of_threads_changes_no_bit(backend, shape, request):
    subject, _, _ = subject_and_mates(backend, shape)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    expected = alone(backend, subject)
    torch.set_num_threads(5)
    assert_holds(alone(backend, subject), expected)


@on(GPU)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_graph_captured_at_other_lengths_changes_no_bit(backend, shape):
    subject, short, long = subject_and_mates(backend, shape)
    arguments = batch_of(backend, [*long, subject, *short], 16)
    cache = arguments["cache"]
    lengths = cache.lengths.clone()
    cache.lengths.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(arguments)
    cache.lengths.copy_(lengths)
    for _ in range(2):
        graph.replay()
        assert_holds(results, alone(backend, subject), after=long)

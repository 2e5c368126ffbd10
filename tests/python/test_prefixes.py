"""find_prefixes, and calls that read the pages which sequences share once."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, HOST, on
from oracle import assert_accurate, assert_same_bits, indices, normal

ALL = HOST + EMULATED + GPU
SHARING = CPU + EMULATED + GPU
NO_RUN = [-1, 0]


def tree(backend, paths, page_size=16, dim=64, dtype=torch.bfloat16):
    """A path lists a sequence's stretches as (name, keys). Stretches of one name are the same pages."""
    pages, rows = {}, []
    for index, path in enumerate(paths):
        stretches = ((name or index, page) for name, keys in path for page in range(-(-keys // page_size)))
        rows.append([pages.setdefault(each, len(pages)) for each in stretches])
    width = max(map(len, rows)) + 1
    table = torch.randperm(len(pages) + 1)[torch.tensor([row + [-1] * (width - len(row)) for row in rows])]
    k, v = (normal(backend, len(pages) + 1, page_size, 2, dim).to(dtype) for _ in "kv")
    lengths = indices(backend, [sum(keys for _, keys in path) for path in paths])
    scales = {"k_scale": 1.0, "v_scale": 1.0} if dtype.itemsize == 1 else {}
    return foveal.KVCache(k, v, lengths, page_table=table.to(backend.device, torch.int32), **scales)


def own(keys):
    return None, keys


SYSTEM, CHAT, OTHER = ("system", 256), ("chat", 528), ("other", 1024)
NESTED = [
    [SYSTEM, CHAT, own(5)],
    [own(300)],
    [SYSTEM, own(40)],
    [OTHER, own(17)],
    [SYSTEM, CHAT, own(130)],
    [SYSTEM, own(9)],
    [SYSTEM, CHAT, own(16)],
    [OTHER, own(70)],
]


def runs_of(cache):
    """Each sequence's runs, as (its members, its end)."""
    found = [[tuple(run) for run in row if run != NO_RUN] for row in foveal.find_prefixes(cache).tolist()]
    return [[([i for i, other in enumerate(found) if run in other], run[1]) for run in row] for row in found]


def assert_attends(backend, cache, q_lens, prefixes, heads=8, **options):
    """`cache.lengths` count the queries."""
    starts = [0, *accumulate(q_lens)]
    q = normal(backend, starts[-1], heads, cache.k.shape[-1])
    call = q, None, None, replace(cache, lengths_include_new=True)
    keywords = {"q_offsets": indices(backend, starts), "max_q_len": max(q_lens), "causal": True} | options
    out, lse = foveal.cached_attention(*call, prefixes=prefixes, return_lse=True, **keywords)
    assert_same_bits(foveal.cached_attention(*call, prefixes=prefixes, **keywords), out)
    torch.testing.assert_close(lse, foveal.cached_attention(*call, return_lse=True, **keywords)[1], rtol=0, atol=2e-3)
    for start, count, pages, keys in zip(starts, q_lens, cache.page_table, cache.lengths, strict=False):
        k, v = (pool.bfloat16()[pages].flatten(0, 1)[None, :keys] for pool in (cache.k, cache.v))
        assert_accurate(out[None, start : start + count], q[None, start : start + count], k, v, causal=True, **options)
    return foveal.explain(*call, prefixes=prefixes, **keywords)


@on(ALL)
def test_finds_nested_runs(backend):
    system, chat, other = ([0, 2, 4, 5, 6], 256), ([0, 4, 6], 784), ([3, 7], 1024)
    deep = [system, chat]
    assert runs_of(tree(backend, NESTED)) == [deep, [], [system], [other], deep, [system], deep, [other]]


@on(ALL)
def test_a_run_holds_only_pages_that_are_full_for_every_member(backend):
    cache = tree(backend, [[("same", 2048)]] * 2)
    cache.lengths[1] = 2047
    assert runs_of(cache) == [[([0, 1], 2032)]] * 2


@on(ALL)
def test_a_run_that_saves_little_joins_the_next(backend):
    start = "start", 32
    assert runs_of(tree(backend, [[start, own(9)], [start, OTHER], [start, OTHER]])) == [[], *[[([1, 2], 1056)]] * 2]


@on(CPU + GPU[1:])
def test_deep_trees_and_large_batches_end_within_the_levels(backend):
    paths = [[(f"{depth}-{i >> (10 - depth)}", 128) for depth in range(10)] for i in range(1030)]
    found = foveal.find_prefixes(tree(backend, paths, page_size=128, dim=8))
    assert (found[:1024, :, 1].cpu() == torch.tensor([128, 256, 384, 512])).all()
    assert (found[1024:, 0, 0] >= 1024).all()


@on(SHARING)
@pytest.mark.parametrize(
    ("q_lens", "stored", "options"),
    [
        ([1] * 8, {}, {}),
        ([4, 1, 3, 0, 90, 2, 16, 1], {}, {"softcap": 20.0}),
        ([2] * 8, {"dtype": torch.float8_e4m3fn, "dim": 128}, {}),
        ([1] * 8, {"page_size": 1}, {"sinks": torch.linspace(-2, 6, 8)}),
    ],
    ids=["decode", "drafts and a chunk", "fp8", "pages of 1, sinks"],
)
def test_sharing_gives_the_plain_result(backend, q_lens, stored, options):
    cache = tree(backend, NESTED, **stored)
    options = {name: x.to(backend.device) if name == "sinks" else x for name, x in options.items()}
    assert "\nprefixes:" in assert_attends(backend, cache, q_lens, foveal.find_prefixes(cache), **options)


@on(SHARING)
def test_a_run_with_more_queries_than_a_tile_beside_small_ones(backend):
    paths = [[SYSTEM, own(3 + i)] for i in range(37)] + [[(f"pair {i // 2}", 1024), own(5)] for i in range(4)]
    cache = tree(backend, paths[::2] + paths[1::2])
    assert "\nprefixes:" in assert_attends(backend, cache, [1, 3] * 20 + [2], foveal.find_prefixes(cache))


@on(SHARING)
def test_an_append_to_padded_queries(backend):
    cache = tree(backend, NESTED)
    plain = replace(cache, k=cache.k.clone(), v=cache.v.clone())
    q, k, v = (normal(backend, 8, 2, heads, 64) for heads in (4, 2, 2))
    cache.page_table[6, -1] = cache.page_table[6, 50] = cache.page_table[1, -1]
    out = foveal.cached_attention(q, k, v, cache, causal=True, prefixes=foveal.find_prefixes(cache))
    torch.testing.assert_close(out, foveal.cached_attention(q, k, v, plain, causal=True), rtol=0, atol=4e-3)
    assert_same_bits(cache.k, plain.k)


@on(SHARING)
@pytest.mark.parametrize(("low", "high"), [(-1, 0), (-3, 12), (-(2**31), 2**31 - 1)])
def test_entries_that_do_not_fit_the_call_share_nothing(backend, low, high):
    prefixes = torch.randint(low, high, (8, 4, 2), dtype=torch.int32).to(backend.device)
    assert_attends(backend, tree(backend, NESTED), [1] * 8, prefixes)


@on(SHARING)
def test_the_prefixes_of_another_batch_order(backend):
    assert_attends(backend, tree(backend, NESTED[::-1]), [1] * 8, foveal.find_prefixes(tree(backend, NESTED)))


@on(SHARING)
@pytest.mark.parametrize(("options", "why"), [({"window": 99}, "a window"), ({"batch_invariant": True}, "batch_inv")])
def test_a_call_that_cannot_share_keeps_its_bits_and_says_why(backend, options, why):
    cache = tree(backend, NESTED)
    call, prefixes = (normal(backend, 8, 1, 8, 64), None, None, cache), foveal.find_prefixes(cache)
    plain = foveal.cached_attention(*call, **options)
    assert_same_bits(foveal.cached_attention(*call, prefixes=prefixes, **options), plain)
    assert f"not prefixes: {why}" in foveal.explain(*call, prefixes=prefixes, **options)


@on(CPU + GPU[1:])
def test_under_torch_compile(backend):
    cache, q = tree(backend, NESTED), normal(backend, 8, 1, 8, 64)

    def step(q):
        return foveal.cached_attention(q, None, None, cache, prefixes=foveal.find_prefixes(cache))

    assert_same_bits(torch.compile(step, fullgraph=True, backend="aot_eager")(q), step(q))


@on(GPU)
def test_a_graph_follows_the_page_table(backend):
    cache, q = tree(backend, NESTED), normal(backend, 8, 1, 8, 64)

    def step():
        return foveal.cached_attention(q, None, None, cache, prefixes=foveal.find_prefixes(cache))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for x in (cache.page_table, cache.lengths):
        x.copy_(x.roll(3, 0))
    graph.replay()
    assert_same_bits(out, step())


@on(CPU)
def test_numpy_and_a_given_result(backend):
    cache = tree(backend, NESTED, dtype=torch.float32)
    expected = foveal.find_prefixes(cache)
    assert foveal.find_prefixes(cache, out=(out := torch.empty_like(expected))) is out
    assert torch.equal(out, expected)
    k, v, lengths, table = (x.numpy() for x in (cache.k, cache.v, cache.lengths, cache.page_table))
    assert (foveal.find_prefixes(foveal.KVCache(k, v, lengths, page_table=table)) == expected.numpy()).all()


@on(CPU)
def test_refusals(backend):
    cache, q = tree(backend, NESTED), normal(backend, 8, 1, 8, 64)
    prefixes, linear = foveal.find_prefixes(cache), foveal.KVCache(cache.k[:8], cache.v[:8], indices(backend, [1] * 8))
    with pytest.raises(ValueError, match="paged cache"):
        foveal.find_prefixes(linear)
    with pytest.raises(ValueError, match=r"cache\.k has shape"):
        foveal.find_prefixes(replace(cache, k=cache.k[0]))
    with pytest.raises(ValueError, match=r"cache\.page_table has shape"):
        foveal.find_prefixes(replace(cache, page_table=cache.page_table[0, 0]))
    with pytest.raises(ValueError, match=r"without cache\.page_table"):
        foveal.cached_attention(q, None, None, linear, prefixes=prefixes)
    with pytest.raises(ValueError, match="prefixes"):
        foveal.cached_attention(q, None, None, cache, prefixes=prefixes[:7])
    with pytest.raises(ValueError, match="prefixes"):
        foveal.find_prefixes(cache, out=prefixes[:, :3])

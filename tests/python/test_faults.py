"""A GPU cannot refuse a value in its own memory. It gives NaN rows and a status, and touches nothing else."""

import pytest
import torch

import foveal
from backends import BAD_BEAM, BAD_LENGTH, BAD_PAGE, BAD_POSITION, BAD_SCALE, EMULATED, GPU, on, on_each_family
from oracle import assert_accurate, assert_all, assert_same_bits, indices, normal, operands

PAGE, WIDTH, BATCH = 16, 8, 3
PAGES = BATCH * WIDTH

STATUS = {"length": BAD_LENGTH, "page": BAD_PAGE, "position": BAD_POSITION, "beam": BAD_BEAM}
SECOND_POOL = -(2**31)

both_phases = on_each_family("q_len", decode=[1], prefill=[70])


def guarded_cache(backend):
    """K, V and their second pools lie in one tensor, with a spare page on either side of each."""
    pool = normal(backend, 4, PAGES + 2, PAGE, 2, 64)
    table = torch.arange(PAGES, dtype=torch.int32, device=backend.device).view(BATCH, WIDTH)
    lengths, padding = indices(backend, [5, 20, 9]), indices(backend, [0, 0, 0])
    return pool, foveal.KVCache(*pool[:2, 1:-1], lengths, page_table=table, left_padding=padding)


def assert_only_the_middle_fails(pool, cache, q, entry, value, fault, *, rows=slice(None), **options):
    """`entry` is one element of a tensor of the call. Once it is `value`, these rows of the middle sequence are NaN."""

    def call():
        return foveal.cached_attention(q, k, v, cache, **options, return_lse=True)

    k, v, before, good_value = torch.randn_like(q), torch.randn_like(q), pool.clone(), entry.clone()
    expected, good_pool = call()[0], pool.clone()
    assert cache.status == 0

    pool.copy_(before)
    entry.fill_(value)
    out, lse = call()
    assert cache.status == STATUS[fault]
    assert out[1, rows].isnan().all()
    assert lse[1, :, rows].isnan().all()
    torch.testing.assert_close(out[::2], expected[::2], rtol=2**-7, atol=2**-7)  # the keys may be split elsewhere
    for others in slice(0, 1 + WIDTH), slice(1 + 2 * WIDTH, None):
        assert_same_bits(pool[:, others], good_pool[:, others])

    entry.copy_(good_value)
    assert_same_bits(call()[0], expected)
    assert cache.status == STATUS[fault]
    assert cache.status.zero_() == cache.status == 0


def queries(backend, q_len):
    return normal(backend, BATCH, q_len, 2, 64)


def rope_of(backend, positions):
    return foveal.Rope.from_config({"head_dim": 64, "rope_theta": 1e4}, positions=positions, device=backend.device)


@both_phases
@pytest.mark.parametrize(
    ("name", "index", "value", "fault"),
    [
        ("lengths", 1, -1, "length"),
        ("lengths", 1, PAGE * WIDTH, "length"),
        ("lengths", 1, 2**31 - 1, "length"),
        ("left_padding", 1, -3, "length"),
        ("page_table", (1, 0), -1, "page"),
        ("page_table", (1, 0), PAGES, "page"),
        ("page_table", (1, 0), SECOND_POOL, "page"),  # there is none
        ("page_table", (1, 1), PAGES, "page"),  # the page to append to
    ],
    ids=str,
)
def test_a_bad_length_or_page(backend, q_len, name, index, value, fault):
    pool, cache = guarded_cache(backend)
    assert_only_the_middle_fails(pool, cache, queries(backend, q_len), getattr(cache, name)[index], value, fault)


@both_phases
@pytest.mark.parametrize("entry", [0, 64, 127])
def test_a_bad_page_in_any_part_of_a_long_sequence(backend, q_len, entry):
    table = torch.arange(128, dtype=torch.int32, device=backend.device)[None]
    table[0, entry] = 128
    cache = foveal.KVCache(*normal(backend, 2, 128, PAGE, 1, 64), indices(backend, [128 * PAGE]), page_table=table)
    assert foveal.cached_attention(normal(backend, 1, q_len, 1, 64), None, None, cache)[:, -1].isnan().all()
    assert cache.status == STATUS["page"]


@both_phases
@pytest.mark.parametrize("value", [PAGES, SECOND_POOL + PAGES])
def test_a_bad_page_in_the_table_of_v(backend, q_len, value):
    pool, cache = guarded_cache(backend)
    cache.second_k, cache.second_v = pool[2:, 1:-1]
    cache.v_page_table = cache.page_table + SECOND_POOL
    assert_only_the_middle_fails(pool, cache, queries(backend, q_len), cache.v_page_table[1, 0], value, "page")


@both_phases
def test_a_bad_page_of_a_ring(backend, q_len):
    pool, cache = guarded_cache(backend)
    cache.ring = foveal.Ring()
    assert_only_the_middle_fails(pool, cache, queries(backend, q_len), cache.page_table[1, 0], -1, "page", window=100)


@both_phases
def test_a_length_past_the_rope_table(backend, q_len):
    pool, cache = guarded_cache(backend)
    rope = rope_of(backend, 20 + q_len)
    assert_only_the_middle_fails(pool, cache, queries(backend, q_len), cache.lengths[1], 21, "position", rope=rope)


@both_phases
@pytest.mark.parametrize(("name", "value"), [("positions", -1), ("positions", 100), ("position_offsets", 2**31 - 1)])
def test_a_position_outside_the_rope_table(backend, q_len, name, value):
    positions, offsets = indices(backend, [list(range(1, 1 + q_len))] * BATCH), indices(backend, [0] * BATCH)
    entry, rows = (positions[1, -1], -1) if name == "positions" else (offsets[1], slice(None))
    options = {"rope": rope_of(backend, 100), "positions": positions, "position_offsets": offsets, "rows": rows}
    assert_only_the_middle_fails(*guarded_cache(backend), queries(backend, q_len), entry, value, "position", **options)


@both_phases
def test_a_position_outside_separate_cosines_and_sines(backend, q_len):
    positions, q = indices(backend, [list(range(1, 1 + q_len))] * BATCH), queries(backend, q_len)
    cos, sin = normal(backend, 2, 100, 32).to(q.dtype)
    options = {"rope": foveal.Rope(cos=cos, sin=sin), "positions": positions, "rows": -1}
    assert_only_the_middle_fails(*guarded_cache(backend), q, positions[1, -1], 100, "position", **options)


@both_phases
def test_a_draft_deeper_than_its_tree(backend, q_len):
    words, depths = indices(backend, [[[-1] * 3] * q_len] * BATCH), indices(backend, [[0] * q_len] * BATCH)
    options = {"tree": foveal.Tree(words[..., : (q_len + 31) // 32], depths), "rope": rope_of(backend, 100), "rows": -1}
    q = queries(backend, q_len)
    assert_only_the_middle_fails(*guarded_cache(backend), q, depths[1, -1], q_len, "position", **options)


@both_phases
@pytest.mark.parametrize("value", [-1, BATCH])
def test_a_bad_beam(backend, q_len, value):
    pool, cache = guarded_cache(backend)
    cache.lengths.fill_(20)
    cache.beams = foveal.Beams(torch.randint(BATCH, (1, BATCH, PAGE * WIDTH), dtype=torch.int32, device=backend.device))
    assert_only_the_middle_fails(pool, cache, queries(backend, q_len), cache.beams.indirection[0, 1, 7], value, "beam")


@both_phases
def test_a_call_with_no_cache_reports_to_its_device(backend, q_len):
    status = foveal.status(backend.device).zero_()
    q, k, v = operands(backend, q_len, 40, batch=2)
    out = foveal.attention(q, k, v, kv_lengths=indices(backend, [30, 41]))
    assert_accurate(out[:1], q[:1], k[:1, :30], v[:1, :30])
    assert out[1].isnan().all()
    assert status == foveal.status(backend.device) == STATUS["length"]


@on(GPU + EMULATED)
def test_a_packed_sequence_is_longer_than_its_bound(backend):
    q, k, v = operands(backend, 200, 200)
    out = foveal.attention(q[0], k[0], v[0], q_offsets=indices(backend, [0, 70, 190]), max_q_len=100)[None]
    assert_accurate(out[:, :70], q[:, :70], k[:, :70], v[:, :70])
    assert out[:, 70:190].isnan().all()
    assert_all(out[:, 190:], 0)


BAD_SCALES = [-1, torch.nan, torch.inf]


@both_phases
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_a_bad_scale_of_a_cache(backend, q_len, name):
    q, k, v = operands(backend, q_len, 80)
    cache = foveal.KVCache(k.to(torch.int8), v.to(torch.int8), indices(backend, [80]), k_scale=1, v_scale=1)
    good = foveal.cached_attention(q, None, None, cache)
    assert cache.status == 0
    for value in 0, 2.0**-121, 2.0**121, *BAD_SCALES:
        setattr(cache, name, torch.tensor([1.0, value], device=backend.device))
        out, lse = foveal.cached_attention(q, None, None, cache, return_lse=True)
        assert_same_bits(out[:, :, 0], good[:, :, 0])
        assert out[:, :, 1].isnan().all()
        assert lse[:, 1].isnan().all()
        assert cache.status == BAD_SCALE
        cache.status.zero_()


@on(GPU + EMULATED)
@pytest.mark.parametrize("operand", range(3), ids="qkv".__getitem__)
def test_a_bad_scale_of_an_input(backend, operand):
    q, k, v = operands(backend, 70, 80, batch=2, dtype=torch.float8_e4m3fn)
    for value in BAD_SCALES:
        status, scales = foveal.status(backend.device).zero_(), torch.ones(3, 2, 2, device=backend.device)
        scales[operand, 1, 0] = value
        out = foveal.attention(q, k, v, qkv_scales=tuple(scales))
        assert out.isnan().all((1, 3)).tolist() == out.isnan().any((1, 3)).tolist() == [[False, False], [True, False]]
        assert status == BAD_SCALE

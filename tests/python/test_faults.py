"""A GPU cannot refuse a value in its own memory. It gives NaN rows and a status, and touches nothing else."""

import pytest
import torch

import foveal
from backends import EMULATED, GPU, on
from oracle import assert_accurate, assert_all, assert_same_bits, indices, normal, operands

pytestmark = on(GPU + EMULATED[1:])

PAGE, WIDTH, BATCH = 16, 8, 3
PAGES = BATCH * WIDTH

# Each sets one entry for the middle sequence, which holds 20 tokens.
FAULTS = {
    "negative length": ("lengths", 1, -1, 1),
    "length past the capacity": ("lengths", 1, PAGE * WIDTH, 1),
    "largest length": ("lengths", 1, 2**31 - 1, 1),
    "negative padding": ("left_padding", 1, -3, 1),
    "negative page": ("page_table", (1, 0), -1, 2),
    "page past the pool": ("page_table", (1, 0), PAGES, 2),
    "bad page to append to": ("page_table", (1, 1), PAGES, 2),
}


def guarded_cache(backend):
    """The pages of K and V lie in one pool, with a spare page on either side of each."""
    pool = normal(backend, 2, PAGES + 2, PAGE, 2, 64)
    table = torch.arange(PAGES, dtype=torch.int32, device=backend.device).view(BATCH, WIDTH)
    lengths, padding = indices(backend, [5, 20, 9]), indices(backend, [0, 0, 0])
    return pool, foveal.KVCache(*pool[:, 1:-1], lengths, page_table=table, left_padding=padding)


def assert_only_the_middle_fails(backend, q_len, spoil, status, rope=None):
    q, k, v = operands(backend, q_len, q_len, batch=BATCH)
    pool, cache = guarded_cache(backend)
    good_pool, good_cache = guarded_cache(backend)
    good_pool.copy_(pool)
    expected = foveal.cached_attention(q, k, v, good_cache, rope=rope)
    assert good_cache.status == 0

    spoil(cache)
    out, lse = foveal.cached_attention(q, k, v, cache, rope=rope, return_lse=True)
    assert cache.status == status
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    torch.testing.assert_close(out[::2], expected[::2], rtol=2**-7, atol=2**-7)  # the keys may be split elsewhere
    for others in slice(0, 1 + WIDTH), slice(1 + 2 * WIDTH, None):
        assert_same_bits(pool[:, others], good_pool[:, others])

    cache.lengths, cache.page_table, cache.left_padding = good_cache.lengths, good_cache.page_table, None
    assert foveal.cached_attention(q, k, v, cache, rope=rope).isfinite().all()
    assert cache.status == status
    assert cache.status.zero_() == cache.status == 0


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_value_spoils_only_its_sequence(backend, fault, q_len):
    name, index, value, status = FAULTS[fault]
    assert_only_the_middle_fails(backend, q_len, lambda cache: getattr(cache, name)[index].fill_(value), status)


@pytest.mark.parametrize("q_len", [1, 70])
def test_a_position_past_the_rope_table(backend, q_len):
    rope = foveal.Rope.from_config({"head_dim": 64, "rope_theta": 1e4}, positions=20 + q_len, device=backend.device)
    assert_only_the_middle_fails(backend, q_len, lambda cache: cache.lengths[1].add_(1), 4, rope)


def test_a_packed_sequence_is_longer_than_its_bound(backend):
    q, k, v = operands(backend, 200, 200)
    out = foveal.attention(q[0], k[0], v[0], q_offsets=indices(backend, [0, 70, 190]), max_q_len=100)[None]
    assert_accurate(out[:, :70], q[:, :70], k[:, :70], v[:, :70])
    assert out[:, 70:190].isnan().all()
    assert_all(out[:, 190:], 0)

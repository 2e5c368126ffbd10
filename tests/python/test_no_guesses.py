"""Where a default would be a guess, the call is refused."""

import pytest
import torch

import foveal
from backends import EMULATED, GPU, HOST, on
from foveal.flash_attn import flash_attn_func
from oracle import assert_accurate, assert_all, indices, operands


@pytest.mark.parametrize(("given", "absent"), [({}, "k"), ({"v_scale": 0.1}, "k"), ({"k_scale": 0.1}, "v")])
def test_an_int8_cache_needs_its_scales(backend, given, absent):
    q, k, v = operands(backend, 4, 4)
    cache = foveal.KVCache(*q.new_zeros(2, 1, 8, 2, 64, dtype=torch.int8), indices(backend, [0]), **given)
    with pytest.raises(ValueError, match=f"cache.{absent}_scale is absent; pass the largest magnitude"):
        foveal.cached_attention(q, k, v, cache)
    assert not cache.k.any()


@pytest.mark.parametrize(("keys", "causal"), [(8, False), (9, False), (9, True)])
def test_new_keys_that_may_not_be_the_queries_own_need_their_lengths(backend, keys, causal):
    q, k, v = operands(backend, 8, keys)
    cache = foveal.KVCache(*q.new_zeros(2, 1, 16, 2, 64), indices(backend, [0]))
    options = {"causal": causal, "q_lengths": indices(backend, [3])}
    with pytest.raises(ValueError, match="pass kv_lengths too"):
        foveal.cached_attention(q, k, v, cache, **options)
    assert not cache.k.any()
    out = foveal.cached_attention(q, k, v, cache, **options, kv_lengths=indices(backend, [keys]))
    assert torch.equal(cache.k[:, :keys], k)
    assert_accurate(out[:, :3], q[:, :3], k, v, causal=causal)


@on(HOST + GPU[:1] + EMULATED[:1])
def test_an_empty_row_of_flash_attn_adds_nothing_to_a_merge(backend):
    q, k, v = operands(backend, 4, 2)
    out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (lse[..., :2] == torch.inf).all()
    other, other_lse = torch.ones_like(out), torch.full_like(lse, -3)
    merged, merged_lse = foveal.merge([out, other], [lse, other_lse])
    assert_all(merged[:, :2], 1)
    assert_all(merged_lse[..., :2], -3)
    merged, merged_lse = foveal.merge([out, out], [lse, lse])
    assert_all(merged[:, :2], 0)
    assert (merged_lse[..., :2] == -torch.inf).all()

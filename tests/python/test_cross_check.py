"""The debugging mode. Faults are planted in what the binding writes."""

import math

import numpy as np
import pytest
import torch

import foveal
from backends import CPU, GPU, on
from foveal import _core
from foveal._runtime import _backend
from oracle import assert_same_bits, indices, operands

pytestmark = on(CPU + GPU[1:])
FP8, NVFP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2


@pytest.fixture
def plant(monkeypatch):
    """`plant(fault)` has every later call, but the reference's, end with `fault(out, lse, options)`."""
    attend = _core.attend

    def plant(fault):
        def faulty(q, k, v, out, lse, options, backend, *rest):
            attend(q, k, v, out, lse, options, backend, *rest)
            if backend != _backend.REFERENCE:
                fault(out, lse, options)

        monkeypatch.setattr(_core, "attend", faulty)

    return plant


def flip_signs(out, *_):
    out[0, 2, 1].view(torch.uint8).bitwise_xor_(0x88 if out.dtype == NVFP4 else 0x80)


def cached_call(backend, dtype):
    q, k, v = operands(backend, 3, 3)
    pools = ((x * 20 if dtype == torch.int8 else x).to(dtype) for x in operands(backend, 1, 32)[1:])
    scales = {"k_scale": 0.05, "v_scale": 0.05} if dtype == torch.int8 else {}
    cache = foveal.KVCache(*pools, indices(backend, [20]), **scales)
    rope = foveal.Rope.from_config({"head_dim": 64, "rope_theta": 1e4}, positions=32)
    return cache, lambda: foveal.cached_attention(q, k, v, cache, rope=rope)


def test_the_first_wrong_call_is_reported(backend, plant):
    q, k, v = operands(backend, 5, 9)
    expected = foveal.attention(q, k, v, window=4)
    with foveal.cross_check():
        assert_same_bits(foveal.attention(q, k, v, window=4), expected)
        plant(lambda out, *_: out[0, 3, 1].mul_(1.1))
        with pytest.raises(AssertionError) as caught:
            foveal.attention(q, k, v, window=4)
    message = str(caught.value)
    assert message.startswith("call 2, attention, disagrees with the reference: out[0, 3, 1] is off by")
    for part in "k: bfloat16 [1, 9, 2, 64]", "window.left: 3", *foveal.explain(q, k, v, window=4).splitlines():
        assert part in message
    foveal.attention(q, k, v)
    with foveal.cross_check(tolerance=0.2):
        foveal.attention(q, k, v)


@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, {"precision": "fp8"}, {"out_dtype": FP8, "out_scale": 8.0}, {"out_dtype": NVFP4}]
)
def test_eight_bit_calls(backend, plant, options):
    q, k, v = operands(backend, 70, 70)
    with foveal.cross_check():
        foveal.attention(q, k, v, **options)
        plant(flip_signs)
        with pytest.raises(AssertionError, match=r"out\[0, 2, 1\].*Wrong rows: 1\."):
            foveal.attention(q, k, v, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.int8])
def test_cached_calls(backend, plant, dtype):
    cache, call = cached_call(backend, dtype)
    cache.v.view(torch.uint8)[:, 23:] = 255
    with foveal.cross_check():
        call()
        plant(lambda out, lse, options: options["cache.k"][0, 21, 1].view(torch.uint8).zero_())
        with pytest.raises(AssertionError, match=r"(?s)cached_attention.*cache\.k\[0, 21, 1\].*cache\.lengths.*\[20\]"):
            call()


def test_a_call_with_prefixes(backend, plant):
    q, (k, v) = operands(backend, 3, 1, batch=2)[0], operands(backend, 1, 1024, batch=3)[1:]
    cache = foveal.KVCache(k, v, indices(backend, [1030, 1027]), page_table=indices(backend, [[2, 0], [2, 1]]))
    with foveal.cross_check():
        prefixes = foveal.find_prefixes(cache)
        assert prefixes[:, 0, 1].tolist() == [1024, 1024]
        foveal.cached_attention(q, None, None, cache, prefixes=prefixes)
        plant(flip_signs)
        with pytest.raises(AssertionError, match=r"(?s)call 2, cached_attention.*prefixes: int32 \[2, 4, 2\]"):
            foveal.cached_attention(q, None, None, cache, prefixes=prefixes)


def test_the_lse_and_nan(backend, plant):
    q, k, v = operands(backend, 5, 3)
    with foveal.cross_check():
        foveal.attention(q, k, v, causal=True, return_lse=True)
        plant(lambda out, lse, _: out[0, 0].fill_(math.nan) if lse is None else lse[0, 1, 4].add_(0.1))
        with pytest.raises(AssertionError, match=r"lse\[0, 1, 4\]"):
            foveal.attention(q, k, v, causal=True, return_lse=True)
        with pytest.raises(AssertionError, match="It has nan in place of 0"):
            foveal.attention(q, k, v, causal=True)


def test_merge(backend, monkeypatch):
    out, lse = foveal.attention(*operands(backend, 5, 3), return_lse=True)
    merge = _core.merge
    with foveal.cross_check():
        foveal.merge([out, -2 * out], [lse, lse - 1])
        monkeypatch.setattr(
            _core, "merge", lambda o, s, *rest: merge(o, s if rest[2] == _backend.REFERENCE else s[::-1], *rest)
        )
        with pytest.raises(AssertionError, match="call 2, merge"):
            foveal.merge([out, -2 * out], [lse, lse - 1])


def test_calls_through_the_ops_are_checked(backend, plant):
    q, k, v = operands(backend, 5, 3)
    plant(flip_signs)
    with foveal.cross_check(), pytest.raises(AssertionError, match="call 1"):
        foveal.attention(q.requires_grad_(), k, v)


@pytest.mark.parametrize("latent", [False, True])
def test_arrays(backend, plant, latent):
    q, k, pool = (np.random.default_rng(n).normal(size=(1, n, 1, 16)).astype(np.float32) for n in (2, 2, 8))
    cache = foveal.KVCache(pool, pool[..., :8] if latent else pool.copy(), np.array([3], np.int32))
    with foveal.use_backend("cpu"), foveal.cross_check():
        foveal.cached_attention(q[:, ::-1], k, None if latent else k, cache)
        np.testing.assert_array_equal(pool[:, 3:5], k)
        plant(lambda out, *_: out.mul_(1.01))
        with pytest.raises(AssertionError, match="call 2"):
            foveal.attention(q, k, k)

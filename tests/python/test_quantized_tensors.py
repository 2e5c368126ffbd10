"""How tensors of 8 and 4 bits and their scales go in and out of a call. test_eight_bit.py judges accuracy."""

import numpy as np
import pytest
import torch

import foveal
from backends import HOST, on
from oracle import assert_same_bits, indices, operands

FP8, NVFP4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2

pytestmark = on(HOST)


def empty_cache(backend, dtype, **scales):
    k, v = (torch.zeros(1, 8, 2, 64, dtype=dtype, device=backend.device) for _ in "kv")
    return foveal.KVCache(k, v, indices(backend, [0]), **scales)


def leaves(result):
    return [result] if isinstance(result, torch.Tensor) else [leaf for part in result for leaf in leaves(part)]


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_an_append_rounds_every_bfloat16_as_torch_does(backend, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(1, 128, 2, 256).nan_to_num()
    scale = torch.tensor([1, 0.037])
    cache = foveal.KVCache(*torch.zeros(2, *values.shape, dtype=dtype), indices(backend, [0]), k_scale=1, v_scale=scale)
    zeros = torch.zeros_like(values)
    foveal.cached_attention(zeros[:, :1], zeros, values, cache)
    scaled = values.float() * (1 / scale[:, None])
    assert_same_bits(cache.v, (scaled.clamp(-448, 448) if dtype == FP8 else scaled.clamp(-128, 127).round()).to(dtype))


def test_numpy_takes_an_int8_cache(backend):
    q = np.zeros((1, 1, 1, 4), np.float32)
    cache = foveal.KVCache(*np.zeros((2, 1, 3, 1, 4), np.int8), np.array([0]), k_scale=1, v_scale=0.5)
    assert foveal.cached_attention(q, q, q + 3.1, cache).tolist() == [[[[3] * 4]]]
    assert cache.v[0, :, 0, 0].tolist() == [6, 0, 0]
    with pytest.raises(TypeError, match="NumPy has no 8-bit floats"):
        foveal.attention(q, q, q, out_dtype=FP8)


def test_a_scale_may_be_a_number_or_a_scalar(backend):
    q, k, v = (x.to(FP8) for x in operands(backend, 3, 5))
    out = foveal.attention(q, k, v, qkv_scales=(0.5, None, 2))
    assert out.dtype == torch.bfloat16
    assert_same_bits(out, foveal.attention(q, k, v, qkv_scales=(torch.tensor(0.5), 1, torch.full((1, 2), 2.0))))
    assert_same_bits(out, foveal.attention(q, k, v, qkv_scales=(np.float32(0.5), None, np.float16(2))))
    assert_same_bits(out, 2 * foveal.attention(q, k, v, scale=0.5 / 8))


@pytest.mark.parametrize("through_the_op", [False, True])
def test_nvfp4_is_a_pair(backend, through_the_op):
    q, k, v = operands(backend, 130, 2, heads=2, v_dim=48)
    q.requires_grad_(through_the_op)
    (codes, scales), _ = foveal.attention(q, k, v, out_dtype=NVFP4, return_lse=True)
    assert (codes.dtype, codes.shape, scales.dtype, scales.shape) == (NVFP4, (1, 130, 2, 24), FP8, (256, 8))
    assert scales.view(torch.uint8).count_nonzero() == 130 * 6
    targets = torch.empty_like(codes), torch.zeros_like(scales)
    for result, target, expected in zip(foveal.attention(q, k, v, out=targets), targets, (codes, scales), strict=True):
        assert result is target
        assert_same_bits(target, expected)
    assert foveal.explain(q, k, v, out=targets) == foveal.explain(q, k, v, out_dtype=NVFP4)


def test_compile_has_no_graph_break(backend):
    def function(q, k, v, codes, cache, target):
        return (
            foveal.attention(q, k, v, precision="8bit", out=target, out_scale=2.0),
            foveal.attention(*codes, qkv_scales=(0.5, None, cache.v_scale), out_dtype=torch.float16),
            foveal.cached_attention(q, k, v, cache, precision="fp8", out_dtype=NVFP4, return_lse=True),
            cache.v,
        )

    def run(function):
        cache = empty_cache(backend, FP8, k_scale=0.25, v_scale=torch.tensor([0.5, 2]))
        return leaves(function(*inputs, [x.to(FP8) for x in inputs], cache, inputs[0].to(FP8)))

    torch.compiler.reset()
    inputs = operands(backend, 3, 3, heads=2)
    for result, expected in zip(run(torch.compile(function, fullgraph=True)), run(function), strict=True):
        assert result.dtype == expected.dtype
        assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", [FP8, NVFP4])
def test_inputs_may_require_gradients(backend, dtype):
    def function(q):
        return foveal.attention(q, k, v, out_dtype=dtype)

    q, k, v = operands(backend, 3, 3)
    expected = leaves(function(q))
    for call in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        for result, plain in zip(leaves(call(q.requires_grad_())), expected, strict=True):
            assert_same_bits(result.detach(), plain)


BAD_OPTIONS = [
    ({"precision": "int4"}, ValueError, "precision is 'int4'; use None or '8bit' or 'fp8'"),
    ({"qkv_scales": 2.0}, TypeError, "qkv_scales is a float; pass three scales"),
    ({"qkv_scales": (None, 2.0, None)}, ValueError, "qkv_scales.k is given, but q has dtype bfloat16"),
    ({"out_scale": 2.0}, ValueError, "out_scale is given, but out has dtype bfloat16"),
    ({"out_dtype": "fp8"}, TypeError, "out_dtype is 'fp8'; use q's dtype, torch.float8_e4m3fn"),
    ({"out_dtype": torch.float8_e5m2}, TypeError, "out_dtype is torch.float8_e5m2"),
    ({"out_dtype": torch.float16}, TypeError, "out has dtype float16; it must be bfloat16"),
    ({"out_dtype": FP8, "out": torch.empty(1)}, TypeError, "out has dtype torch.float32, but out_dtype is"),
    ({"out_dtype": NVFP4}, ValueError, "v has 40 channels per head; NVFP4 needs a multiple of 16"),
    ({"out": torch.empty(1, dtype=NVFP4)}, TypeError, r"pass a pair \(codes, block_scales\)"),
]


@pytest.mark.parametrize(("options", "error", "words"), BAD_OPTIONS)
def test_bad_options_are_refused(backend, options, error, words):
    with pytest.raises(error, match=words):
        foveal.attention(*operands(backend, 3, 3, v_dim=40), **options)

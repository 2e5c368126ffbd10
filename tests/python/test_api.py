"""How Python's arguments reach the core. The conformance suite tests what the core then computes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import foveal
from backends import CPU, HOST, on
from oracle import assert_accurate, assert_all, assert_same_bits, indices, normal, operands, paged, ramp


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, [2.5, 2.5, 2.5]),
        ({"causal": "bottom_right"}, [1.5, 2, 2.5]),
        ({"causal": "top_left"}, [0, 0.5, 1]),
        ({"window": 1}, [3, 4, 5]),
        ({"window": np.int64(2)}, [2.5, 3.5, 4.5]),
        ({"window": (1, None)}, [3.5, 4, 4.5]),
        ({"window": [None, 1]}, [2, 2.5, 2.5]),
        ({"causal": "top_left", "window": 2}, [0, 0.5, 1.5]),
    ],
)
@on(HOST)
def test_causal_and_window_spellings(backend, options, rows):
    assert_all(foveal.attention(*ramp(backend, 3, 6), **options), rows)


@on(HOST)
def test_scale_and_softcap(backend):
    q, k, v = operands(backend, 5, 9, dtype=torch.float32)
    assert_accurate(foveal.attention(q, k, v, scale=0.7, softcap=3), q, k, v, scale=0.7, softcap=3)


def test_results_are_contiguous_and_shaped_by_q_and_v(backend):
    q, k, v = operands(backend, 5, 9, batch=3, heads=4, dim=192, v_dim=128)
    out, lse = foveal.attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v, return_lse=True)
    assert (out.shape, out.dtype, out.is_contiguous()) == ((3, 5, 4, 128), torch.bfloat16, True)
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((3, 4, 5), torch.float32, True)
    assert_accurate(out, q, k, v)


def test_out_receives_the_results(backend):
    q, k, v = operands(backend, 5, 9)
    expected = foveal.attention(q, k, v, return_lse=True)
    targets = normal(backend, 1, 2, 5, 64).transpose(1, 2), torch.empty(1, 5, 2, device=backend.device).transpose(1, 2)
    results = foveal.attention(q, k, v, return_lse=True, out=targets)
    for result, target, value in zip(results, targets, expected, strict=True):
        assert result is target
        assert_same_bits(result, value)


@on(HOST)
def test_int64_indices_and_16_bit_sinks_are_converted(backend):
    q, k, v = (x[0] for x in ramp(backend, 3, 6))
    offsets = {"q_offsets": torch.tensor([0, 1, 3]), "kv_offsets": torch.tensor([0, 3, 6])}
    out, lse = foveal.attention(q, k, v, **offsets, sinks=torch.zeros(2, dtype=torch.bfloat16), return_lse=True)
    assert_all(out[None], [0.75, 3, 3])
    assert lse.shape == (2, 3)


@on(HOST)
def test_q_lengths_and_left_padding(backend):
    q, k, v = ramp(backend, 3, 8)
    cache = foveal.KVCache(k, v, torch.tensor([6]), left_padding=torch.tensor([2]), lengths_include_new=True)
    assert_all(
        foveal.cached_attention(q, k[:, 4:7] + 0, v[:, 4:7] + 0, cache, q_lengths=torch.tensor([2])), [3, 3.5, 0]
    )


def test_prefill_and_then_decode_equal_one_prefill(backend):
    q, k, v = operands(backend, 70, 70, batch=2, heads=4)
    cache = paged(backend, torch.zeros_like(k), torch.zeros_like(v), [0, 0], page_size=16)
    steps = []
    for tokens in slice(0, 68), slice(68, 69), slice(69, 70):
        steps.append(foveal.cached_attention(q[:, tokens], k[:, tokens], v[:, tokens], cache))
        assert cache.lengths.tolist() == [tokens.start] * 2
        cache.lengths.fill_(tokens.stop)
    assert_accurate(torch.cat(steps, 1), q, k, v, causal=True)
    assert cache.status == 0


@pytest.mark.parametrize("parts", [1, 32, 33, 100])
def test_merge_takes_any_number_of_parts(backend, parts):
    q, k, v = operands(backend, 3, 2 * parts)
    pieces = [foveal.attention(q, *kv, return_lse=True) for kv in zip(k.split(2, 1), v.split(2, 1), strict=True)]
    out, lse = foveal.merge(*zip(*pieces, strict=True))
    assert_accurate(out, q, k, v)
    torch.testing.assert_close(lse, foveal.attention(q, k, v, return_lse=True)[1])


def test_explain_names_the_backend_and_writes_nothing(backend):
    q, k, v = operands(backend, 1, 1)
    cache = foveal.KVCache(torch.zeros_like(k), torch.zeros_like(v), indices(backend, [0]))
    expected = "decode" if backend.name.startswith("cuda") else backend.name
    assert foveal.explain(q, k, v, causal=True).startswith(expected)
    assert foveal.explain(q, k, v, cache, rope=None, return_lse=True).startswith(expected)
    assert not cache.k.any()


def test_use_backend_nests_and_belongs_to_its_thread():
    def chosen():
        return foveal.explain(*[torch.zeros(1, 1, 1, 8)] * 3).split(":")[0]

    with foveal.use_backend("reference"), ThreadPoolExecutor(1) as other_thread:
        with foveal.use_backend("auto"):
            assert chosen() == "cpu"
        assert chosen() == "reference"
        assert other_thread.submit(chosen).result() == "cpu"
    assert chosen() == "cpu"


@on(CPU)
def test_threads_may_call_at_once(backend):
    calls = [operands(backend, 40, 40 + i) for i in range(8)]
    with ThreadPoolExecutor(4) as threads:
        for out, call in zip(threads.map(lambda call: foveal.attention(*call), calls), calls, strict=True):
            assert_same_bits(out, foveal.attention(*call))


class TestNumPy:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
    @on(HOST)
    def test_arrays_give_arrays(self, backend, dtype):
        q, k, v = operands(backend, 5, 9, dtype=dtype)
        expected = foveal.attention(q, k, v, causal=True, return_lse=True)
        results = foveal.attention(q.numpy(), k.numpy(), v.numpy(), causal=True, return_lse=True)
        merged = foveal.merge(*([result] * 40 for result in results))
        for result, value in zip(results, expected, strict=True):
            assert_same_bits(torch.from_numpy(result), value)
        torch.testing.assert_close(torch.from_numpy(merged[0]), expected[0])

    @on(HOST)
    def test_inputs_may_be_reversed_broadcast_or_read_only(self, backend):
        q, k, v = operands(backend, 5, 9, dtype=torch.float32)
        shared_k = np.broadcast_to(k.numpy()[:, :, :1], k.shape)
        out = foveal.attention(q.numpy()[:, ::-1], shared_k, v.numpy()[..., ::-1])
        assert_accurate(torch.from_numpy(out), q.flip(1), k[:, :, :1].expand_as(k), v.flip(3))

    def test_it_needs_no_torch(self):
        program = """
import sys
sys.modules["torch"] = None
import numpy as np
import foveal

ones = np.ones((1, 1, 2, 8), np.float32)
cache = foveal.KVCache(*np.zeros((2, 1, 4, 2, 8), np.float32), np.array([1]))
rope = foveal.Rope.from_config({"head_dim": 8, "rope_theta": 1e4, "max_position_embeddings": 4})
print(foveal.cached_attention(0 * ones, ones, ones, cache, rope=rope).mean(), cache.v.sum(), cache.status)
"""
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert result.stdout == "0.5 16.0 0\n", result.stderr

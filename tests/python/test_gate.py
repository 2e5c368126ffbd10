"""What the conformance suite does not draw: extreme gates, bad ones, and gates beside Sol-Attn."""

import math

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, HOST, on
from oracle import assert_same_bits, operands


@on(HOST + EMULATED + GPU)
@pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])
def test_extreme_gates_open_close_and_spoil_only_their_own_channels(backend, queries):
    q, k, v = operands(backend, queries, 90, dtype=torch.bfloat16)
    expected, expected_lse = foveal.attention(q, k, v, return_lse=True)
    gate = torch.full_like(expected, math.inf)
    gate[..., :5] = torch.tensor([-math.inf, -3e38, math.nan, 3e38, 0])
    out, lse = foveal.attention(q, k, v, gate=gate, return_lse=True)
    assert not out[..., :2].any()
    assert out[..., 2].isnan().all()
    expected[..., 4] /= 2
    assert_same_bits(out[..., 3:], expected[..., 3:])
    assert_same_bits(lse, expected_lse)


@on(HOST + EMULATED + GPU)
def test_a_gate_follows_sol(backend):
    q, k, v = operands(backend, 300, 300, dtype=torch.bfloat16)
    plain = foveal.attention(q, k, v, sparsity=foveal.Sol(tau=1.0))
    assert_same_bits(foveal.attention(q, k, v, sparsity=foveal.Sol(tau=1.0), gate=torch.zeros_like(plain)), plain / 2)


@on(CPU)
def test_a_bad_gate_is_refused(backend):
    q, k, v = operands(backend, 2, 2)
    gate = torch.zeros_like(q)
    for bad in gate[..., 0], gate[..., :2], gate[:, :1]:
        with pytest.raises(ValueError, match="gate has shape"):
            foveal.attention(q, k, v, gate=bad)
    with pytest.raises(TypeError, match="gate has dtype bool"):
        foveal.attention(q, k, v, gate=gate.bool())
    with pytest.raises(ValueError, match=r"out .*gate"):
        foveal.attention(q, k, v, gate=gate, out=gate)

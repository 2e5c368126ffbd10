"""After `foveal.torch.enable`, torch's own functions run on Foveal, or else give what they gave before."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import foveal.torch
from backends import CPU, GPU, on
from foveal._runtime import _launch
from oracle import indices

pytestmark = on(CPU + GPU[:1])


@pytest.fixture
def enabled(monkeypatch):
    """A context, which asserts how many calls Foveal completes in it."""

    @contextmanager
    def context(calls):
        done, attend = [], _launch.attend
        monkeypatch.setattr(_launch, "attend", lambda *a, **k: (attend(*a, **k), done.append(None))[0])
        foveal.torch.enable()
        try:
            yield
        finally:
            foveal.torch.disable()
        assert len(done) == calls

    return context


def inputs(backend, channels=16, dtype=torch.float32):
    return torch.randn(3, 2, 4, 6, channels, dtype=dtype, device=backend.device).unbind()


def under(context, function):
    def call(*arguments):
        with context():
            return function(*arguments)

    return call


TAKEN = {
    "plain": sdpa,
    "causal": lambda q, k, v: sdpa(q[:, :, :3], k, v, is_causal=True, scale=0.4),
    "masked": lambda q, k, v: sdpa(q, k, v, q[..., :6] > -0.5),
    "grouped": lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], q[0, 0, :, :6], enable_gqa=True),
    "the op": torch.ops.aten.scaled_dot_product_attention,
    "inference mode": under(torch.inference_mode, lambda *x: sdpa(*(each.clone() for each in x))),
    "weights, under no_grad": under(torch.no_grad, lambda q, k, v: sdpa(torch.nn.Parameter(q), k, v)),
    "another thread": lambda *x: ThreadPoolExecutor(1).submit(sdpa, *x).result(),
}


@pytest.mark.parametrize("name", TAKEN)
def test_sdpa_runs_on_foveal(backend, enabled, name):
    x = inputs(backend)
    expected = TAKEN[name](*x)
    with enabled(calls=1):
        assert_close(TAKEN[name](*x), expected, atol=1e-4, rtol=1e-4)


def test_autocast_applies(backend, enabled):
    x = inputs(backend)
    with enabled(calls=1), torch.autocast(backend.device, torch.bfloat16):
        out = sdpa(*x)
    assert_close(out, sdpa(*x).bfloat16(), atol=3e-2, rtol=3e-2)


def gradient(q, k, v):
    q = q.clone().requires_grad_()
    return torch.autograd.grad(sdpa(q, k, v).square().sum(), q)[0]


def with_dropout(*x):
    torch.manual_seed(1)
    return sdpa(*x, dropout_p=0.5)


LEFT = {
    "training": gradient,
    "dropout": with_dropout,
    "float64": lambda *x: sdpa(*(each.double() for each in x)),
    "wide heads": lambda *x: sdpa(*(each.repeat(1, 1, 1, 40) for each in x)),
    "another backend": under(lambda: sdpa_kernel(SDPBackend.MATH), sdpa),
    "torch.func": lambda q, k, v: torch.func.grad(lambda x: sdpa(x, k, v).sum())(q),
    "compiled": lambda *x: torch.compile(lambda *y: sdpa(*y), backend="inductor", fullgraph=True)(*x),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_foveal_cannot_take_stays_with_torch(backend, enabled, name):
    torch.compiler.reset()
    x = inputs(backend)
    with enabled(calls=0):
        out = LEFT[name](*x)
    assert_close(out, LEFT[name](*x))


def test_bad_input_gets_torchs_error(backend, enabled):
    q, k, v = inputs(backend)
    with enabled(calls=0), pytest.raises(RuntimeError, match="same dtype"):
        sdpa(q, k.half(), v)


@pytest.mark.parametrize("padded", [False, True])
def test_torchs_layers_leave_their_fast_path(backend, enabled, padded):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32, batch_first=True, device=backend.device).eval()
    x = torch.randn(2, 6, 32, device=backend.device)
    padding = torch.arange(6, device=x.device) >= indices(backend, [[6], [4]]) if padded else None

    @torch.no_grad()
    def run():
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding, need_weights=False)[0]

    expected = run()
    with enabled(calls=2):
        assert_close(run(), expected, atol=1e-4, rtol=1e-4)


def test_disable_undoes_any_number_of_enables(backend, enabled):
    with enabled(calls=0):
        foveal.torch.enable()
        foveal.torch.disable()
        sdpa(*inputs(backend))
        assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
def test_varlen_attn(backend, enabled, window):
    q, k, v = torch.randn(3, 9, 2, 64, device=backend.device).half()
    q, offsets = q.transpose(0, 1).contiguous().transpose(0, 1), indices(backend, [0, 4, 9])
    given = {"scale": 0.2, "window_size": window}
    if "window_size" not in inspect.signature(varlen.varlen_attn).parameters:
        if window[0] >= 0:
            pytest.skip("torch 2.10 has no windows")
        given = {"is_causal": window[1] == 0}
    with enabled(calls=1):
        out, lse = varlen.varlen_attn(q, k, v, offsets, offsets, 5, 5, **given, return_aux=varlen.AuxRequest(lse=True))
    bounds = tuple(None if side < 0 else side for side in window)
    expected = foveal.attention(
        q, k, v, q_offsets=offsets, kv_offsets=offsets, scale=given.get("scale"), window=bounds, return_lse=True
    )
    assert_close((out, lse), expected, atol=2e-3, rtol=2e-3)
    assert out.stride() == q.stride()


@pytest.mark.skipif("block_table" not in str(torch.ops.torch_attn._varlen_attn.default._schema), reason="no pages")
def test_varlen_attn_with_pages(backend, enabled):
    q, (k, v) = (
        torch.randn(3, 4, 64, device=backend.device).half(),
        torch.randn(2, 4, 8, 2, 64, device=backend.device).half(),
    )
    offsets, lengths, table = (indices(backend, x) for x in ([0, 1, 3], [11, 5], [[2, 0], [3, 1]]))
    with enabled(calls=1):
        out = varlen.varlen_attn(
            q, k, v, offsets, None, 2, 11, window_size=(-1, 0), enable_gqa=True, seqused_k=lengths, block_table=table
        )
    cache = foveal.KVCache(k, v, lengths, page_table=table)
    assert_close(out, foveal.cached_attention(q, None, None, cache, q_offsets=offsets), atol=2e-3, rtol=2e-3)

"""The registered ops, under torch's compiler, its tracers and autograd."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import foveal
from backends import CPU, GPU, on
from oracle import assert_accurate, assert_same_bits, indices, normal, operands, paged

pytestmark = on(CPU + GPU[:1])


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


class RecordedOps(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "foveal":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_opcheck(backend):
    q, k, v = operands(backend, 2, 2, heads=4)
    cache = paged(backend, *operands(backend, 1, 32)[1:], [20], page_size=16)
    with RecordedOps() as recorded:
        out, lse = foveal.attention(q, k, v, causal=True, return_lse=True)
        foveal.cached_attention(q, k, v, cache, max_kv_len=30, prefixes=foveal.find_prefixes(cache))
        foveal.merge([out, out.clone()], [lse, lse.clone()])
    names = "attention", "find_prefixes", "cached_attention", "merge"
    assert [op.name() for op, _ in recorded.calls] == [f"foveal::{name}" for name in names]
    for op, arguments in recorded.calls:
        torch.library.opcheck(op, arguments)
    q.requires_grad_()
    for op, arguments in recorded.calls[::2]:
        torch.library.opcheck(op, arguments, test_utils="test_autograd_registration")


def test_opcheck_in_fp8(backend, monkeypatch):
    """The schema's test finds mutations with torch.allclose, which takes no FP8 tensor. So it gets their bytes."""
    fp8, allclose = torch.float8_e4m3fn, torch.allclose

    def allclose_or_same_bytes(a, b, **options):
        return a.view(torch.uint8).equal(b.view(torch.uint8)) if a.dtype == fp8 else allclose(a, b, **options)

    monkeypatch.setattr(torch, "allclose", allclose_or_same_bytes)
    q, k, v = operands(backend, 2, 2, heads=4, dtype=torch.bfloat16)
    pools = (x.to(fp8) for x in operands(backend, 1, 32)[1:])
    cache = foveal.KVCache(*pools, indices(backend, [20]), k_scale=0.5, v_scale=2.0)
    with RecordedOps() as recorded:
        foveal.attention(q.to(fp8), k.to(fp8), v.to(fp8), qkv_scales=(0.5, None, 2.0))
        foveal.cached_attention(q, k, v, cache, out_dtype=fp8)
    assert len(recorded.calls) == 2
    for op, arguments in recorded.calls:
        torch.library.opcheck(op, arguments)


@pytest.mark.parametrize("q_len", [1, 20])
def test_compile_and_export_keep_values_and_strides(backend, q_len):
    def function(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return (
            foveal.scaled_dot_product_attention(q, k, v),
            foveal.scaled_dot_product_attention(q.contiguous(), k, v),
            *foveal.attention(q.contiguous().transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), return_lse=True),
        )

    arguments = operands(backend, q_len, 20, batch=2, heads=6, kv_heads=6)
    exported = torch.export.export(Function(function), arguments).module()
    for traced in torch.compile(function, fullgraph=True, backend="aot_eager"), exported:
        for result, expected in zip(traced(*arguments), function(*arguments), strict=True):
            torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=q_len > 1)


def test_one_dynamic_graph_serves_all_lengths(backend):
    def function(q, k, v):
        halves = [
            foveal.attention(q, keys, values, max_q_len=q.shape[1], return_lse=True)
            for keys, values in ((k[:, :8], v[:, :8]), (k[:, 8:], v[:, 8:]))
        ]
        return foveal.merge([half[0] for half in halves], [half[1] for half in halves])[0]

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*operands(backend, 5, 21))
    with torch.compiler.set_stance("fail_on_recompile"):
        q, k, v = operands(backend, 7, 30)
        assert_accurate(compiled(q, k, v), q, k, v)


@pytest.mark.parametrize("layout", ["separate", "interleaved", "latent"])
def test_inductor_keeps_the_cache_in_place(backend, layout, monkeypatch):
    def step(q, k, v, cache):
        return foveal.cached_attention(q, k, v, cache, rope=rope)

    def new_cache():
        keys, values = pool.clone().unbind(1) if layout == "interleaved" else (x.clone() for x in pool.unbind(1))
        values = keys[..., :32] if layout == "latent" else values
        return foveal.KVCache(keys, values, indices(backend, [20]), page_table=indices(backend, [[2, 0]]))

    rope = foveal.Rope.from_config({"head_dim": 64, "rope_theta": 1e4}, positions=32, device=backend.device)
    q, k, v = operands(backend, 1, 1)
    v = None if layout == "latent" else v
    pool = normal(backend, 3, 2, 16, 2, 64)
    cache, twin = new_cache(), new_cache()
    expected = step(q, k, v, twin)

    native = Mock(wraps=foveal._core.attend)
    monkeypatch.setattr(foveal._core, "attend", native)
    assert_same_bits(torch.compile(step, fullgraph=True)(q, k, v, cache), expected)
    assert_same_bits(cache.k, twin.k)
    assert_same_bits(cache.v, twin.v)
    (received,) = (argument for argument in native.call_args.args if isinstance(argument, dict))
    assert (received["cache.k"].data_ptr(), received["cache.v"].data_ptr()) == (cache.k.data_ptr(), cache.v.data_ptr())


def test_the_backend_is_chosen_when_a_compiled_function_runs(backend):
    compiled = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    q, k, v = operands(backend, 3, 5, dtype=torch.float64)
    with foveal.use_backend("reference"):
        assert_accurate(compiled(q, k, v), q, k, v)
    with pytest.raises(TypeError, match="float64"):
        compiled(q, k, v)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("call", ["attention", "cached_attention", "merge"])
def test_a_backward_pass_raises_only_when_it_runs(backend, compiled, call):
    q, k, v = operands(backend, 3, 3)
    cache = foveal.KVCache(torch.zeros_like(k), torch.zeros_like(v), indices(backend, [0]))
    lse = torch.zeros(1, 2, 3, device=backend.device)

    def function(x):
        if call == "merge":
            return foveal.merge([x], [lse])[0]
        return foveal.attention(x, k, v) if call == "attention" else foveal.cached_attention(x, k, v, cache)

    expected = function(q)
    out = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(q.requires_grad_())
    assert_same_bits(out.detach(), expected)
    with pytest.raises(RuntimeError, match="Foveal is for inference"):
        out.sum().backward()


def test_a_traced_call_checks_out_too(backend):
    q, k, v = operands(backend, 3, 3)
    with pytest.raises(TypeError, match=r"out has dtype torch\.float32"):
        foveal.attention(q.requires_grad_(), k, v, out=torch.empty_like(q, dtype=torch.float32))
    with pytest.raises(ValueError, match=r"out has shape \[2, 3, 2, 64\]"):
        foveal.attention(q, k, v, out=q.new_empty(2, 3, 2, 64))


@pytest.mark.parametrize("options", [{"q_lengths": [3]}, {"mask": np.ones((3, 3), bool)}, {"scale": "big"}])
def test_an_option_that_the_op_cannot_carry_is_named(backend, options):
    q, k, v = operands(backend, 3, 3)
    with pytest.raises(TypeError, match=f"^{next(iter(options))} is a .*; use torch tensors"):
        foveal.attention(q.requires_grad_(), k, v, **options)


def test_numpy_scalars_keep_their_values_through_the_op(backend):
    q, k, v = operands(backend, 3, 5)
    expected = foveal.attention(q, k, v, scale=0.25, window=2)
    out = foveal.attention(q.requires_grad_(), k, v, scale=np.float32(0.25), window=np.int64(2))
    assert_same_bits(out.detach(), expected)


def test_make_fx_records_the_call(backend):
    traced = make_fx(lambda q, k, v: foveal.attention(q, k, v))(*operands(backend, 3, 5))
    q, k, v = operands(backend, 3, 5)
    assert_accurate(traced(q, k, v), q, k, v)


def test_meta_tensors_give_shapes(backend):
    q, k, v = (x.to("meta") for x in operands(backend, 3, 5, v_dim=32))
    assert foveal.attention(q, k, v).shape == (1, 3, 2, 32)
    table = q.new_empty(7, 1, dtype=torch.int32)
    assert foveal.find_prefixes(foveal.KVCache(k, v, table[:, 0], page_table=table)).shape == (7, 4, 2)

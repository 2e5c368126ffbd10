"""AutoDeploy's cached op, and its descriptor in a stand-in for AutoDeploy's registry."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch

import foveal
from backends import CPU, GPU, on
from foveal import auto_deploy
from foveal.auto_deploy import Descriptor, cached_attention_with_cache
from oracle import assert_accurate, assert_same_bits, indices, normal, operands


def arguments_of(backend, lengths, flat=False):
    """Sequences with 7, 0 and 12 tokens in rows 3, 0 and 1 of a cache. If each has one new token, it is a decode."""
    shape = (len(lengths), 1) if set(lengths) == {1} else (1, sum(lengths))
    q, k, v = operands(backend, shape[1], shape[1], batch=shape[0], heads=4, v_dim=32)
    starts = [sum(lengths[:n]) for n in range(3)]
    metadata = (indices(backend, x) for x in (lengths, [7, 0, 12], [3, 0, 1], starts))
    return [
        *(x.flatten(2) if flat else x for x in (q, k, v)),
        torch.tensor([0, 0, 3] if shape[1] == 1 else [2, sum(lengths) - 1, 1]),
        *metadata,
        *operands(backend, 1, 20, batch=4, v_dim=32)[1:],
    ]


@pytest.mark.parametrize("lengths", [[1, 1, 1], [5, 9, 1]], ids=["decode", "prefill"])
@pytest.mark.parametrize("flat", [False, True])
def test_sinks_window_and_cap(backend, lengths, flat):
    q, k, v, _, _, stored, rows, starts, k_cache, v_cache = arguments = arguments_of(backend, lengths, flat)
    keys, values, sinks = k_cache.clone(), v_cache.clone(), normal(backend, 4)
    out = cached_attention_with_cache(*arguments, 0.2, sinks, 6, 2.0)
    assert out.shape == (*q.shape[:2], *((128,) if flat else (4, 32)))

    q, k, v, out = (x.view(1, sum(lengths), heads, -1) for x, heads in ((q, 4), (k, 2), (v, 2), (out, 4)))
    for length, old, row, start in zip(lengths, stored.tolist(), rows.tolist(), starts.tolist(), strict=True):
        new, end = slice(start, start + length), old + length
        keys[row, old:end], values[row, old:end] = k[0, new], v[0, new]
        # A sink is one more key, of zeros, whose score comes from the mask.
        seen = [torch.cat([x[row, :end], torch.zeros_like(x[row, :1])])[None] for x in (keys, values)]
        behind = torch.arange(old, end)[:, None] - torch.arange(end + 1)
        mask = torch.where((behind >= 0) & (behind < 6), 0, -math.inf).repeat(4, 1, 1).to(backend.device)
        mask[..., -1] = sinks[:, None]
        assert_accurate(out[:, new], q[:, new], *seen, scale=0.2, softcap=2.0, mask=mask)
    assert_same_bits(k_cache, keys)
    assert_same_bits(v_cache, values)


@on(CPU + GPU[1:])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [5, 9, 1]], ids=["decode", "prefill"])
def test_batch_info_hides_stale_metadata(backend, lengths):
    arguments = arguments_of(backend, lengths)
    pools = [pool.clone() for pool in arguments[8:]]
    buffers = [torch.cat([x, indices(backend, [99, 2])]) for x in arguments[4:8]]
    out = cached_attention_with_cache(*arguments[:4], *buffers, *pools, None, None, 0, 0.0)
    torch.testing.assert_close(out, cached_attention_with_cache(*arguments, None))
    assert_same_bits(pools[0], arguments[8])


def test_a_gap_between_sequences_is_a_fault(backend):
    arguments = arguments_of(backend, [5, 9, 1])
    arguments[4][0] = 4
    if backend.reports_faults:
        status = foveal.status(backend.device).zero_()
        cached_attention_with_cache(*arguments, None)
        assert status.item() == 1
        status.zero_()
    else:
        with pytest.raises(ValueError, match="offsets"):
            cached_attention_with_cache(*arguments, None)


@on(CPU + GPU[1:])
def test_opcheck(backend):
    decode, prefill = arguments_of(backend, [1, 1, 1], flat=True), arguments_of(backend, [5, 9, 1])
    torch.library.opcheck(cached_attention_with_cache.default, (*decode, None, normal(backend, 4), 6, 2.0))
    torch.library.opcheck(cached_attention_with_cache.default, (*prefill, 0.2))


def source_node(*arguments, **keywords):
    """SDPA's arguments begin as those of AutoDeploy's uncached op do."""
    graph = torch.fx.Graph()
    qkv = [graph.placeholder(name) for name in "qkv"]
    return graph.call_function(torch.ops.aten.scaled_dot_product_attention, (*qkv, *arguments), keywords)


def test_constants_are_taken_or_refused():
    node = source_node(None, 0.0, True, scale=0.5, sliding_window=8, logit_cap=30.0)
    assert Descriptor.get_constants(node) == [0.5, None, 8, 30.0]
    with pytest.raises(ValueError, match="is_causal=False"):
        Descriptor.get_constants(source_node())
    with pytest.raises(ValueError, match="Foveal is for inference"):
        Descriptor.get_constants(source_node(None, 0.1, True))
    with pytest.raises(ValueError, match="layout='bnsd'"):
        Descriptor.get_constants(source_node(is_causal=True, layout="bnsd"))


@pytest.fixture
def backends(monkeypatch):
    class TorchBackend:
        op = None

        @classmethod
        def get_cached_attention_op(cls):
            return cls.op

    known = {"torch": TorchBackend}
    registry = SimpleNamespace(has=known.__contains__, get=known.get)
    registry.register = lambda name: lambda descriptor: known.setdefault(name, descriptor)
    module = SimpleNamespace(AttentionRegistry=registry)
    monkeypatch.setitem(sys.modules, "tensorrt_llm._torch.auto_deploy.custom_ops.attention_interface", module)
    monkeypatch.setitem(sys.modules, "tensorrt_llm", SimpleNamespace(__version__="1.2.1"))
    return known


def test_register_builds_on_the_torch_backend(backends):
    backends["torch"].op = op = cached_attention_with_cache.default
    auto_deploy.register()
    auto_deploy.register(assume_causal=True)
    assert issubclass(backends["foveal"], backends["torch"])
    assert backends["foveal"].get_cached_attention_op() is op
    assert backends["foveal"].get_constants(source_node()) == [None] * 4


@pytest.mark.parametrize("version", ["1.1.0", "1.3.0rc21", "1.4.0"])
def test_register_refuses_another_release(backends, version):
    sys.modules["tensorrt_llm"].__version__ = version
    with pytest.raises(RuntimeError, match=f"serves AutoDeploy 1.2, and this is {version}"):
        auto_deploy.register()
    assert "foveal" not in backends


def test_register_refuses_another_op(backends):
    backends["torch"].op = torch.ops.aten.mm
    with pytest.raises(RuntimeError, match=r"takes \(self, mat2\)"):
        auto_deploy.register()
    assert "foveal" not in backends

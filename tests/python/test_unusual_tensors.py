"""No call reads a tensor whose memory is not its values, and none takes a derivative for zero."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_upper_left

import foveal
from foveal.flash_attn import flash_attn_func

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls most of these prototypes


def sdpa(q, k, v, mask):
    return foveal.scaled_dot_product_attention(q, k, v, mask)


def attention(q, k, v, mask, sinks, out):
    return foveal.attention(q, k, v, mask=mask, sinks=sinks, out=out)


def cached_attention(q, k, v, mask, k_cache, v_cache):
    cache = foveal.KVCache(torch.zeros(2, 4, 4, 8), torch.zeros(2, 4, 4, 8), torch.zeros(2, dtype=torch.int32))
    cache.k, cache.v = k_cache, v_cache
    return foveal.cached_attention(q, k, v, cache, mask=mask)


def merge(first, second, first_lse, second_lse):
    return foveal.merge([first, second], [first_lse, second_lse])[0]


QKV = [(2, 4, 4, 8)] * 3
SHAPES = {
    sdpa: [*QKV, (4, 4)],
    attention: [*QKV, (4, 4), (4,), QKV[0]],
    cached_attention: [*QKV, (4, 4), *QKV[:2]],
    merge: [*QKV[:2], (2, 4, 4), (2, 4, 4)],
    flash_attn_func: QKV,
}
each_call = pytest.mark.parametrize("call", SHAPES, ids=lambda call: call.__name__)


def with_each_operand(call, change):
    """Arguments of which one in turn is changed."""
    for position in range(len(SHAPES[call])):
        yield [change(x) if n == position else x for n, x in enumerate(map(torch.randn, SHAPES[call]))]


def freed(x):
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(0)
    return view


REFUSED = {
    "negated": (lambda x: torch.complex(x, x).conj().imag, "pass its resolve_neg"),
    "negated-contiguous": (torch._neg_view, "pass its resolve_neg"),
    "conjugated": (lambda x: torch.complex(x, x).conj(), "has dtype torch.complex64"),
    "zero": (lambda x: torch._efficientzerotensor(x.shape), "null data pointer"),
    "zero-slice": (lambda x: torch._efficientzerotensor((2, *x.shape))[1], "null data pointer"),
    "freed": (freed, "null data pointer"),
    "sparse": (torch.Tensor.to_sparse, "pass its to_dense"),
    "mkldnn": (torch.Tensor.to_mkldnn, "pass its to_dense"),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.qint8), "pass its dequantize"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x]), "is nested"),
    "jagged": (lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged), "is nested"),
    "masked": (lambda x: torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
}


@each_call
@pytest.mark.parametrize("kind", REFUSED)
def test_a_tensor_that_is_not_its_memory_is_refused(call, kind):
    change, message = REFUSED[kind]
    for arguments in with_each_operand(call, change):
        with pytest.raises((TypeError, ValueError), match=message):
            call(*arguments)


@each_call
@pytest.mark.parametrize("way", [contextlib.nullcontext(), torch.device("cpu")], ids=["eager", "op"])
def test_a_meta_tensor_among_real_ones_is_refused(call, way):
    for arguments in list(with_each_operand(call, lambda x: x.to("meta")))[1:]:
        with way, pytest.raises(ValueError, match="is on the meta device"):
            call(*arguments)


def test_a_negated_view_does_not_reach_inductor():
    """Which would drop its sign."""
    q, k, v = map(torch.randn, QKV)
    torch.compiler.reset()
    compiled = torch.compile(foveal.attention, backend="aot_eager")
    compiled(q, k, v)
    with pytest.raises(ValueError, match="v is a lazily negated view"):
        compiled(q, k, torch._neg_view(v))


@pytest.mark.parametrize("way", ["eager", "compiled", "cached", "numpy"])
def test_a_causal_bias_is_no_mask(way):
    q, kv, bias = torch.randn(1, 3, 2, 8), torch.randn(1, 7, 2, 8), causal_upper_left(3, 7)
    torch.compiler.reset()
    calls = {
        "eager": lambda: foveal.attention(q, kv, kv, mask=bias),
        "compiled": torch.compile(lambda: foveal.attention(q, kv, kv, mask=bias), backend="aot_eager"),
        "cached": lambda: foveal.cached_attention(q, None, None, foveal.KVCache(kv, kv, torch.tensor([7])), mask=bias),
        "numpy": lambda: foveal.attention(q.numpy(), kv.numpy(), kv.numpy(), mask=bias),
    }
    with pytest.raises(TypeError, match=r"mask is a .*CausalBias"):
        calls[way]()


def test_a_call_on_arrays_is_as_careful():
    q, mask = np.ones((1, 3, 2, 8), np.float32), torch.ones(3, 3)
    with pytest.raises(TypeError, match="k is a masked array"):
        foveal.attention(q, np.ma.masked_equal(q, 1), q)
    with pytest.raises(ValueError, match="mask is a lazily negated view"):
        foveal.attention(q, q, q, mask=torch._neg_view(mask))
    np.testing.assert_allclose(foveal.attention(q, q, q, mask=torch.nn.Parameter(mask)), q, rtol=1e-6)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@each_call
def test_a_dtensor_is_refused(call, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    def shard(x):
        return distribute_tensor(x, mesh, [Shard(0)])

    for arguments in *with_each_operand(call, shard), [shard(torch.randn(shape)) for shape in SHAPES[call]]:
        with pytest.raises((TypeError, ValueError), match=r"is a DTensor.*to_local|device mesh"):  # torch 2.11's own
            call(*arguments)


@each_call
def test_a_tangent_is_refused(call):
    with forward_ad.dual_level():
        for arguments in with_each_operand(call, lambda x: forward_ad.make_dual(x, x + 1)):
            if call is not attention or forward_ad.unpack_dual(arguments[-1]).tangent is None:  # `out` is only written
                with pytest.raises(ValueError, match="Foveal is for inference"):
                    call(*arguments)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_a_transform_that_differentiates_is_refused(transform):
    q, k, v = map(torch.randn, QKV)
    with pytest.raises(ValueError, match="Foveal is for inference"):
        transform(lambda q: foveal.attention(q, k, v).sum())(q)


def test_vmap_maps_options_and_merges():
    q, k, v = map(torch.randn, QKV)

    def attend(lengths, sinks):
        out, lse = foveal.attention(q, k, v, kv_lengths=lengths, sinks=sinks, return_lse=True)
        return foveal.merge([out, q], [lse, torch.zeros(2, 4, 4)])

    lengths, sinks = torch.tensor([[1, 4], [3, 2], [0, 4]]), torch.randn(3, 4)
    expected = tuple(map(torch.stack, zip(*map(attend, lengths, sinks), strict=True)))
    torch.testing.assert_close(torch.vmap(attend)(lengths, sinks), expected)
    with pytest.raises(ValueError, match="vmap takes neither a cache"):
        torch.vmap(cached_attention)(*(torch.randn(3, *shape) for shape in SHAPES[cached_attention]))

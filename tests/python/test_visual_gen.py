import sys
from enum import Enum
from types import SimpleNamespace

import pytest
import torch

import foveal
from backends import CPU, GPU, on
from foveal.visual_gen import FovealAttention, register
from oracle import assert_accurate, assert_same_bits, normal, operands, plain_attention

# As TensorRT-LLM declares them.
Mask = Enum("PredefinedAttentionMask", {"CAUSAL": "causal", "FULL": "full"}, type=str)
Layout = Enum("AttentionTensorLayout", {"NHD": "NHD", "HND": "HND"}, type=str)


def recipe(qk_dtype, v_dtype="fp8", k_block_size=16):
    return SimpleNamespace(
        qk_dtype=qk_dtype, v_dtype=v_dtype, q_block_size=1, k_block_size=k_block_size, v_block_size=1
    )


def padding(backend, lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(backend.device)


def test_it_declares_what_the_wrappers_ask_for():
    layer = FovealAttention(3, 8, 40, quant_config=None, max_batch_size=16, max_seq_len=4096, sparse_params=None)
    assert (layer.layer_idx, layer.num_heads, layer.num_kv_heads, layer.head_dim) == (3, 8, 8, 40)
    assert layer.preferred_layout == Layout.NHD
    assert layer.preferred_layout != Layout.HND
    assert not FovealAttention.support_fused_qkv()  # or Ulysses would stack q, k and v of unequal shapes
    assert FovealAttention.support_lse()


@on(CPU + GPU[1:])
@pytest.mark.parametrize("kind", [None, Mask.FULL, Mask.CAUSAL])
def test_fused_qkv_with_heads_of_40(backend, kind):
    qkv = normal(backend, 2, 90, 3, 4, 40)
    layer = FovealAttention(num_heads=4, head_dim=40, device=backend.device)
    out = layer(q=qkv, k=None, v=None, attention_mask=kind, batch_size=2, seq_len=90)
    assert_accurate(out, *qkv.unbind(2), causal=kind == Mask.CAUSAL)


@on(CPU + GPU[1:])
@pytest.mark.parametrize("kind", Mask)
def test_cross_attention_with_padding_and_gqa(backend, kind):
    q, k, v = operands(backend, 90, 77, batch=2, heads=4, kv_heads=2)
    keep = padding(backend, [77, 20])
    out = FovealAttention(num_heads=4, num_kv_heads=2).forward(q, k, v, attention_mask=kind, key_padding_mask=keep)
    shown = keep[:, None, None].expand(-1, -1, 90, -1)
    assert_accurate(out, q, k, v, mask=shown.tril() if kind == Mask.CAUSAL else shown)


@on(CPU + GPU[1:])
@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({}, 0, 0.005),
        ({"precision": "int8"}, 0.02, 0.045),
        ({"quant_attention_config": recipe("fp8", k_block_size=0)}, 0.045, 0.06),
    ],
)
def test_results_merge_by_their_lse_as_in_a_ring(backend, options, least, most):
    q, k, v = operands(backend, 128, 600, batch=2)
    keep, layer = padding(backend, [600, 450]), FovealAttention(num_heads=2, **options)
    halves = zip(*(x.chunk(2, 1) for x in (k, v, keep)), strict=True)
    parts = [layer.forward_with_lse(q, k, v, key_padding_mask=keep) for k, v, keep in halves]
    assert all(lse.shape == (2, 2, 128) and lse.is_contiguous() for _, lse in parts)
    out, _ = foveal.merge(*zip(*parts, strict=True))
    exact = plain_attention(q.double(), k.double(), v.double(), mask=keep[:, None, None])
    assert least < (out - exact).norm() / exact.norm() <= most


@on(CPU)
def test_inputs_are_converted_to_its_dtype_and_back(backend):
    q, k, v = operands(backend, 9, 9)
    out = FovealAttention(num_heads=2, dtype=torch.bfloat16)(q.float(), k.float(), v)
    assert_same_bits(out, foveal.attention(q, k, v).float())


@on(CPU + GPU[1:])
def test_it_traces_with_no_graph_break(backend):
    layer = FovealAttention(num_heads=2, head_dim=40, dtype=torch.bfloat16, precision="8bit")

    def model(qkv, keep):
        out = layer(qkv, attention_mask=Mask.CAUSAL, seq_len=qkv.shape[1])
        return layer.forward_with_lse(out, qkv[:, :, 1], qkv[:, :, 2], attention_mask=Mask.FULL, key_padding_mask=keep)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 90, 100:
        inputs = normal(backend, 2, tokens, 3, 2, 40), padding(backend, [tokens, 31])
        torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "meta"}, "device is meta"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"head_dim": 1024}, "head_dim 1024.*576"),
        ({"head_dim": 0}, "at least 1"),
        ({"num_kv_heads": 3}, "num_kv_heads 3"),
        ({"precision": "int4"}, "precision is 'int4'"),
        ({"quant_attention_config": recipe("mxfp8", "mxfp8")}, "use a qk_dtype of"),
        ({"quant_attention_config": recipe("int8"), "precision": "fp8"}, "pass only one"),
        ({"sparse_attention_config": "vsa"}, "does not have that algorithm"),
    ],
)
def test_construction_refuses_with_the_reason(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FovealAttention(**options)


@pytest.fixture
def utils(monkeypatch):
    package, utils = "tensorrt_llm._torch.visual_gen.attention_backend", SimpleNamespace()
    monkeypatch.setitem(sys.modules, "tensorrt_llm", SimpleNamespace(__version__="1.3.0rc29"))
    monkeypatch.setitem(sys.modules, f"{package}.interface", SimpleNamespace(AttentionBackend=type("Base", (), {})))
    monkeypatch.setitem(sys.modules, f"{package}.utils", utils)
    return utils


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        (None, "8bit"),
        (recipe("int8", k_block_size=16), "8bit"),
        (recipe("int8", k_block_size=4), None),
        (recipe("int8", k_block_size=1), None),
        (recipe("fp8", k_block_size=4), "fp8"),
        (recipe("fp8", k_block_size=1), "fp8"),
        (recipe("bf16", k_block_size=0), None),
    ],
)
def test_a_registered_backend_takes_each_of_visual_gens_recipes(utils, config, precision):
    register(precision="8bit")
    backend = utils.get_visual_gen_attention_backend("TRTLLM")
    layer = backend(layer_idx=0, num_heads=2, head_dim=64, quant_attention_config=config, attention_metadata_state={})
    assert layer.precision == precision


@on(CPU)
def test_fp8_is_no_coarser_than_a_scale_for_each_key(backend):
    """Even if keys differ in size by a factor of 100."""

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).double() * scale

    q, k, v = operands(backend, 128, 256)
    k = k * torch.logspace(-2, 0, 256, dtype=k.dtype)[torch.randperm(256), None, None]
    exact = plain_attention(q.double(), k.double(), v.double())
    weights = torch.einsum("bqhd,bkhd->bhqk", rounded(q.double()), rounded(k.double())).div(8).softmax(-1)
    theirs = torch.einsum("bhqk,bkhd->bqhd", rounded(weights), rounded(v.double()))
    ours = FovealAttention(num_heads=2, quant_attention_config=recipe("fp8", k_block_size=1))(q, k, v)
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


def test_register_names_another_release(utils):
    with pytest.raises(ValueError, match="precision is 'int4'"):
        register(precision="int4")
    sys.modules["tensorrt_llm"].__version__ = "1.2.1"
    with pytest.raises(RuntimeError, match=r"serves VisualGen 1\.3 to 1\.4, and this is 1\.2\.1"):
        register()
    assert not vars(utils)
    sys.modules["tensorrt_llm"].__version__ = "1.5.0"
    with pytest.warns(UserWarning, match="has not been checked"):
        register()


def test_construction_refuses_a_gpu_that_is_missing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="a CUDA device that torch can find"):
        FovealAttention(device="cuda")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "with k and v"),
        ({"q": torch.zeros(1, 5, 8, 32)}, r"pass \[B, S, H, 64\]"),
        ({"attention_mask": torch.ones(5, 5).bool()}, "use None, FULL or CAUSAL"),
        ({"attention_mask": "custom"}, "use None, FULL or CAUSAL"),
        ({"key_padding_mask": torch.ones(1, 5)}, "must be bool"),
        ({"key_padding_mask": torch.ones(1, 10).bool()}, r"must be \[B, Sk\] = \[1, 5\]"),
        ({"cu_seqlens_kv": torch.tensor([0, 3])}, "cu_seqlens_kv is given"),
        ({"attn_mask": torch.ones(5, 5).bool()}, "attn_mask is given"),
        ({"is_causal": True}, "is_causal is given"),
    ],
)
@pytest.mark.parametrize("call", ["__call__", "forward_with_lse"])
def test_a_call_refuses_what_it_cannot_honour(call, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(FovealAttention(), call)(**dict.fromkeys("qkv", torch.zeros(1, 5, 8, 64)) | changes)


@on(CPU)
def test_sparsity_is_for_the_self_attention_of_later_layers(utils, backend):
    register(sparsity=foveal.Sol(), dense_layers=1)
    first, second = (utils.get_visual_gen_attention_backend()(layer_idx=n, num_heads=2) for n in range(2))
    q, k, v = operands(backend, 600, 600)
    assert_same_bits(first(q, k, v), foveal.attention(q, k, v))
    assert_same_bits(second(q, k, v), foveal.attention(q, k, v, sparsity=foveal.Sol()))
    assert_same_bits(second(q[:, :90], k, v), foveal.attention(q[:, :90], k, v))
    with pytest.raises(ValueError, match="needs the whole sequence"):
        second.forward_with_lse(q, k, v)


@pytest.mark.parametrize(("sparsity", "dense_layers"), [(None, 1), (foveal.Sol(), -1), (foveal.Sol(), 0.5)])
def test_register_refuses_dense_layers_that_it_cannot_honour(utils, sparsity, dense_layers):
    with pytest.raises(ValueError, match=f"dense_layers is {dense_layers}"):
        register(sparsity=sparsity, dense_layers=dense_layers)

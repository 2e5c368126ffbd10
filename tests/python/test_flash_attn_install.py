"""Code that was written for flash_attn or FlashAttention-3 runs unedited after `install`."""

import importlib
import importlib.metadata
import inspect
import math
import subprocess
import sys
import types

import pytest
import torch
from torch.testing import assert_close

import foveal.flash_attn
from backends import CPU, GPU, on
from oracle import assert_same_bits, indices, operands

everywhere = on(CPU + GPU[1:])


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    def forget():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_attn")}

    real = forget()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    foveal.flash_attn.install()
    yield
    forget()
    sys.modules.update(real)


@pytest.fixture
def fa3():
    return importlib.import_module("flash_attn_interface")


@pytest.fixture
def rotary():
    return importlib.import_module("flash_attn.layers.rotary")


def test_imports_and_metadata_find_foveal():
    import flash_attn
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    foveal.flash_attn.install()
    assert flash_attn_varlen_func is flash_attn.flash_attn_varlen_func is foveal.flash_attn.flash_attn_varlen_func
    assert flash_attn.__version__ == importlib.metadata.version("flash-attn") == "2.8.3"
    assert importlib.metadata.version("flash_attn_3") == "3.0.0"
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.losses"):
        importlib.import_module("flash_attn.losses")


def test_a_flash_attn_that_is_already_imported_is_not_replaced():
    sys.modules["flash_attn"] = types.ModuleType("flash_attn")
    with pytest.raises(RuntimeError, match="flash_attn is already imported"):
        foveal.flash_attn.install()


LIBRARIES = """
import foveal.flash_attn

foveal.flash_attn.install()

import sys

import torch
import transformers
from diffusers.models import attention_dispatch

device = sys.argv[1]
torch.set_grad_enabled(False)
x = torch.randn(3, 1, 9, 2, 64, dtype=torch.float16, device=device)
for name in "flash", "flash_varlen", "_flash_3", "_flash_varlen_3":
    if device == "cuda" or name != "_flash_3":  # diffusers registers that op for CUDA alone
        out = attention_dispatch.dispatch_attention_fn(*x, backend=attention_dispatch.AttentionBackendName(name))
        torch.testing.assert_close(out, foveal.attention(*x), atol=2e-3, rtol=2e-3)

sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
config = transformers.MistralConfig(**sizes, num_key_value_heads=2, sliding_window=4, initializer_range=0.1)
model = transformers.MistralForCausalLM(config).eval().half().to(device)
tokens = torch.randint(3, 99, (2, 9), device=device)
mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long().to(device)
if device == "cpu":  # transformers offers flash_attn only where it sees a GPU
    checks = transformers.utils.import_utils
    checks.is_torch_cuda_available = lambda: True
    checks.is_flash_attn_2_available.cache_clear()
    checks.is_flash_attn_3_available.cache_clear()
    assert checks.is_flash_attn_2_available() and checks.is_flash_attn_3_available()
results = []
for name in "eager", "flash_attention_2", "flash_attention_3":
    if device == "cuda":
        model.set_attn_implementation(name)
    else:
        config._attn_implementation = name
    results.append(torch.cat([model(tokens, attention_mask=mask).logits[mask.bool()], *model(tokens).logits]).float())
    assert (results[-1] - results[0]).norm() < 5e-3 * results[0].norm()
"""


@on(CPU[:1] + GPU[1:])
def test_transformers_and_diffusers_take_it_for_flash_attn(backend, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # without flash_attn, transformers would fetch a kernel
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    subprocess.run([sys.executable, "-c", LIBRARIES, backend.device], check=True)


@everywhere
def test_a_window_may_be_a_tensor(backend):
    from flash_attn import flash_attn_func

    q, k, v = operands(backend, 9, 12)
    for window in torch.tensor([3, 1]), tuple(torch.tensor([3, 1])):
        assert_same_bits(flash_attn_func(q, k, v, window_size=window), foveal.attention(q, k, v, window=(3, 1)))


@everywhere
def test_the_private_forward_pass_gives_an_lse(backend):
    from flash_attn.flash_attn_interface import _flash_attn_backward, _flash_attn_forward

    q, k, v = operands(backend, 9, 12)
    out, lse, _, _ = _flash_attn_forward(q, k, v, 0.0, 0.3, False, 4, 2, 5.0, None, False)
    assert_close((out, lse), foveal.attention(q, k, v, scale=0.3, window=(4, 2), softcap=5.0, return_lse=True))
    with pytest.raises(RuntimeError, match="no gradients"):
        _flash_attn_backward(out)


# bert_padding.


def test_unpadding_and_padding_keep_the_tokens():
    from flash_attn.bert_padding import pad_input, unpad_input

    x, mask = torch.randn(2, 4, 3), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, places, offsets, longest, used = unpad_input(x, mask, torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0]]))
    assert (places.tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 1, 2, 5, 6, 7], [0, 3, 6], 3, [2, 3])
    assert offsets.dtype == used.dtype == torch.int32
    assert torch.equal(tokens, torch.cat([x[0, :3], x[1, 1:]]))
    assert torch.equal(pad_input(*unpad_input(x, mask.bool())[:2], 2, 4), x * mask[..., None])


def test_a_row_may_hold_several_sequences():
    from flash_attn.bert_padding import unpad_input_for_concatenated_sequences as unpad

    _, places, offsets, longest = unpad(torch.randn(2, 4, 3), torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    assert (places.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


# layers.rotary.


def rotated(x, positions, interleaved, pairs=3, gain=1):
    """As a product of complex numbers. x is [..., S, H, D]."""
    factors = gain * torch.exp(1j * positions[..., None] * 1e4 ** -(torch.arange(pairs) / pairs))
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    product, out = torch.complex(x[..., first], x[..., second]) * factors[..., None, :], x.clone()
    out[..., first], out[..., second] = product.real, product.imag
    return out


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [2, torch.tensor([4, 1])])
def test_rotation_of_a_batch_and_of_packed_tokens(rotary, interleaved, offsets):
    angles = torch.arange(9)[:, None] * 1e4 ** -(torch.arange(3) / 3)
    x, tables = torch.randn(2, 5, 2, 8), (angles.cos(), angles.sin())
    expected = rotated(x, torch.arange(5) + torch.as_tensor(offsets).view(-1, 1), interleaved)
    assert_close(rotary.apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=offsets), expected)
    assert_close(rotary.apply_rotary(expected, *tables, offsets, interleaved=interleaved, conjugate=True), x)
    packed = torch.cat([x[0, :2], x[1]])
    assert rotary.apply_rotary_emb(packed, *tables, interleaved, True, offsets, torch.tensor([0, 2, 7]), 5) is packed
    assert_close(packed, torch.cat([expected[0, :2], expected[1]]))
    with pytest.raises(IndexError):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=offsets + 3)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_rotates_q_and_k_in_each_layout(rotary, scale_base):
    module, qkv, positions = (
        rotary.RotaryEmbedding(6, scale_base=scale_base),
        torch.randn(2, 5, 3, 2, 8),
        3 + torch.arange(5),
    )
    gain = 1 if scale_base is None else ((torch.arange(3) / 3 + 0.4) / 1.4) ** ((positions[:, None] - 4) / scale_base)
    q, k, v = qkv.unbind(2)
    expected = torch.stack([rotated(q, positions, False, gain=gain), rotated(k, positions, False, gain=1 / gain), v], 2)
    module(qkv[:, :2].clone())  # its tables must grow
    assert_close(module(qkv.clone(), seqlen_offset=3), expected)
    assert_close(module(qkv.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2), expected.flatten(2, 3))
    assert_close(
        module(q.clone(), qkv[:, :, 1:].clone(), torch.tensor([3, 3])), (expected[:, :, 0], expected[:, :, 1:])
    )


# FlashAttention-3.


def test_positional_arguments_are_those_of_flash_attention_3(fa3):
    descales, mask = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
    tail = f"softmax_scale causal qv {descales} {mask} num_splits pack_gqa deterministic sm_margin return_attn_probs"
    expected = {
        "func": f"q k v {tail}",
        "varlen_func": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k {tail}",
        "qkvpacked_func": f"qkv softmax_scale causal {descales} {mask} deterministic num_heads_q sm_margin "
        "return_attn_probs",
        "with_kvcache": "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        f"page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {descales} softmax_scale causal {mask} "
        "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    }
    for name, arguments in expected.items():
        assert inspect.getfullargspec(getattr(fa3, f"flash_attn_{name}")).args == arguments.split()


def randn(backend, *shape):
    return torch.randn(*shape, 64, device=backend.device).half()


def assert_near(actual, expected):
    assert_close(actual, expected, atol=3e-3, rtol=3e-3)


@everywhere
def test_chunks_and_the_lse_of_an_empty_row(backend, fa3):
    qkv = randn(backend, 2, 9, 8)
    q, k, v = qkv.split([4, 2, 2], 2)
    out = fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, attention_chunk=4, softcap=3.0, num_heads_q=4)
    assert_near(out, foveal.attention(q, k, v, scale=0.2, causal=True, chunk=4, softcap=3.0))
    _, lse = fa3.flash_attn_func(q, k[:, :7], v[:, :7], None, True, return_attn_probs=True)
    assert (lse[..., :2] == -math.inf).all()
    assert lse[..., 2:].isfinite().all()


@everywhere
@pytest.mark.parametrize("used", [None, [4, 6]])
def test_packed_keys_may_be_used_in_part(backend, fa3, used):
    q, (k, v) = randn(backend, 5, 4), randn(backend, 2, 13, 2)
    offsets = indices(backend, [0, 2, 5]), indices(backend, [0, 6, 13])
    out = fa3.flash_attn_varlen_func(q, k, v, *offsets, 3, 7, None, used and indices(backend, used), causal=True)
    for rows, start, count in zip((slice(2), slice(2, 5)), (0, 6), used or (6, 7), strict=True):
        keys = slice(start, start + count)
        assert_near(out[rows], foveal.attention(q[None, rows], k[None, keys], v[None, keys], causal=True)[0])


@everywhere
@pytest.mark.parametrize("has_rope", [False, True])
def test_packed_queries_append_to_a_cache(backend, fa3, has_rope):
    q, (k, v), caches = randn(backend, 5, 4), randn(backend, 2, 5, 2), randn(backend, 2, 2, 16, 2)
    offsets, lengths, twins = indices(backend, [0, 2, 5]), indices(backend, [7, 3]), caches.clone()
    angles = torch.randn(16, 32, device=backend.device)
    common = {"causal": True} | ({"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if has_rope else {})
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets if has_rope else offsets.clone(), "max_seqlen_q": 3}
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, return_softmax_lse=True, **packing, **common
    )
    for index, rows in enumerate([slice(2), slice(2, 5)]):
        cache, new = twins[:, index, None], (k[None, rows], v[None, rows])
        one = foveal.flash_attn.flash_attn_with_kvcache(
            q[None, rows], *cache, *new, cache_seqlens=lengths[index, None], return_softmax_lse=True, **common
        )
        assert_near((out[rows], lse[:, rows]), (one[0][0], one[1][0]))
    assert_near(caches, twins)


@everywhere
def test_combining_splits(backend, fa3):
    q, k, v = randn(backend, 3, 2, 8, 2)
    parts = [
        fa3.flash_attn_func(q, *kv, return_attn_probs=True) for kv in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs.float(), lses.mT, out_dtype=q.dtype)
    assert_near((out, lse.mT), foveal.attention(q, k, v, return_lse=True))


@on(CPU[:1])
def test_what_cannot_be_honoured_is_refused(backend, fa3):
    x, offsets, table = randn(backend, 1, 4, 2), indices(backend, [0, 4]), torch.ones(16, 32)
    cache = {"k_cache": torch.zeros_like(x), "v_cache": torch.zeros_like(x), "cache_seqlens": 0}
    packed = cache | {
        "q": x[0],
        "k": x[0],
        "v": x[0],
        "cu_seqlens_q": offsets,
        "rotary_cos": table,
        "rotary_sin": table,
    }
    for message, call in {
        "qv is given": lambda: fa3.flash_attn_func(x, x, x, qv=x),
        "chunks are causal": lambda: fa3.flash_attn_func(x, x, x, attention_chunk=2),
        "seqused_q is given": lambda: fa3.flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 4, 4, offsets[1:]),
        "rotary_seqlens is given": lambda: fa3.flash_attn_with_kvcache(x, **cache, rotary_seqlens=offsets[1:]),
        "causal is False": lambda: fa3.flash_attn_with_kvcache(**packed, cu_seqlens_k_new=offsets),
        "its own new key": lambda: fa3.flash_attn_with_kvcache(**packed, cu_seqlens_k_new=offsets // 2, causal=True),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not cache["k_cache"].any()

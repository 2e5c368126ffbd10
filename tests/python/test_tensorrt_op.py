"""The op of an engine's cached attention, and xqa_attn, which follows the modes of Edge-LLM's AttentionPlugin."""

import runpy
import sys

import pytest
import torch

import foveal
from backends import CPU, GPU, on
from foveal.tensorrt import cached_attention, xqa_attn
from foveal.tensorrt._op import OP
from oracle import assert_accurate, assert_same_bits, indices, normal

HEADS, KV_HEADS, DIM, CAPACITY = 4, 2, 32, 24
UNUSUAL = {"dtype": torch.bfloat16, "tables": 2, "rotated": 16}

# The tokens in a row of qkv, ctx_len and kv_cache_start_idx; and what they mean: the first slots and the new tokens.
MODES = {
    "prefill": (7, [7, 3], [], [0, 0], [7, 3]),
    "prefill-of-one": (1, [1, 1], [], [0, 0], [1, 1]),
    "chunked": (5, [2, 5], [9, 19], [9, 19], [2, 5]),
    "decode": (1, [24, 6], [0, 0], [23, 5], [1, 1]),
    "columns": (3, [[3], [1]], [[4], [0]], [4, 0], [3, 1]),
}


def arguments(backend, mode, dtype=torch.float16, tables=1, rotated=DIM):
    """The slots that hold no token yet are NaN."""
    tokens, ctx_len, start_idx, firsts, _ = MODES[mode]
    kv = normal(backend, 2, 2, KV_HEADS, CAPACITY, DIM, dtype=dtype)
    for sequence, first in zip(kv, firsts, strict=True):
        sequence[:, :, first:] = torch.nan
    angles = normal(backend, tables, CAPACITY, rotated // 2, dtype=torch.float32)
    return {
        "qkv": normal(backend, 2, tokens, (HEADS + 2 * KV_HEADS) * DIM, dtype=dtype),
        "kv": kv,
        "ctx_len": indices(backend, ctx_len),
        "rope": torch.cat([angles.cos(), angles.sin()], 2),
        "kv_cache_start_idx": indices(backend, start_idx),
        "nq": HEADS,
        "nkv": KV_HEADS,
        "d": DIM,
    }


def rotate(x, rows):
    cos, sin = rows[:, None].chunk(2, -1)
    first, second, rest = x.float().tensor_split([cos.shape[-1], rows.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)


def assert_right(given, mode, out, kv_out):
    expected = given["kv"].clone()
    for b, (first, count) in enumerate(zip(*MODES[mode][3:], strict=True)):
        q, k, v = given["qkv"][b, :count].view(count, -1, DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
        rows = given["rope"].expand(2, -1, -1)[b, first : first + count]
        tokens = expected[b].transpose(1, 2)[:, : first + count]
        tokens[:, first:] = torch.stack([rotate(k, rows), v])
        assert_accurate(out[b, None, :count], rotate(q, rows)[None], *tokens[:, None], causal=True)
        assert not out[b, count:].any()
    torch.testing.assert_close(kv_out, expected, equal_nan=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("settings", [{}, UNUSUAL], ids=["usual", "unusual"])
def test_each_mode_computes_and_leaves_its_inputs_alone(backend, mode, settings):
    given = arguments(backend, mode, **settings)
    before = {name: x.clone() for name, x in given.items() if isinstance(x, torch.Tensor) and x.numel()}
    assert_right(given, mode, *xqa_attn(**given))
    for name, x in before.items():
        assert_same_bits(given[name], x)


def paged_arguments(backend, fp8=False):
    q, k, v = (normal(backend, 2, 5, heads, DIM, dtype=torch.float16) for heads in (HEADS, KV_HEADS, KV_HEADS))
    cache = normal(backend, 6, 2, KV_HEADS, 8, DIM, dtype=torch.float16)
    given = {"q": q, "k": k, "v": v, "cache": cache, "lengths": indices(backend, [6, 19]).long()}
    given |= {"q_lengths": indices(backend, [5, 2]), "rope": normal(backend, CAPACITY, 8, 2, dtype=torch.float32)}
    given["page_table"] = indices(backend, [[4, 0, 3], [1, 5, 2]])
    if fp8:
        scales = torch.tensor([0.5, 2.0], device=backend.device)
        given |= {"cache": cache.to(torch.float8_e4m3fn), "k_scale": scales[:1].clone(), "v_scale": scales}
    return given


@on(CPU + GPU[:1])
@pytest.mark.parametrize("fp8", [False, True])
def test_cached_attention_copies_only_a_cache_that_is_not_donated(backend, fp8):
    given = paged_arguments(backend, fp8)
    before, counts = given["cache"].clone(), given["q_lengths"]
    pages = {name: given.get(name) for name in ("page_table", "k_scale", "v_scale")}
    own = foveal.KVCache(*(before[:, half].transpose(1, 2).clone() for half in (0, 1)), given["lengths"], **pages)
    options = {"q_lengths": counts, "kv_lengths": counts, "rope": foveal.Rope(given["rope"])}
    expected = foveal.cached_attention(*map(given.get, "qkv"), own, **options)
    for donate in False, True:
        assert_same_bits(given["cache"], before)
        out, cache = cached_attention(**given, donate=donate)
        assert (cache is given["cache"]) == donate
        torch.testing.assert_close(out, expected)
        assert_same_bits(cache[:, 0].transpose(1, 2), own.k)
        assert_same_bits(cache[:, 1].transpose(1, 2), own.v)


@on(CPU + GPU[:1])
def test_the_fake_and_the_schema_describe_the_body(backend):
    given = paged_arguments(backend)
    given["cache"] = given["cache"].mT.contiguous().mT
    torch.library.opcheck(OP, (*given.values(), None, None, None, True), test_utils=("test_schema", "test_faketensor"))


@on(CPU)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("q", lambda x: x[0], ValueError),
        ("k", lambda x: x[:, 1:], ValueError),
        ("v", lambda x: x.float(), TypeError),
        ("cache", lambda x: x[:, :1], ValueError),
        ("lengths", lambda x: x[:1], ValueError),
        ("q_lengths", lambda x: x.float(), TypeError),
        ("rope", lambda x: x[..., :1], ValueError),
        ("page_table", lambda x: x[0], ValueError),
        ("k_scale", lambda _: None, ValueError),
        ("v_scale", lambda x: x.repeat(2), ValueError),
    ],
)
def test_cached_attention_names_a_bad_argument(backend, device, name, change, error):
    given = {key: x.to(device) for key, x in paged_arguments(backend, fp8=True).items()}
    with pytest.raises(error, match=f"^{name} "):
        cached_attention(**given | {name: change(given[name])})


@on(CPU)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("qkv", lambda x: x[..., 1:], ValueError),
        ("qkv", lambda x: x[0], ValueError),
        ("kv", lambda x: x[:1], ValueError),
        ("kv", lambda x: x.float(), TypeError),
        ("ctx_len", lambda x: x.expand(2, 2), ValueError),
        ("ctx_len", lambda x: x.float(), TypeError),
        ("rope", lambda x: x[..., 1:], ValueError),
        ("rope", lambda x: x.expand(3, -1, -1), ValueError),
        ("rope", lambda x: x.half(), TypeError),
        ("kv_cache_start_idx", lambda x: x[:1], ValueError),
        ("nq", lambda _: 3, ValueError),
        ("nkv", lambda _: 0, ValueError),
    ],
)
def test_the_body_and_the_fake_name_a_bad_argument(backend, device, name, change, error):
    given = {key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in arguments(backend, "decode").items()}
    with pytest.raises(error, match="^cache " if name == "kv" else f"^{name} "):
        xqa_attn(**given | {name: change(given[name])})


@on(CPU)
def test_a_full_cache_is_refused(backend):
    with pytest.raises(ValueError, match="at most 24 keys"):
        xqa_attn(**arguments(backend, "decode") | {"ctx_len": indices(backend, [CAPACITY + 1, 1])})


@pytest.mark.parametrize("module", ["_converters", "_model", "_plugins", "_validators"])
def test_it_imports_without_tensorrt_and_transformers(monkeypatch, module):
    for name in "tensorrt", "torch_tensorrt", "transformers", "foveal.transformers":
        monkeypatch.setitem(sys.modules, name, None)
    runpy.run_path(sys.modules[f"foveal.tensorrt.{module}"].__file__)

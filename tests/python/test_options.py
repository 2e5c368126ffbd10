"""Every option reaches the core, and does so alike from tensors, from NumPy arrays and through the torch ops."""

import dataclasses
import inspect

import pytest
import torch

import foveal
from backends import REFERENCE, on
from oracle import assert_same_bits, operands

pytestmark = on(REFERENCE)

BATCH, TOKENS, HEADS, DIM = 2, 12, 2, 16
ROPE_CONFIG = {"head_dim": 8, "rope_theta": 10.0, "max_position_embeddings": 64}


def bits(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


# Groups of options that work together. Each option changes the result, and so does each part of one that has a default.
# Indices are int64 and weights float16, which have to be converted.
def inputs():
    return {
        "qkv_bias": tuple(torch.randn(3, HEADS, DIM)),
        "qk_norm": foveal.QKNorm(*torch.randn(2, DIM).half(), epsilon=0.5),
        "rope": foveal.Rope(
            foveal.Rope.from_config(ROPE_CONFIG).table, style="gptj", first_channel=4, axes=torch.tensor([0, 1, 1, 0])
        ),
        "positions": torch.randint(10, 40, (2, BATCH, TOKENS)),
        "logn": foveal.logn_table(64, trained_length=4).half(),
    }


def scores():
    return {
        "scale": 0.7,
        "softcap": 2,
        "gate": torch.randn(BATCH, TOKENS, HEADS, DIM).half(),
        "sinks": torch.randn(HEADS).half(),
        "alibi": foveal.Alibi(torch.rand(HEADS).half(), scaled=True, symmetric=True),
        "relative_bias": foveal.RelativeBias(torch.randn(HEADS, 8), max_distance=10, bidirectional=True),
        "causal": "top_left",
        "prefix_lengths": torch.tensor([3, 5]),
    }


def bands():
    return {
        "rope": foveal.Rope(cos=torch.randn(64, 4), sin=torch.randn(64, 4)),
        "position_offsets": torch.tensor([0, 7]),
        "window": 5,
        "chunk": 8,
        "sink_tokens": 2,
        "q_lengths": torch.tensor([12, 9]),
        "kv_lengths": torch.tensor([11, 12]),
    }


def patterns():
    return {
        "mask": torch.randn(TOKENS, 1) * torch.randn(TOKENS),
        "block_sparse": foveal.BlockSparse(2, 1, 2, head_step=1),
        "block_map": foveal.BlockMap(~torch.eye(4, 3, dtype=torch.bool), rows=3, keys=4),
        "key_list": foveal.KeyList(torch.tensor([5, -1, 0, 2, 3]), rows=5, keys=2, counts=torch.tensor([5, 4, 3])),
        "bit_mask": foveal.BitMask(bits(256, 8), layout="tensorrt_llm", first_rows=torch.tensor([128, 0])),
    }


def tree():
    return {
        "tree": foveal.Tree(bits(BATCH, TOKENS, 1), torch.randint(4, (BATCH, TOKENS))),
        "rope": foveal.Rope.from_config(ROPE_CONFIG),
        "qk_norm": foveal.QKNorm(torch.randn(HEADS, DIM), v=torch.randn(HEADS, DIM).half(), across_heads=True),
    }


GROUPS = [inputs, scores, bands, patterns, tree]


def pools():
    second = 2**31
    return {
        "page_table": torch.tensor([[0, second + 1], [second, 1]]),
        "v_page_table": torch.tensor([[second, 1], [0, second + 1]]),
        "second_k": torch.randn(2, 16, HEADS, DIM),
        "second_v": torch.randn(2, 16, HEADS, DIM),
        "left_padding": torch.tensor([1, 0]),
    }


def ring():
    return {"ring": foveal.Ring(size=7, start=3), "position_shift": True, "lengths_include_new": True}


def beams():
    return {"beams": foveal.Beams(torch.randint(2, (1, 2, 16)), prompt_lengths=torch.tensor([9, 9]))}


CACHES = [pools, ring, beams]


def shared_pages():
    """A cache whose sequences have their first 1,024 keys in common."""
    table = torch.tensor([[2, 0, 3], [2, 0, 1]])
    k, v = torch.randn(2, 4, 512, HEADS, DIM)
    return foveal.KVCache(k, v, torch.tensor([1030, 1025]), page_table=table)


def converted(value, convert):
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {name: converted(item, convert) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(converted(item, convert) for item in value)
    if dataclasses.is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return type(value)(**converted(parts, convert))
    return value


def with_one_left_out(options):
    for name, value in options.items():
        yield name, {other: options[other] for other in options if other != name}
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            is_needed = field.default is dataclasses.MISSING or field.name in ("table", "cos", "sin")
            if not is_needed and getattr(value, field.name) is not field.default:
                yield (
                    f"{name}.{field.name}",
                    options | {name: dataclasses.replace(value, **{field.name: field.default})},
                )


def assert_each_counts(function, options):
    expected = function(options)
    for name, fewer in with_one_left_out(options):
        try:
            assert not torch.equal(function(fewer), expected), f"{name} changes nothing"
        except ValueError:
            continue  # the others need it


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_the_groups_hold_every_option(backend):
    def keywords(function):
        return {name for name, p in inspect.signature(function).parameters.items() if p.kind is p.KEYWORD_ONLY}

    elsewhere = {"q_offsets", "kv_offsets", "max_q_len", "max_kv_len", "batch_invariant", "return_lse", "out"}
    elsewhere |= {"precision", "qkv_scales", "out_dtype", "out_scale", "sparsity"}
    assert keywords(foveal.attention) == elsewhere.union(*(group() for group in GROUPS))
    assert keywords(foveal.cached_attention) - keywords(foveal.attention) == {"prefixes"}
    assert keywords(foveal.KVCache) == {"k_scale", "v_scale", "k_block_scales", "v_block_scales"}.union(
        *(group() for group in CACHES)
    )


@pytest.mark.parametrize("group", GROUPS)
def test_options_of_a_call(backend, group):
    q, k, v = operands(backend, TOKENS, TOKENS, batch=BATCH, dim=DIM, dtype=torch.float32)
    options = group()
    assert_each_counts(lambda options: foveal.attention(q, k, v, **options), options)

    expected = foveal.attention(q, k, v, **options)
    arrays = converted({"q": q, "k": k, "v": v, **options}, torch.Tensor.numpy)
    assert_same_bits(torch.from_numpy(foveal.attention(**arrays)), expected)
    assert_same_bits(compiled(lambda: foveal.attention(q, k, v, **options))(), expected)
    assert foveal.explain(q, k, v, **options).startswith("reference")


@pytest.mark.parametrize("group", CACHES)
def test_options_of_a_cache(backend, group):
    def step(q, k, v, cache):
        return foveal.cached_attention(q, k, v, cache, window=8, sink_tokens=2, rope=rope)

    def new_cache(options):
        return foveal.KVCache(*pages.clone(), torch.tensor([13, 13]), **converted(options, torch.clone))

    rope, pages = foveal.Rope.from_config(ROPE_CONFIG), torch.randn(2, BATCH, 16, HEADS, DIM)
    new = operands(backend, 2, 2, batch=BATCH, dim=DIM, dtype=torch.float32)
    options = group()
    assert_each_counts(lambda options: step(*new, new_cache(options)), options)

    eager, traced, arrays = new_cache(options), new_cache(options), converted(new_cache(options), torch.Tensor.numpy)
    expected = step(*new, eager)
    assert_same_bits(compiled(step)(*new, traced), expected)
    assert_same_bits(torch.from_numpy(step(*converted(new, torch.Tensor.numpy), arrays)), expected)
    for name in "k", "v", *(options.keys() & {"second_k", "second_v"}):
        assert_same_bits(getattr(traced, name), getattr(eager, name))
        assert_same_bits(torch.from_numpy(getattr(arrays, name)), getattr(eager, name))


def test_prefixes(backend):
    """They change only the last bits, and only on a backend that shares."""

    def step(q, cache):
        return foveal.cached_attention(q, None, None, cache, prefixes=foveal.find_prefixes(cache))

    q, cache = torch.randn(BATCH, 1, HEADS, DIM), shared_pages()
    plain = foveal.cached_attention(q, None, None, cache)
    assert_same_bits(step(q, cache), plain)
    with foveal.use_backend("cpu"):
        expected = step(q, cache)
        assert not torch.equal(expected, foveal.cached_attention(q, None, None, cache))
        torch.testing.assert_close(expected, plain)
        assert_same_bits(compiled(step)(q, cache), expected)
        assert_same_bits(torch.from_numpy(step(*converted((q, cache), torch.Tensor.numpy))), expected)


def test_options_may_be_built_inside_a_compiled_function(backend):
    def function(qkv, weight, slopes):
        options = {"qk_norm": foveal.QKNorm(weight, weight), "alibi": foveal.Alibi(slopes)}
        return foveal.attention(*foveal.split_qkv(qkv, 2, 1), **options, block_sparse=foveal.BlockSparse(2, 1, 2))

    arguments = torch.randn(1, TOKENS, 4 * DIM), torch.randn(DIM), torch.rand(2)
    assert_same_bits(compiled(function)(*arguments), function(*arguments))


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy])
def test_split_qkv_gives_views(backend, convert):
    qkv = convert(torch.zeros(3, 20)[:, 2:18])
    for part, value in zip(foveal.split_qkv(qkv, heads=4, kv_heads=2), (1, 2, 3), strict=True):
        assert part.shape == (3, 4 if value == 1 else 2, 2)
        part[...] = value
    assert qkv[1].tolist() == [1] * 8 + [2] * 4 + [3] * 4
    with pytest.raises(ValueError, match=r"qkv has shape \[3, 16\].* = 6"):
        foveal.split_qkv(qkv, heads=4, kv_heads=1)

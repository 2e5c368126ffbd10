"""Bad input raises an error that names the argument, and nothing is written."""

import numpy as np
import pytest
import torch

import foveal
from backends import CPU, HOST, on
from oracle import assert_same_bits, indices, operands, paged

# Each gives the arguments that spoil a good call of cached_attention, whose q is [2, 3, 4, 64].
BAD_ARGUMENTS = [
    (lambda q: {"q": q.tolist()}, TypeError, "q is a list; pass a torch tensor"),
    (lambda q: {"k": "keys"}, TypeError, "k is a str"),
    (lambda q: {"v": None}, ValueError, "v is "),
    (lambda q: {"q": q[0]}, ValueError, r"q has shape \[3, 4, 64\].*q_offsets"),
    (lambda q: {"q": q[None]}, ValueError, "q has shape .* at most 4 axes"),
    (lambda q: {"q": q[0, 0, 0, 0]}, ValueError, "q has shape"),
    (lambda q: {"q": q[:, :, :3]}, ValueError, "q has 3 heads and cache.k has 2"),
    (lambda q: {"q": q.to(torch.int16)}, TypeError, "q has dtype torch.int16; use float16"),
    (lambda q: {"k": q[:, :, :2].float()}, TypeError, "k has dtype float32.*bfloat16"),
    (lambda q: {"cache": (q, q)}, TypeError, "cache is a tuple; pass a foveal.KVCache"),
    (lambda q: {"rope": q}, TypeError, "rope is a Tensor; pass a foveal.Rope"),
    (lambda q: {"rope": foveal.Rope(torch.zeros(32, 33, 2))}, ValueError, "rope.table has shape"),
    (lambda q: {"cache": None}, TypeError, "cache is None"),
    (lambda q: {"dropout": None}, TypeError, "dropout"),
    (lambda q: {"alibi": q.new_ones(4)}, TypeError, "alibi is a Tensor; pass a foveal.Alibi"),
    (lambda q: {"tree": foveal.Tree(None)}, TypeError, "tree.words is None"),
    (
        lambda q: {"bit_mask": foveal.BitMask(q, layout="columns")},
        ValueError,
        "bit_mask.layout is 'columns'; use 'rows' or",
    ),
    (lambda q: {"bit_mask": foveal.BitMask(q.new_ones(3, 1).long())}, TypeError, "bit_mask.words .* must be int32"),
    (lambda q: {"qkv_bias": q.new_ones(512)}, TypeError, "qkv_bias is a Tensor; pass three biases"),
    (lambda q: {"chunk": 2.5}, TypeError, "chunk is 2.5; pass a 64-bit integer"),
    (lambda q: {"causal": "left"}, ValueError, "causal is 'left'; use True"),
    (lambda q: {"window": 0}, ValueError, "window is 0; .* at least 1"),
    (lambda q: {"window": (-1, 0)}, ValueError, "window.left is -1"),
    (lambda q: {"window": 2.5}, TypeError, "window is 2.5; pass a number of keys"),
    (lambda q: {"window": True}, TypeError, "window is True"),
    (lambda q: {"window": (1, 2, 3)}, TypeError, r"window is \(1, 2, 3\)"),
    (lambda q: {"window": (1, "far")}, TypeError, "window.right is 'far'"),
    (lambda q: {"scale": "big"}, TypeError, "scale is 'big'; pass a number"),
    (lambda q: {"scale": float("nan")}, ValueError, "scale is nan"),
    (lambda q: {"softcap": -1}, ValueError, "softcap is -1"),
    (lambda q: {"max_kv_len": 2**70}, TypeError, "max_kv_len is 1180.*64-bit integer"),
    (lambda q: {"mask": q.new_ones(2, 32).bool()}, ValueError, r"mask has shape \[2, 32\]"),
    (lambda q: {"mask": q.new_ones(32).long()}, TypeError, "mask has dtype int64"),
    (lambda q: {"sinks": q.new_ones(3)}, ValueError, r"sinks has shape \[3\]"),
    (lambda q: {"q_lengths": [3, 3]}, TypeError, "q_lengths is a list"),
    (lambda q: {"q_lengths": q.new_ones(2)}, TypeError, "q_lengths has dtype bfloat16"),
    (lambda q: {"out": q}, ValueError, "out .* q"),
    (lambda q: {"q": q[:, 1:], "k": None, "v": None, "out": q[:, :2]}, ValueError, "out overlaps q"),
    (lambda q: {"out": q[:, :2].clone()}, ValueError, r"out has shape \[2, 2, 4, 64\]"),
    (lambda q: {"return_lse": True}, TypeError, r"out is a Tensor; .* pair \(out, lse\)"),
]


@pytest.mark.parametrize(("spoil", "error", "message"), BAD_ARGUMENTS, ids=[row[2] for row in BAD_ARGUMENTS])
def test_a_bad_argument_is_refused_before_any_write(backend, spoil, error, message):
    q, k, v = operands(backend, 3, 3, batch=2, heads=4)
    cache = paged(backend, *operands(backend, 1, 32, batch=2)[1:], [5, 20], page_size=16)
    out = torch.ones_like(q)
    written = [q, out, cache.k, cache.v]
    before = [x.clone() for x in written]
    with pytest.raises(error, match=message):
        foveal.cached_attention(**{"q": q, "k": k, "v": v, "cache": cache, "out": out} | spoil(q))
    for now, then in zip(written, before, strict=True):
        assert_same_bits(now, then)


@on(HOST)
@pytest.mark.parametrize("length", [2**32 + 1, 1 - 2**32])
@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_an_int64_length_does_not_wrap_around(backend, length, convert):
    q, k, v = map(convert, operands(backend, 1, 4, dtype=torch.float32))
    with pytest.raises(ValueError, match=r"cache\.lengths\[0\]"):
        foveal.cached_attention(q, None, None, foveal.KVCache(k, v, convert([length])))


@on(HOST)
@pytest.mark.parametrize("huge", [2**31, 2**32 + 1, 2**63 - 1])
@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_an_int64_keeps_its_sign_where_a_negative_value_has_a_meaning(backend, huge, convert):
    q, k, v = map(convert, operands(backend, 400, 400, dtype=torch.float32))

    def attend(**options):
        return torch.as_tensor(foveal.attention(q, k, v, **options))

    first_key = attend(key_list=foveal.KeyList(convert([0])))
    assert_same_bits(attend(key_list=foveal.KeyList(convert([0, -huge - 1]))), first_key)
    with pytest.raises(ValueError, match=r"key_list\.indices"):
        attend(key_list=foveal.KeyList(convert([0, huge])))
    all_exact = attend(sparsity=foveal.Sol(keep=[(0, None)]))
    for keep in [(0, huge)], [(-huge - 1, 400)]:
        assert_same_bits(attend(sparsity=foveal.Sol(keep=keep)), all_exact)
        assert_same_bits(attend(sparsity=foveal.Sol(keep=convert(keep))), all_exact)


@on(HOST)
def test_a_bad_page_in_a_later_sequence_stops_the_whole_append(backend):
    q, k, v = operands(backend, 1, 1, batch=2)
    cache = paged(backend, *operands(backend, 1, 32, batch=2)[1:], [5, 20], page_size=16)
    cache.page_table[1, 0] = 4
    before = cache.k.clone()
    with pytest.raises(ValueError, match=r"cache\.page_table\[1, 0\] is 4"):
        foveal.cached_attention(q, k, v, cache)
    assert_same_bits(cache.k, before)


def test_read_only_arrays_are_not_written():
    q = np.ones((1, 1, 1, 8), np.float32)
    frozen = np.zeros_like(q)
    frozen.flags.writeable = False
    cache = foveal.KVCache(frozen, frozen, np.array([0]))
    with pytest.raises(ValueError, match="out is read-only"):
        foveal.attention(q, q, q, out=frozen)
    with pytest.raises(ValueError, match=r"cache\.k is read-only"):
        foveal.cached_attention(q, q, q, cache)
    assert not frozen.any()
    assert not foveal.cached_attention(q, None, None, cache).any()


@on(CPU)
def test_only_the_reference_takes_float64(backend):
    q, k, v = operands(backend, 1, 4, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"q has dtype float64.*reference"):
        foveal.attention(q, k, v)
    with foveal.use_backend("reference"):
        assert foveal.attention(q, k, v).dtype == torch.float64


@on(CPU)
def test_a_backend_must_exist_and_fit_the_tensors(backend):
    with pytest.raises(ValueError, match=r"backend is 'gpu'; use one of .*'cuda-hopper'"), foveal.use_backend("gpu"):
        pass
    with foveal.use_backend("cuda-portable"), pytest.raises(ValueError, match="the tensors are on"):
        foveal.attention(*operands(backend, 1, 4))


@on(CPU)
def test_merge_needs_an_lse_for_each_part(backend):
    out, lse = foveal.attention(*operands(backend, 1, 4), return_lse=True)
    with pytest.raises(ValueError, match="outs has 2 parts and lses has 1"):
        foveal.merge([out, out], [lse])
    with pytest.raises(ValueError, match="outs has 0 parts"):
        foveal.merge([], [])
    with pytest.raises(TypeError, match="lse has dtype int32"):
        foveal.merge([out], [indices(backend, [[[0], [0]]])])

"""flash_attn's functions, against the formulas of its documentation."""

import inspect
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from backends import CPU, GPU, on
from foveal import flash_attn
from foveal.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from oracle import assert_accurate, assert_same_bits, indices, normal, operands, paged, plain_attention

pytestmark = on(CPU + GPU[1:])
FP8 = torch.float8_e4m3fn


def bias(q, k, causal=False, window_size=(-1, -1), alibi_slopes=None):
    after = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((left >= 0) & (after < -left)) | ((right >= 0) & (after > right))
    slopes = torch.zeros(1) if alibi_slopes is None else alibi_slopes.cpu()
    return (-slopes[..., None, None] * after.abs()).masked_fill(hidden, -math.inf).to(q.device)


def assert_near(out, expected, limit):
    assert out.shape == expected.shape
    assert (out.double() - expected).norm() < limit * expected.norm()


def test_positional_arguments_are_those_of_flash_attn(backend):
    options = "softmax_scale causal window_size softcap"
    tail = f"dropout_p {options} alibi_slopes deterministic return_attn_probs"
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        "func": f"q k v {tail}",
        "qkvpacked_func": f"qkv {tail}",
        "kvpacked_func": f"q kv {tail}",
        "varlen_func": f"q k v {lengths} {tail} block_table",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {tail}",
        "varlen_kvpacked_func": f"q kv {lengths} {tail}",
        "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        f"block_table {options} rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    }
    for name, arguments in expected.items():
        assert inspect.getfullargspec(getattr(flash_attn, f"flash_attn_{name}")).args == arguments.split()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window_size", [(-1, -1), (3, 2), (-1, 1), (0, -1)])
def test_masks_and_scores(backend, causal, window_size):
    q, k, v = operands(backend, 5, 9, batch=2, heads=4)
    slopes = torch.rand(2, 4, device=backend.device)
    out = flash_attn_func(q, k, v, 0.0, 0.2, causal, window_size, 3.0, slopes, True)
    assert_accurate(out, q, k, v, scale=0.2, softcap=3.0, mask=bias(q, k, causal, window_size, slopes))


def test_a_row_with_no_key_is_zero_and_its_lse_is_positive(backend):
    q, k, v = operands(backend, 5, 2)
    out, lse, probabilities = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert not out[:, :3].any()
    assert (lse[..., :3] == math.inf).all()
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / 8 + bias(q, k, causal=True)
    torch.testing.assert_close(lse[..., 3:], scores.logsumexp(-1)[..., 3:], atol=1e-3, rtol=0)
    assert probabilities.numel() == 0


def test_packed_forms(backend):
    qkv = normal(backend, 1, 7, 3, 2, 64)
    q, k, v = qkv.unbind(2)
    offsets, options = indices(backend, [0, 3, 7]), (0.0, 0.3, True, (2, 0), 4.0)
    expected = flash_attn_func(q, k, v, *options)
    assert_same_bits(flash_attn.flash_attn_qkvpacked_func(qkv, *options), expected)
    assert_same_bits(flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options), expected)
    lengths = offsets, offsets, 4, 4
    expected = flash_attn_varlen_func(q[0], k[0], v[0], *lengths, *options)
    assert_same_bits(flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 4, *options), expected)
    assert_same_bits(flash_attn.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], *lengths, *options), expected)


@pytest.mark.parametrize("table", [None, "block_table", "page_table"])
@pytest.mark.parametrize("eight_bit", [False, True])
def test_varlen(backend, table, eight_bit):
    q, k, v = operands(backend, 4, 20, batch=2, heads=4)
    descales = {}
    if eight_bit:
        descales = {f"{half}_descale": torch.rand(2, 2, device=backend.device) + 0.3 for half in "qkv"}
        q, k, v = (x.to(FP8).to(x.dtype) for x in (q, k, v))
    cache = paged(backend, k, v, [9, 20], page_size=16)
    pools = (cache.k, cache.v) if table else (torch.cat([x[0, :9], x[1]]) for x in (k, v))
    packed = [x.to(FP8) if eight_bit else x for x in (torch.cat([q[0], q[1, :3]]), *pools)]
    lengths = indices(backend, [0, 4, 7]), indices(backend, [0, 9, 29]), 4, torch.tensor(20)
    pages = {table: cache.page_table} if table else {}
    out, lse, _ = flash_attn_varlen_func(*packed, *lengths, causal=True, return_attn_probs=True, **pages, **descales)
    assert (out.dtype, lse.shape) == (torch.bfloat16, (4, 7))

    q, k, v = (descaled(x, descales.get(f"{half}_descale")) for x, half in zip((q, k, v), "qkv", strict=True))
    first = plain_attention(q[:1], k[:1, :9], v[:1, :9], causal=True)
    second = plain_attention(q[1:, :3], k[1:], v[1:], causal=True)
    assert_near(out, torch.cat([first[0], second[0]]), 0.06 if eight_bit else 0.01)


def descaled(x, descale):
    return (
        x.double() if descale is None else x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
    )


def rotated(x, angles, interleaved):
    pairs = angles.shape[-1]
    a, b = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    cos, sin, out = angles.cos()[:, None], angles.sin()[:, None], x.clone()
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out


@pytest.mark.parametrize(
    ("tokens", "new", "mask", "interleaved"),
    [(1, 1, {}, True), (3, 3, {"causal": True}, False), (3, 3, {}, True), (3, 2, {"window_size": (6, 1)}, False)],
)
def test_kvcache_rotates_appends_and_attends(backend, tokens, new, mask, interleaved):
    q, k, v = operands(backend, tokens, new, batch=2, heads=4)
    _, k_cache, v_cache = operands(backend, 1, 24, batch=3)
    angles = torch.rand(24, 16, device=backend.device) * 6
    lengths, rows, pads = [11, 20], [2, 0], [0, 5]
    keys, values = k_cache.clone(), v_cache.clone()
    arguments = (angles.cos(), angles.sin(), *(indices(backend, x) for x in (lengths, rows, pads)))
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *arguments, rotary_interleaved=interleaved, **mask)

    for b, (length, row, pad) in enumerate(zip(lengths, rows, pads, strict=True)):
        keys[row, length : length + new] = rotated(k[b], angles[length : length + new], interleaved)
        values[row, length : length + new] = v[b]
        query = rotated(q[b], angles[length : length + (tokens if mask else 1)], interleaved)[None]
        seen = [x[row, None, pad : length + new] for x in (keys, values)]
        assert_accurate(out[b, None], query, *seen, mask=bias(query, seen[0], **mask))
    torch.testing.assert_close(k_cache, keys)
    assert_same_bits(v_cache, values)


def test_kvcache_lengths_and_tables(backend):
    q, k, v = operands(backend, 2, 32, batch=3)
    assert_accurate(flash_attn_with_kvcache(q, k, v), q, k, v)
    out = flash_attn_with_kvcache(q[:2], k, v, cache_seqlens=7, num_splits=1)
    assert_accurate(out, q[:2], k[:2, :7], v[:2, :7])
    cache, rows = paged(backend, k, v, [32] * 3, page_size=16), indices(backend, [2, 0, 1])
    out, lse = flash_attn_with_kvcache(
        q, cache.k, cache.v, cache_batch_idx=rows, page_table=cache.page_table, return_softmax_lse=True
    )
    assert_accurate(out, q, k[rows], v[rows])
    assert lse.shape == (3, 2, 2)


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
def test_descales(backend, dtype):
    q, k, v = (x.to(FP8) for x in operands(backend, 1, 12, batch=2, heads=4))
    descales = {f"{half}_descale": torch.rand(2, 2, device=backend.device) + 0.3 for half in "qkv"}
    meant = [descaled(x, descale) for x, descale in zip((q, k, v), descales.values(), strict=True)]
    assert_near(flash_attn_func(q, k, v, **descales), plain_attention(*meant), 0.06)

    new = [x[:, -1:].to(dtype) for x in ((q, k, v) if dtype == FP8 else meant)]
    if dtype != FP8:
        del descales["q_descale"]
    pools = k.clone(), v.clone()
    for pool in pools:
        pool.view(torch.uint8)[:, -1] = 0
    out = flash_attn_with_kvcache(new[0], *pools, *new[1:], cache_seqlens=11, **descales)
    assert_near(out, plain_attention(*meant), 0.01)
    assert_same_bits(torch.stack(pools), torch.stack([k, v]))


class Kernels(TorchDispatchMode):
    """The names of the ops that are more than a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, _, args=(), keywords=None):
        self.names += [] if op.is_view else [op.namespace]
        return op(*args, **keywords or {})


@pytest.mark.parametrize("shape", [(1,), (2,)], ids=["one-value", "by-head"])
def test_expanded_descales_and_rope_tables_are_read_where_they_lie(backend, shape):
    q, k, v = operands(backend, 1, 12, batch=2, heads=4)
    k_scale, v_scale = torch.rand(2, *shape, device=backend.device) + 0.3
    cos, sin = torch.randn(2, 12, q.shape[-1], device=backend.device).to(q.dtype)[..., : q.shape[-1] // 2]
    new, lengths = (k[:, -1:], v[:, -1:]), indices(backend, [11, 7])
    pools, expected_pools = (torch.stack([k, v]).to(FP8) for _ in range(2))
    descales = {"k_descale": k_scale.expand(2, 2), "v_descale": v_scale.expand(2, 2)}
    with Kernels() as kernels:
        out = flash_attn_with_kvcache(q, *pools, *new, cos, sin, lengths, **descales)
    assert kernels.names == ["foveal"]

    cache = foveal.KVCache(*expected_pools, lengths, k_scale=k_scale, v_scale=v_scale)
    rope = foveal.Rope(torch.stack([cos, sin], -1).float(), style="gptj")
    assert_same_bits(out, foveal.cached_attention(q, *new, cache, causal=False, rope=rope))
    assert_same_bits(pools, expected_pools)


def test_descales_of_inputs_are_read_where_they_lie(backend):
    q, k, v = (x.to(FP8) for x in operands(backend, 3, 12, batch=2, heads=4))
    descale = torch.rand(2, 2, device=backend.device) + 0.3
    with Kernels() as kernels:
        out = flash_attn_func(q, k, v, q_descale=descale)
    assert kernels.names == ["foveal"]
    assert_same_bits(out, foveal.attention(q, k, v, qkv_scales=(descale.repeat_interleave(2, 1), None, None)))


def test_refusals_name_the_argument(backend):
    q, k, v = operands(backend, 2, 2)
    table, ones, before = indices(backend, [[0]]), torch.ones(1, 2, device=backend.device), k.clone()
    refusals = {
        "dropout_p is 0.1; Foveal is for inference": lambda: flash_attn_func(q, k, v, 0.1),
        "dropout_p is 0.2": lambda: flash_attn_varlen_func(q, k, v, table, table, 2, 2, 0.2),
        "window_size is 3": lambda: flash_attn_func(q, k, v, window_size=3),
        "k_descale is given": lambda: flash_attn_with_kvcache(q, k, v, k_descale=ones),
        "v_descale has shape": lambda: flash_attn_func(q.to(FP8), k.to(FP8), v.to(FP8), v_descale=ones[0]),
        "qkv has shape": lambda: flash_attn.flash_attn_qkvpacked_func(q),
        "both given": lambda: flash_attn_with_kvcache(q, k, v, block_table=table, page_table=table),
        "cache_seqlens is None": lambda: flash_attn_with_kvcache(q, k, v, q, q),
        "k is None": lambda: flash_attn_with_kvcache(q, k, v, None, None, ones, ones),
        "rotary_sin": lambda: flash_attn_with_kvcache(q, k, v, q, q, ones, None, 0),
        "scale is": lambda: flash_attn_with_kvcache(q, k, v, q, q, ones.T, ones.T, 0, softmax_scale=1e99),
        "qv": lambda: flash_attn_with_kvcache(q, k, v, qv=q),
    }
    for message, call in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert_same_bits(k, before)


def test_a_bad_length_is_reported(backend):
    q, k, v = operands(backend, 1, 8)
    if backend.reports_faults:
        status = foveal.status(backend.device).zero_()
        assert flash_attn_with_kvcache(q, k, v, cache_seqlens=9).isnan().all()
        assert status.item() == 1
        status.zero_()
    else:
        with pytest.raises(ValueError, match="lengths"):
            flash_attn_with_kvcache(q, k, v, cache_seqlens=9)


def test_it_compiles_without_a_graph_break(backend):
    def step(k_cache, v_cache):
        return flash_attn_func(q, k, v, causal=True), flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, cos, 5)

    q, k, v = operands(backend, 1, 1)
    cos, pools = normal(backend, 8, 32), operands(backend, 1, 8)[1:]
    twins = [pool.clone() for pool in pools]
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(*pools)
    for result, expected in zip((*results, *pools), (*step(*twins), *twins), strict=True):
        assert_same_bits(result, expected)

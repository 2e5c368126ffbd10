"""Sol-Attn against the contract's rule, written here in plain PyTorch."""

import math

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, HOST, on
from foveal import Sol
from oracle import assert_accurate, assert_same_bits, indices, normal, operands

ALL = HOST + EMULATED[1:] + GPU


def plain_sol(q, k, v, tau=1.0, keep=(), is_token=None, scale=None):
    """One sequence, [S, heads, channels]. Returns the output, the LSE and the share of exact blocks."""
    scale, group = scale or q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    q, k, v = (
        x.double().cpu().transpose(0, 1) for x in (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))
    )
    q_block, k_block = torch.arange(q.shape[1]) // 64, torch.arange(k.shape[1]) // 64
    is_token = torch.ones(k.shape[1], dtype=torch.bool) if is_token is None else is_token.cpu()
    q_members, members = (torch.nn.functional.one_hot(x).T.double() for x in (q_block, k_block))
    members *= is_token
    sizes = members.sum(1)
    c, mean_keys = q_members @ q / q_members.sum(1)[:, None], members @ k / sizes.clamp(min=1)[:, None]
    var, m = torch.var_mean(mean_keys[:, sizes > 0], 1, correction=0, keepdim=True)

    spread = (c.square() * var).sum(-1, keepdim=True) * scale**2 + 1e-6 * math.log(2) ** 2
    exact = scale * c @ (mean_keys - m).mT > tau * spread.sqrt()
    exact |= (torch.arange(len(q_members))[:, None] - torch.arange(len(members))).abs() <= 1
    for begin, end in keep:
        blocks = k_block[begin:end].unique()
        exact[:, blocks], exact[:, :, blocks] = True, True

    weights = (scale * q @ k.mT).exp() * exact[:, q_block][..., k_block] * is_token
    pooled = (scale * q @ mean_keys.mT).exp() * ~exact[:, q_block]
    total = weights.sum(-1) + pooled @ sizes
    out = (weights @ v + pooled @ (members @ v)) / total[..., None]
    return out.transpose(0, 1), total.log(), float(exact.double().mean())


def assert_follows_the_rule(out, lse, *qkv, **options):
    expected, expected_lse, share = plain_sol(*qkv, **options)
    assert 0 < share < 0.9
    tolerance = max(2 * torch.finfo(out.dtype).eps, 1e-5)
    assert ((out.cpu() - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
    torch.testing.assert_close(lse.cpu().double(), expected_lse, rtol=0, atol=tolerance)


@on(ALL)
@pytest.mark.parametrize(
    ("dtype", "tokens", "sizes"),
    [
        (torch.bfloat16, 700, {"dim": 128}),
        (torch.float16, 580, {"heads": 4, "dim": 37, "v_dim": 50}),
        (torch.float32, 2200, {"heads": 1, "kv_heads": 1, "dim": 16}),
    ],
    ids=["bfloat16", "grouped and unaligned", "float32"],
)
def test_it_follows_the_rule(backend, dtype, tokens, sizes):
    q, k, v = operands(backend, tokens, tokens, dtype=dtype, **sizes)
    k += 3  # which no choice may depend on
    out, lse = foveal.attention(q, k, v, sparsity=Sol(0.5), return_lse=True)
    assert_follows_the_rule(out[0], lse[0], q[0], k[0], v[0], tau=0.5)


@on(ALL)
def test_ranges_stay_exact_and_padding_counts_for_nothing(backend):
    q, k, v = operands(backend, 900, 900, batch=2, heads=1, kv_heads=1)
    is_token = torch.rand(2, 900).to(backend.device) < 0.8
    is_token[1, 380:600] = False  # whole blocks
    k[~is_token], v[~is_token] = 30, 1000
    keep = [(0, 20), (-70, None), (300, 300)]
    out, lse = foveal.attention(q, k, v, mask=is_token[:, None, None], sparsity=Sol(keep=keep), return_lse=True)
    k[~is_token] = 0
    for b in range(2):
        assert_follows_the_rule(out[b], lse[b], q[b], k[b], v[b], keep=keep, is_token=is_token[b])
    assert_accurate(out[:, :20], q[:, :20], k, v, mask=is_token[:, None, None])


@on(ALL)
def test_packed_sequences_have_their_own_blocks_and_bits(backend):
    q, k, v = (x[0] for x in operands(backend, 1200, 1200, heads=1, kv_heads=1))
    keep = indices(backend, [[[0, 0]], [[0, 9]], [[100, 130]]])
    options = {"batch_invariant": True, "return_lse": True}
    out, lse = foveal.attention(
        q, k, v, q_offsets=indices(backend, [0, 530, 530, 1200]), sparsity=Sol(keep=keep), **options
    )
    for rows, ranges in (slice(530), []), (slice(530, None), [(100, 130)]):
        assert_follows_the_rule(out[rows], lse[:, rows], q[rows], k[rows], v[rows], keep=ranges)
        alone, _ = foveal.attention(*(x[None, rows] for x in (q, k, v)), sparsity=Sol(keep=ranges), **options)
        assert_same_bits(out[rows], alone[0])


@on(CPU + EMULATED[1:] + GPU)
def test_it_routes_the_transformed_tokens(backend):
    q, k, v = operands(backend, 500, 500, heads=1, kv_heads=1, dim=32, dtype=torch.float32)
    rope = foveal.Rope.from_config({"head_dim": 32, "rope_theta": 1e4}, positions=500)
    weights = 1 + normal(backend, 2, 32, dtype=torch.float32) / 4
    with foveal.cross_check():
        out = foveal.attention(
            q, k, v, rope=rope, qk_norm=foveal.QKNorm(*weights), sinks=weights[0, :1], sparsity=Sol()
        )
    assert out.isfinite().all()


@on(ALL)
def test_it_is_exact_where_nothing_is_lost(backend):
    q, k, v = operands(backend, 400, 400, heads=1, kv_heads=1)
    assert_accurate(foveal.attention(q, k, v, sparsity=Sol(-1e6)), q, k, v)
    k = k[:, ::64].repeat_interleave(64, 1)[:, :400]  # so that each block's mean is every key of it
    assert_accurate(foveal.attention(q, k, v, sparsity=Sol(1e6)), q, k, v)


@on(CPU)
def test_a_tau_of_one_keeps_about_a_sixth_and_explain_tells(backend):
    q, k, v = operands(backend, 4096, 4096, heads=1, kv_heads=1)
    assert 0.16 < plain_sol(q[0], k[0], v[0])[2] < 0.23  # with the three blocks of the diagonal
    assert "approximate" in foveal.explain(q, k, v, sparsity=Sol())
    assert "approximate" not in foveal.explain(q, k, v)
    compiled = torch.compile(lambda sol: foveal.attention(q, k, v, sparsity=sol), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(Sol(keep=[(0, 9)])), foveal.attention(q, k, v, sparsity=Sol(keep=[(0, 9)])))


@on(CPU)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": True}, "beside causal"),
        ({"window": (3, None)}, "beside window"),
        ({"softcap": 5.0}, "beside softcap"),
        ({"alibi": foveal.Alibi(torch.ones(2))}, "beside alibi"),
        ({"key_list": foveal.KeyList(torch.tensor([0]))}, "beside key_list"),
        ({"mask": torch.ones(8, 8, dtype=torch.bool)}, "only key padding"),
        ({"mask": torch.zeros(8)}, "only key padding"),
        ({"sparsity": Sol(math.nan)}, "must be finite"),
        ({"sparsity": Sol(keep=torch.tensor([1, 2, 3]))}, "sparsity.keep has shape"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(backend, options, message):
    with pytest.raises(ValueError, match=message):
        foveal.attention(*operands(backend, 8, 8), **{"sparsity": Sol()} | options)


@pytest.mark.parametrize("arguments", [{"tau": None}, {"tau": "1"}, {"keep": (0, 9)}, {"keep": [(0.5, 9)]}], ids=str)
def test_a_wrong_type_is_refused(arguments):
    with pytest.raises(TypeError):
        Sol(**arguments)


@on(EMULATED[1:] + GPU[1:])
@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
def test_8_bits_round_the_pooled_keys_too(backend, is_packed):
    q, k, v = operands(backend, 700, 700, batch=2, heads=2, kv_heads=1, dim=128)
    v += normal(backend, 2, 11, 1, 128).repeat_interleave(64, 1)[:, :700]  # so that the pooled values count
    is_token = torch.arange(700) < torch.tensor([[700], [330]])
    options = {"sparsity": Sol(0.5), "precision": "int8"}
    if is_packed:
        given = [x[is_token] for x in (q, k, v)]
        options["q_offsets"] = indices(backend, [0, 700, 1030])
    else:
        given, options["mask"] = [q, k, v], is_token[:, None, None].to(backend.device)
    assert "INT8 QK" in foveal.explain(*given, **options)
    outs = foveal.attention(*given, **options)
    for b, out in enumerate(outs.split([700, 330]) if is_packed else outs):
        expected, _, share = plain_sol(*(x[b, : len(out)] for x in (q, k, v)), 0.5, is_token=is_token[b, : len(out)])
        assert share < 0.7
        assert (out.cpu() - expected).norm() < 0.04 * expected.norm()

"""Attention in plain torch, and the inputs and assertions that the tests share."""

import math

import torch

import foveal


def normal(backend, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(backend.device, dtype)


def operands(backend, q_len, kv_len, *, batch=1, heads=2, kv_heads=2, dim=64, v_dim=None, dtype=torch.bfloat16):
    return (
        normal(backend, batch, q_len, heads, dim, dtype=dtype),
        normal(backend, batch, kv_len, kv_heads, dim, dtype=dtype),
        normal(backend, batch, kv_len, kv_heads, v_dim or dim, dtype=dtype),
    )


def ramp(backend, q_len, kv_len, **sizes):
    """Q is zero and V[j] is j, so a row's output is the mean index of the keys that it sees."""
    q, k, v = operands(backend, q_len, kv_len, **sizes)
    return q.zero_(), k, v.copy_(torch.arange(kv_len)[:, None, None])


def indices(backend, values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def paged(backend, k, v, lengths, page_size):
    """A cache that holds k and v in shuffled pages. The rest of a last page is NaN."""
    batch, width = k.shape[0], math.ceil(k.shape[1] / page_size)
    table = torch.randperm(batch * width, dtype=torch.int32).view(batch, width).to(backend.device)

    def pool(tokens):
        padded = tokens.new_full((batch, width * page_size, *tokens.shape[2:]), torch.nan)
        padded[:, : tokens.shape[1]] = tokens
        pages = tokens.new_empty((batch * width, page_size, *tokens.shape[2:]))
        pages[table] = padded.unflatten(1, (width, page_size))
        return pages

    return foveal.KVCache(pool(k), pool(v), indices(backend, lengths), page_table=table)


def plain_attention(q, k, v, *, causal=False, mask=None, scale=None, softcap=None):
    """[B, S, H, D] attention in q's dtype, with a float32 softmax at least. `causal` is bottom-right."""
    group = q.shape[2] // k.shape[2]
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (-1, group)), k).flatten(1, 2)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1).nan_to_num(0).to(q.dtype)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, (-1, group)), v).flatten(2, 3)


def assert_accurate(out, q, k, v, **options):
    """The contract: at most twice the error of plain torch in the same dtype, plus that dtype's epsilon."""
    exact = plain_attention(q.double(), k.double(), v.double(), **options)
    assert out.shape == exact.shape
    assert out.dtype == q.dtype
    error, plain_error = ((x.double() - exact).norm().item() for x in (out, plain_attention(q, k, v, **options)))
    assert error <= 2 * plain_error + torch.finfo(q.dtype).eps * exact.norm().item()


def assert_all(values, expected):
    """Every value is `expected`, a number or one number for each token of [B, S, H, D], within a rounding."""
    expected = torch.tensor(expected, dtype=torch.float64)
    expected = expected[:, None, None] if expected.ndim else expected
    tolerance = max(torch.finfo(values.dtype).eps, 1e-6)
    torch.testing.assert_close(values.cpu().double(), expected.expand(values.shape), rtol=tolerance, atol=0)


def assert_same_bits(first, second):
    assert first.shape == second.shape
    assert torch.equal(*(x.contiguous().view(torch.uint8) for x in (first, second)))

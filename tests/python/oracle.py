"""The inputs and assertions that the tests share."""

import math

import torch

import foveal
from foveal._tools.oracle import allowed_error, attend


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


def plain_attention(q, k, v, *, causal=False, mask=None, **options):
    """The torch oracle's result. `causal` is bottom-right."""
    if not causal:
        return attend(q, k, v, mask, **options).out
    band = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return attend(q, k, v, mask, band, **options).out


def assert_accurate(out, q, k, v, **options):
    """Holds `out` to the contract's accuracy rule."""
    exact = plain_attention(q.double(), k.double(), v.double(), **options)
    assert out.shape == exact.shape
    assert out.dtype == q.dtype
    assert (out.double() - exact).norm().item() <= allowed_error(plain_attention(q, k, v, **options), exact)


def assert_all(values, expected):
    """Every value is `expected`, a number or one number for each token of [B, S, H, D], within a rounding."""
    expected = torch.tensor(expected, dtype=torch.float64)
    expected = expected[:, None, None] if expected.ndim else expected
    tolerance = max(torch.finfo(values.dtype).eps, 1e-6)
    torch.testing.assert_close(values.cpu().double(), expected.expand(values.shape), rtol=tolerance, atol=0)


def assert_same_bits(first, second):
    assert first.shape == second.shape
    assert torch.equal(*(x.contiguous().view(torch.uint8) for x in (first, second)))

"""Scores that jump, fall and climb through the whole range of the exponent, in every kernel, dtype and cache format."""

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU
from oracle import assert_accurate, indices, operands

FP16, BF16, FP32, E4M3, INT8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8
DECODE, PREFILL, DIM, LEVELS = 1, 64, 64, 4

# In nats: around the lag of the row max, the range of float16, and the last octaves of a float32 sum.
SOME_STEPS = [5.5, 7.25, 11.125, 24, 62.375, 82, 83.875, 84.5, 85.25, 87.5, 88.75, 200]
KEYS_OF_LEVELS = {"jump": (128, 128), "outlier": (131, 1), "climb": (128, 128, 128, 128), "split": (640, 1408)}


def staircase(device, dtype, steps, counts, q_len):
    """Sequence b has counts[n] keys that score n * steps[b], exactly. Channel n of V marks those, and the rest is 1."""
    level = torch.repeat_interleave(torch.tensor(counts)).to(device)
    q = torch.zeros(len(steps), 1, 1, DIM, device=device)
    q[:, 0, 0, 0], q[:, 0, 0, 1] = steps.trunc(), steps.frac()
    k, v = torch.zeros(1, len(level), 1, DIM, device=device), torch.ones(1, len(level), 1, DIM, device=device)
    k[0, :, 0, :2] = level[:, None]
    v[0, :, 0, :LEVELS] = torch.nn.functional.one_hot(level, LEVELS)
    return q.to(dtype).repeat(1, q_len, 1, 1), k.to(dtype), v.to(dtype)


def check_staircase(backend, dtype, stored, q_len, counts, steps, sink=None, **options):
    """Every level's share is right to a few roundings, however small, until the dtype could not hold its weights."""
    steps = steps.to(backend.device, FP32)
    q, k, v = staircase(backend.device, dtype, steps, counts, q_len)
    batch, keys = len(steps), k.shape[1]
    options |= {"scale": 1, "causal": False, "return_lse": True}
    if sink is not None:
        options["sinks"] = torch.full((1,), float(sink), device=backend.device)
    if stored is None:
        out, lse = foveal.attention(q, k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1), **options)
    else:
        pages = (x.to(stored).view(-1, 4 if keys % 16 else 16, 1, DIM) for x in (k, v))
        scales = {"k_scale": 1, "v_scale": 1} if stored.itemsize == 1 else {}
        cache = foveal.KVCache(*pages, indices(backend, [keys] * batch), **scales)
        cache.page_table = indices(backend, range(len(cache.k))).expand(batch, -1)
        out, lse = foveal.cached_attention(q, None, None, cache, **options)

    logits = (
        steps.double()[:, None] * torch.arange(len(counts)).to(steps) + torch.tensor(counts).to(steps).double().log()
    )
    exact_lse = logits.logsumexp(1) if sink is None else logits.logsumexp(1).logaddexp(logits.new_tensor(sink))
    shares = (logits - exact_lse[:, None]).exp()
    exact = torch.cat([shares, shares.sum(1, keepdim=True)], 1)[:, None].expand(-1, q_len, -1)
    got = out[:, :, 0, [*range(len(counts)), DIM - 1]].double()
    if "precision" in options:
        rtol, atol = 2**-4, 2**-10
    else:
        rtol, atol = max(2 * torch.finfo(dtype).eps, 1e-4), keys * (2**-24 if dtype == FP16 else 2**-100)
    torch.testing.assert_close(got, exact, rtol=rtol, atol=atol)
    torch.testing.assert_close(lse[:, 0].double(), exact_lse[:, None].expand(-1, q_len), rtol=1e-6, atol=rtol)


def on_formats(formats):
    cases = [
        pytest.param(
            *each.values, dtype, stored, id=f"{each.id}-{dtype}-{stored}".replace("torch.", ""), marks=each.marks
        )
        for each in CPU + GPU + EMULATED
        for dtype, stored in formats
    ]
    return pytest.mark.parametrize(("backend", "dtype", "stored"), cases, indirect=["backend"])


def steps_for(backend):
    if backend.emulated:
        return torch.tensor([*SOME_STEPS, -11.125, -24, -88.75])
    return torch.arange(-200, 200.01, 1 / 64 if backend.device == "cuda" else 5 / 8)


DENSE = [(FP16, None), (BF16, None), (FP32, None)]


@on_formats([*DENSE, (FP16, FP16), (FP16, E4M3), (BF16, E4M3), (BF16, INT8), (FP32, INT8)])
@pytest.mark.parametrize("q_len", [DECODE, PREFILL])
def test_scores_in_steps(backend, dtype, stored, q_len):
    for shape in "jump", "outlier", "climb":
        for steps in steps_for(backend).split(2048):  # few enough that Hopper's kernel takes an 8-bit cache
            check_staircase(backend, dtype, stored, q_len, KEYS_OF_LEVELS[shape], steps)


@on_formats(DENSE[:2])
@pytest.mark.parametrize("q_len", [DECODE, PREFILL])
def test_a_jump_in_keys_that_are_split(backend, dtype, stored, q_len):
    for step in [84.5, -62.375] if backend.emulated else [*SOME_STEPS, *(-x for x in SOME_STEPS)]:
        check_staircase(backend, dtype, stored, q_len, KEYS_OF_LEVELS["split"], torch.tensor([step]))


@on_formats(DENSE[1:2])
def test_a_jump_under_a_sink(backend, dtype, stored):
    check_staircase(backend, dtype, stored, PREFILL, KEYS_OF_LEVELS["jump"], steps_for(backend), sink=100)


@on_formats(DENSE[1:2])
def test_a_jump_in_8_bit_products(backend, dtype, stored):
    steps = steps_for(backend).round().unique()
    check_staircase(backend, dtype, stored, 128, KEYS_OF_LEVELS["jump"], steps, precision="int8")


@on_formats(DENSE[:1])
@pytest.mark.parametrize("rule", ["alibi", "buckets", "window", "softcap", "mask"])
def test_a_jump_under_a_rule(backend, dtype, stored, rule):
    """These rules change no score here, but each has a way of its own to the softmax."""
    zeros = torch.zeros(1, 32, device=backend.device)
    options = {
        "alibi": {"alibi": foveal.Alibi(zeros[0, :1])},
        "buckets": {"relative_bias": foveal.RelativeBias(zeros, max_distance=32)},
        "window": {"window": (1000, None)},
        "softcap": {"softcap": 2.0**30},
        "mask": {"mask": zeros[0, :1] == 0},
    }[rule]
    check_staircase(backend, dtype, stored, PREFILL, KEYS_OF_LEVELS["jump"], steps_for(backend), **options)


@on_formats(DENSE[:1])
def test_a_jump_on_the_way_back_from_the_diagonal(backend, dtype, stored):
    """Causal ALiBi visits its tiles backwards."""
    steps = steps_for(backend).to(backend.device)
    q, k, v = staircase(backend.device, dtype, steps, (256, 256), PREFILL)
    k, v = (x.expand(len(steps), -1, -1, -1) for x in (k, v))
    out = foveal.attention(q, k, v, scale=-1, causal=True, alibi=foveal.Alibi(steps.new_zeros(1)))
    torch.testing.assert_close(out[..., -1], torch.ones_like(out[..., -1]), rtol=2**-9, atol=0)


@on_formats([(BF16, E4M3), (BF16, INT8)])
def test_the_highest_key_has_no_value(backend, dtype, stored):
    q, k, v = operands(backend, 1, 256, dtype=dtype)
    k, v = ((x * 4).to(stored).to(dtype) for x in (k, v))
    q[..., 0], k[..., 0], v[:, 77] = 3, 0, 0
    q[..., 1:] /= 4
    k[:, 77], k[:, 77, :, 0] = 0, 64
    cache = foveal.KVCache(k.to(stored), v.to(stored), indices(backend, [256]), k_scale=1, v_scale=1)
    assert_accurate(foveal.cached_attention(q, None, None, cache), q, k, v)

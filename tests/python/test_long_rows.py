"""The contract's accuracy holds however many keys a row adds up. V has a mean of 1, under which a drift shows."""

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, on
from oracle import assert_accurate, assert_same_bits, indices, plain_attention

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def long_operands(backend, q_len, kv_len, dtype, dim=64):
    sizes = (q_len, 0), (kv_len, 0), (kv_len, 1)
    return [torch.randn(1, n, 1, dim, device=backend.device).add_(mean).to(dtype) for n, mean in sizes]


def assert_accurate_with_scaled_weights(out, q, k, v):
    """As assert_accurate. But past 2^20 keys float16 weights underflow, and would excuse any error."""
    assert_accurate(out, q, k, v)
    exact = plain_attention(q.double(), k.double(), v.double())
    assert (out - exact).norm() <= max(torch.finfo(q.dtype).eps, 2e-6) * exact.norm()


@on(GPU)
def test_a_causal_prompt_of_a_million_tokens(backend, much_memory):
    q, k, v = long_operands(backend, 2**20, 2**20, torch.float16)
    out = foveal.attention(q, k, v, causal=True)
    with much_memory():
        assert_accurate(out[:, -16:], q[:, -16:], k, v, causal=True)


@on(GPU)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("q_len", [1, 80])
@pytest.mark.parametrize("invariant", [False, True])
def test_rows_that_no_split_shortens(backend, dtype, q_len, invariant, much_memory):
    """The batch fills the GPU, so that one CTA adds up all of a row."""
    q, k, v = long_operands(backend, q_len, 2**23 if dtype.itemsize == 2 else 2**21, dtype, dim=32)
    batch = torch.cuda.get_device_properties(0).multi_processor_count
    out = foveal.attention(*(x.expand(batch, -1, -1, -1) for x in (q, k, v)), batch_invariant=invariant)
    with much_memory():
        assert_accurate_with_scaled_weights(out[-1:, :4], q[:, :4], k, v)


@on(CPU)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("q_len", [1, 4, 300])
def test_a_million_keys_on_a_cpu(backend, dtype, q_len):
    q, k, v = long_operands(backend, q_len, 2**20, dtype, dim=16)
    assert_accurate(foveal.attention(q, k, v)[:, :4], q[:, :4], k, v)


def segment_cases():
    """Keys enough for three segments, or two where the emulator would take long."""
    yield pytest.param(*EMULATED[0].values, torch.float32, 40, 4500, marks=EMULATED[0].marks, id="emulated-portable")
    yield pytest.param(*EMULATED[1].values, torch.float32, 1, 20000, marks=EMULATED[1].marks, id="emulated-decode")
    yield pytest.param(*EMULATED[1].values, torch.float16, 40, 66000, marks=EMULATED[1].marks, id="emulated-hopper")
    for each in GPU:
        for dtype, q_len, kv_len in (torch.float16, 200, 140000), (torch.float32, 40, 4500), (torch.float32, 1, 20000):
            yield pytest.param(*each.values, dtype, q_len, kv_len, marks=each.marks, id=f"{each.id}-{dtype}-{q_len}")


on_segments = pytest.mark.parametrize(
    ("backend", "dtype", "q_len", "kv_len"), list(segment_cases()), indirect=["backend"]
)


@on_segments
@pytest.mark.parametrize("rule", ["none", "mask", "alibi", "jump"])
def test_segments_add_up(backend, dtype, q_len, kv_len, rule):
    q, k, v = long_operands(backend, q_len, kv_len, dtype, dim=16)
    v[:, kv_len // 2 :] -= 3
    options, bias = {"causal": True, "batch_invariant": True}, None
    if rule == "mask":
        bias = options["mask"] = torch.rand(q_len, kv_len, device=backend.device) < 0.5
        bias[:, 1000 : kv_len // 2] = False
    elif rule == "alibi":
        options["alibi"] = foveal.Alibi(torch.full((1,), 2.0**-16, device=backend.device))
        bias = 2.0**-16 * torch.arange(-kv_len, 0, device=backend.device)
    elif rule == "jump":  # which overflows in the first segment, and shows only there
        q[..., 0], k[..., 0] = 32, 0
        k[:, 500:600, :, 0] = 16
    assert_accurate(foveal.attention(q, k, v, **options), q, k, v, causal=True, mask=bias)


@on_segments
def test_a_loose_bound_changes_no_bit(backend, dtype, q_len, kv_len):
    q, k, v = long_operands(backend, q_len, kv_len, dtype, dim=16)
    options = {"kv_lengths": indices(backend, [1500]), "batch_invariant": True}
    assert_same_bits(foveal.attention(q, k, v, **options), foveal.attention(q, k, v, **options, max_kv_len=1500))


@on(CPU)
@pytest.mark.parametrize("sink_tokens", [5, 128, 200])
@pytest.mark.parametrize("chunk", [None, 3000])
def test_sink_tokens_far_behind_a_window(backend, sink_tokens, chunk):
    """Whole segments of keys lie between the two."""
    tokens, window = 26000, 500
    q, k, v = long_operands(backend, tokens, tokens, torch.float32, dim=16)
    out = foveal.attention(q, k, v, causal=True, window=window, sink_tokens=sink_tokens, chunk=chunk)
    rows, keys = torch.arange(0, tokens, 97)[:, None], torch.arange(tokens)
    is_near = (rows - keys < window - sink_tokens) & (keys >= rows // (chunk or tokens) * (chunk or tokens))
    mask = (keys <= rows) & (is_near | (keys < sink_tokens))
    assert_accurate(out[:, ::97], q[:, ::97], k, v, mask=mask)

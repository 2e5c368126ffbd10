"""The judge must notice small faults. Each here is planted around a correct backend."""

from dataclasses import replace

import pytest
import torch

import foveal
from backends import CPU, EMULATED, GPU, on
from conformance import Case, ConformanceError, plain, verify
from conformance.data import generate
from conformance.drafts import AXES
from conformance.layout import lay_out
from conformance.strategies import variants
from conformance.test_drawn import SCALES
from conformance.variants import candidates, pairs_of

PROMPT = Case(q_lens=(40,), kv_lens=(900,), group=2, causal=True, lse=False)
STEP = Case(q_lens=(1, 1), kv_lens=(37, 3000), cache="paged", causal=True, rope="neox", rope_dim=64)
# Each query sees one key. Where its logit is low the sink takes nearly all the weight, and the output is tiny.
UNDER_A_SINK = replace(
    STEP, q_lens=(70,), kv_lens=(70,), window=(0, 0), rope="gptj", scale=-0.5, scores="peaked", sinks=True, lse=False
)


def one_key_too_many(attend, *tensors, **options):
    attend(*tensors, **options | {"causal": False, "window": (None, 1)})


def one_row_too_large(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    out[0, 17, 1] *= 1.04


def every_row_a_little_wrong(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    out *= 1 + 3e-6


def one_row_unwritten(attend, *tensors, out, **options):
    out[:, 1:] = attend(*tensors, **options)[:, 1:]


def write_past_the_end(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    out.as_strided([out.numel() + 1], [1])[-1] = 0


def input_changed(attend, q, *tensors, **options):
    attend(q, *tensors, **options)
    q[0, 0, 0, 0] = 0


def bits_vary(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    out.view(torch.int16)[0, 0, 0] ^= torch.randint(2, out.shape[-1:], dtype=torch.int16)


def tiny_rows_doubled(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    out[out.abs().amax(-1) < 1e-6] *= 2


def bits_follow_the_batch(attend, q, *tensors, out, **options):
    attend(q, *tensors, out=out, **options)
    out.view(torch.int16)[:, 0, 0, 0] ^= len(q) > 1


def spare_rows_left_alone(attend, *tensors, out, **options):
    out[:, :40] = attend(*tensors, **options)[:, :40]


def first_key_dropped(attend, *tensors, **options):
    attend(*tensors, **options | {"window": 2999})


def page_tail_read(attend, q, k, v, cache, **options):
    attend(q, k, v, foveal.KVCache(cache.k, cache.v, cache.lengths + 1, page_table=cache.page_table), **options)


def key_appended_unrotated(attend, q, k, v, cache, **options):
    attend(q, k, v, cache, **options)
    attend(q, k, v, cache)


def out_scale_a_little_wrong(attend, *tensors, out_scale, **options):
    attend(*tensors, out_scale=1.05 * out_scale, **options)


def nibbles_swapped(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    pairs = out[0].view(torch.uint8)
    pairs.copy_(pairs << 4 | pairs >> 4)


def spare_block_scale_written(attend, *tensors, out, **options):
    attend(*tensors, out=out, **options)
    out[1].view(torch.uint8)[-1, -1] = 0


def values_a_little_noisy(attend, q, k, v, **options):
    attend(q, k, v * (1 + 0.08 * torch.randn(v.shape, generator=torch.Generator())).to(v.dtype), **options)


def padding_counted_in_scales(attend, *tensors, mask, **options):
    attend(*tensors, mask=mask.expand(40, -1).clone(), **options)


def k_scale_a_little_wrong(attend, q, k, v, cache, **options):
    attend(q, k, v, replace(cache, k_scale=1.02 * cache.k_scale), **options)


@pytest.mark.parametrize(
    ("fault", "case", "message"),
    [
        (one_key_too_many, PROMPT, "out is wrong"),
        (one_row_too_large, PROMPT, r"out is wrong in 1 of 80 rows, from .* \(0, 17, 1\)"),
        (every_row_a_little_wrong, replace(PROMPT, dtype="float32"), "relative L2 error"),
        (one_row_unwritten, PROMPT, "out is wrong in 2 of"),
        (write_past_the_end, PROMPT, "2 stray bytes were written in or around out"),
        (input_changed, PROMPT, "in or around q"),
        (bits_vary, PROMPT, "other bits"),
        (spare_rows_left_alone, replace(PROMPT, rows="padded", spare=1), "not zero in the rows"),
        (first_key_dropped, replace(STEP, rope=None), "lse is wrong in 1 of"),
        (page_tail_read, replace(STEP, kv_lens=(37, 5), spare=3, rope=None), "out is wrong"),
        (tiny_rows_doubled, UNDER_A_SINK, "out is wrong"),
        (bits_follow_the_batch, replace(STEP, batch_invariant=True, lse=False), "other bits when it runs alone"),
        (key_appended_unrotated, STEP, "appended to the K cache"),
        (k_scale_a_little_wrong, replace(STEP, stored="int8"), "(?s)lse is wrong.*appended to the K cache"),
        (out_scale_a_little_wrong, replace(PROMPT, output="e4m3"), "out is wrong"),
        (out_scale_a_little_wrong, replace(PROMPT, output="nvfp4"), "out is wrong"),
        (nibbles_swapped, replace(PROMPT, output="nvfp4"), "out is wrong"),
        (spare_block_scale_written, replace(PROMPT, output="nvfp4"), "in or around block_scales"),
        (values_a_little_noisy, replace(PROMPT, precision="int8"), "8-bit products explains"),
        (padding_counted_in_scales, replace(PROMPT, precision="int8", mask="bool", mask_axes="k"), "out is wrong"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_found(monkeypatch, fault, case, message):
    verify(case)
    name = "cached_attention" if case.cache else "attention"
    attend = getattr(foveal, name)

    def faulty(q, *tensors, **options):
        is_reference = q.dtype == torch.float64
        return attend(q, *tensors, **options) if is_reference else fault(attend, q, *tensors, **options)

    monkeypatch.setattr(foveal, name, faulty)
    with pytest.raises(ConformanceError, match=message) as failure:
        verify(case)
    assert eval(str(failure.value).splitlines()[-1]) == case


@on(CPU + EMULATED + GPU)
def test_under_a_sink_only_the_rounding_of_q_and_k_shows(backend):
    """The output's relative error is then that of exp(logit), which is many times bfloat16's epsilon."""
    verify(UNDER_A_SINK, backend.device)

    data = generate(UNDER_A_SINK)
    call = lay_out(data).copy_to(backend.device)
    call.run()
    rounded = plain.inputs_of(data, torch.float64, lambda x: x.bfloat16().double())
    keeps_q = backend.name == "cpu" and "bfloat16 dot products" not in call.explain()  # its products take float32
    q = plain.inputs_of(data, torch.float64).q if keeps_q else rounded.q
    unrotated = replace(data, q=q, k=rounded.k, rope_table=None)
    out, expected = call.results()["out"].cpu().double(), plain.attend(unrotated, torch.float64).out[0]
    assert (expected.norm(dim=-1) < 1e-6).sum() > 10
    torch.testing.assert_close(out, expected, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-36)


def test_every_backend_gets_every_possible_pair_of_choices():
    wanted = set().union(*map(pairs_of, candidates(AXES, seed=1)))
    fewest = min(scale.variants for scale in SCALES.values())
    assert wanted - set().union(*map(pairs_of, variants(fewest))) == set()

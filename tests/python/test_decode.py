"""The paths of the decode kernel that only large batches, many SMs, wide heads, large trees or bad values reach."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import foveal
from backends import BAD_LENGTH, BAD_PAGE, BAD_POSITION, EMULATED, GPU, on
from conformance import Case, verify
from conformance.data import generate
from conformance.layout import lay_out
from conformance.memory import bits

PORTABLE, HOPPER = EMULATED[:1], EMULATED[1:]

# Cases that differ only in lengths share their compiled variant.
PAGED = Case(dim=32, v_dim=32, group=4, cache="paged", rope="neox", rope_dim=32, causal=True, scores="peaked")
LATENT = replace(PAGED, dim=576, v_dim=512, latent=True, rope_dim=64, rope_first=512)
TREE = replace(PAGED, group=2, tree="depths", qkv_bias="qkv", qk_norm="qk", logn=True, position_offsets=True)


def with_sms(backend, sms):
    if not backend.emulated:
        return nullcontext()
    from emulator import emulate

    return emulate(backend.name, sms=sms)


def of_lengths(*kv_lens, tokens=1, like=PAGED, **changes):
    return replace(like, q_lens=(tokens,) * len(kv_lens), kv_lens=kv_lens, **changes)


def calls_of(case, device):
    call = lay_out(generate(case))
    return call.copy_to(device), call.copy_to(device)


def assert_decodes(backend, case, sms):
    with with_sms(backend, sms):
        plan = verify(case, backend.device)
    assert plan.startswith("decode")
    assert "prepare" not in plan


SPLITS = {
    "a group of one in the merge tree": of_lengths(17 * 128),
    "two levels of the merge tree": of_lengths(33 * 128 + 5),
    "trees that share CTAs": of_lengths(5000, 1, 9000, 130, 2, *[300] * 12, 7000),
    "two chunks of the batch": of_lengths(*[1 + 37 * i % 61 for i in range(520)]),
    "empty sequences after the last row": replace(PAGED, rows="packed", q_lens=(1, 0, 0), kv_lens=(13, 15, 5)),
    "row blocks with every new token": of_lengths(16, 700, tokens=16, group=5),
}


@on(GPU + PORTABLE)
@pytest.mark.parametrize("case", SPLITS.values(), ids=SPLITS)
def test_splits(backend, case):
    assert_decodes(backend, case, sms=132 if case.batch < 100 else 2)


@on(GPU + PORTABLE)
def test_more_steps_than_one_lookup(backend):
    assert_decodes(backend, of_lengths(4400, 4400), sms=1)


@on(GPU[1:] + HOPPER)
def test_a_prefill_beside_it_keeps_to_its_own_workspace_and_counters(backend):
    times = 1 if backend.emulated else 8  # too many for clusters, which need no counters
    lengths = {"q_lens": (1, 200, 1, 3, 1) * times, "kv_lens": (1000, 300, 9, 700, 40) * times}
    case = replace(PAGED, rows="packed", bounds=True, **lengths)
    codes = replace(case, stored="float8_e4m3fn", **{name: x[:5] * 8 for name, x in lengths.items()})
    for each, rows in (replace(case, kv_heads=1), "queries"), (codes, "packed rows"):
        with with_sms(backend, 12):
            plan = verify(each, backend.device)
        assert "stream-K" in plan
        assert "beside the prefill" in plan
        assert f"{rows} by" in plan


PAIRS = replace(PAGED, kv_heads=4, dim=40, v_dim=40)
PAIRED = {
    "long, short and empty sequences": of_lengths(3000, 1, 0, 700, 130, 1100, like=PAIRS, append=False),
    "drafts under a window": of_lengths(1500, 9, 700, 2000, 40, tokens=2, like=PAIRS, window=(899, 0)),
    "E4M3": of_lengths(3000, 1, 900, 130, 1100, like=PAIRS, dim=64, v_dim=64, stored="float8_e4m3fn"),
}


@on(GPU[1:] + HOPPER)
@pytest.mark.parametrize("case", PAIRED.values(), ids=PAIRED)
def test_heads_that_share_cache_lines(backend, case):
    with with_sms(backend, 12):
        assert "heads in pairs" in verify(case, backend.device)


WIDE_HEADS = {
    "latent, cut among CTAs": (of_lengths(1, 300, 45, like=LATENT, group=16), 5),
    "latent, row blocks in a cluster": (of_lengths(170, tokens=2, like=LATENT, group=20, alibi="h"), 16),
    "a ragged last block of channels": (of_lengths(70, 200, like=PAGED, dim=328, v_dim=264, qk_norm="qk"), 3),
}


@on(GPU + HOPPER)
@pytest.mark.parametrize(("case", "sms"), WIDE_HEADS.values(), ids=WIDE_HEADS)
def test_teams_of_warps(backend, case, sms):
    assert_decodes(backend, case, sms)


FP8 = "float8_e4m3fn"
RING = replace(PAGED, window=(99, 0), sink_tokens=4, ring=(98, 7), position_shift=True)

CODES = {
    "E4M3, cut among CTAs": of_lengths(700, 1, 1500, 40, stored=FP8, output="e4m3", dim=128, v_dim=128),
    "E4M3, float16, a cluster": of_lengths(300, tokens=3, stored=FP8, dtype="float16", dim=80, v_dim=48),
    "INT8 into NVFP4, a cluster": of_lengths(300, stored="int8", output="nvfp4", v_dim=48, group=5),
    "NVFP4 from the workspace": of_lengths(1500, 3, 0, 200, 9, output="nvfp4", group=3, cache="linear", append=False),
    "INT8, float16, position shift": of_lengths(3, 103, 777, tokens=3, like=RING, stored="int8", dtype="float16"),
    "E4M3, latent": of_lengths(1, 300, 45, like=LATENT, group=16, stored=FP8),
}


@on(GPU + EMULATED)
@pytest.mark.parametrize("case", CODES.values(), ids=CODES)
def test_narrow_caches_and_outputs(backend, case):
    assert_decodes(backend, case, sms=16)


@on(GPU + EMULATED)
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_code_is_read_exactly(backend, stored, dtype):
    """Sequence i has one key, whose value is all codes i, as is the one channel of it that the query sees."""
    codes = torch.arange(256, device=backend.device).byte()
    sees = torch.eye(16, device=backend.device).repeat(16, 1).view(256, 1, 1, 16)
    v = codes.view(256, 1, 1, 1).expand_as(sees).contiguous()
    k, lengths = v * sees.byte(), torch.ones_like(codes).int()
    cache = foveal.KVCache(k.view(stored), v.view(stored), lengths, k_scale=1.0, v_scale=1.0)
    assert foveal.explain(sees.to(dtype), None, None, cache).startswith("decode")
    out, lse = foveal.cached_attention(sees.to(dtype), None, None, cache, scale=1, return_lse=True)
    values = v.view(stored).float()
    torch.testing.assert_close(out.float(), values, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(lse.flatten(), values[..., 0].flatten(), rtol=0, atol=0, equal_nan=True)


@on(GPU + PORTABLE)
def test_trees_of_up_to_64_tokens(backend):
    case = replace(TREE, rows="packed", bounds=True, q_lens=(64, 17, 1, 0, 50), kv_lens=(1100, 17, 40, 9, 131))
    assert_decodes(backend, case, sms=24)


@on(GPU + PORTABLE)
def test_a_ring_with_just_enough_room(backend):
    assert_decodes(backend, of_lengths(3, 90, 103, 777, 1000, tokens=3, like=RING), sms=7)


@on(GPU + EMULATED)
def test_invariance_in_a_batch_of_several_launches(backend):
    case = replace(PAGED, rows="packed", q_lens=(1, 2, 0, 1, 2), kv_lens=(1100, 2, 5, 130, 600), batch_invariant=True)
    assert_decodes(backend, replace(case, scores="rising_rows", bounds=True), sms=1)


def assert_spoils_the_middle(backend, case, name, index, value, status):
    sound, spoiled = calls_of(case, backend.device)
    spoiled.tensors[name][index] = value
    with with_sms(backend, 16):
        sound.run()
        spoiled.run()
    assert int(spoiled.cache.status) == status
    assert spoiled.tensors["out"][1].isnan().all()
    assert spoiled.tensors["lse"][1].isnan().all()
    # The keys may be split elsewhere.
    torch.testing.assert_close(spoiled.tensors["out"][::2], sound.tensors["out"][::2], rtol=2**-7, atol=2**-7)


@on(GPU + PORTABLE)
@pytest.mark.parametrize(
    "fault",
    [
        ("page_table", (1, 0), 10**6, BAD_PAGE),
        ("page_table", (1, 1500 // 16), -1, BAD_PAGE),
        ("page_table", (1, 2048 // 16), 10**6, BAD_PAGE),
        ("lengths", 1, 2**31 - 1, BAD_LENGTH),
    ],
    ids=["first page", "middle page", "page to append to", "length"],
)
def test_a_fault_reaches_the_merge(backend, fault):
    assert_spoils_the_middle(backend, of_lengths(700, 2049, 40), *fault)


@on(GPU + PORTABLE)
def test_a_bad_position_offset(backend):
    case = of_lengths(70, 200, 40, tokens=2, like=TREE)
    assert_spoils_the_middle(backend, case, "position_offsets", 1, 2**31 - 1, BAD_POSITION)


@on(GPU + PORTABLE)
def test_decode_and_prepare_write_the_same_bits(backend):
    t = calls_of(of_lengths(40, tokens=20, like=TREE), backend.device)[0].tensors
    options = {
        "rope": foveal.Rope(t["rope_table"]),
        "qkv_bias": (t["q_bias"], t["k_bias"], t["v_bias"]),
        "qk_norm": foveal.QKNorm(t["q_norm"], t["k_norm"]),
    }
    caches = []
    for chunk, kernel in (20, "prepare"), (2, "decode"):
        k_cache, v_cache = t["k_cache"].clone(), t["v_cache"].clone()
        for first in range(0, 20, chunk):
            cache = foveal.KVCache(k_cache, v_cache, t["lengths"] + first, page_table=t["page_table"])
            tokens = [t[name][:, first : first + chunk] for name in "qkv"]
            assert foveal.explain(*tokens, cache, **options).startswith(kernel)
            foveal.cached_attention(*tokens, cache, **options)
        caches.append(bits(torch.stack([k_cache, v_cache])))
    assert torch.equal(*caches)

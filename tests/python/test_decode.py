"""The paths of the decode and prepare kernels that only large batches, many SMs or bad values reach."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from backends import EMULATED, GPU, on

import foveal
from foveal.check import Case, verify
from foveal.check.call import lay_out
from foveal.check.data import generate
from foveal.check.memory import bits

# All cases but the last two share this one's features and head size, and so its compiled variants.
PAGED = Case(dim=32, v_dim=32, group=4, cache="paged", rope="neox", rope_dim=32, causal=True, scores="peaked")
BAD_LENGTH, BAD_PAGE = 1, 2


@contextmanager
def on_many_sms(backend):
    if backend.emulated:
        from emulator import emulate

        with emulate(backend.name, sms=132):
            yield
    else:
        yield


def of_lengths(*kv_lens, tokens=1, **changes):
    return replace(PAGED, q_lens=(tokens,) * len(kv_lens), kv_lens=kv_lens, **changes)


def call_of(case, device):
    return lay_out(generate(case, torch.Generator().manual_seed(0))).copy_to(device)


CASES = {
    "a group of one in the merge tree": of_lengths(17 * 128),
    "two levels of the merge tree": of_lengths(33 * 1024 + 5),
    "trees that share CTAs": of_lengths(5000, 1, 9000, 130, 2, *[300] * 12, 7000),
    "two chunks of the batch": of_lengths(*[1 + 37 * i % 61 for i in range(520)], 3000),
    "more steps than one lookup": of_lengths(*[4400] * 3, kv_heads=67, group=1, rope=None, dim=8, v_dim=8),
    "row blocks with every new token": of_lengths(16, 700, tokens=16, group=5),
}


@on(GPU + EMULATED)
@pytest.mark.parametrize("name", CASES)
def test_splits(backend, name):
    with on_many_sms(backend):
        assert verify(CASES[name], backend.device).startswith("decode")


@on(GPU + EMULATED)
@pytest.mark.parametrize("key", [0, 1500, 2048], ids=["first", "middle", "appended"])
def test_a_bad_page_spoils_only_its_sequence(backend, key):
    case = of_lengths(700, 2049, 40)
    sound, spoiled = call_of(case, backend.device), call_of(case, backend.device)
    spoiled.tensors["page_table"][1, key // case.page_size] = len(spoiled.tensors["k_cache"])
    with on_many_sms(backend):
        sound.run()
        spoiled.run()
    assert int(spoiled.cache.status) == BAD_PAGE
    for name in "out", "lse":
        assert spoiled.tensors[name][1].isnan().all()
        assert torch.equal(spoiled.tensors[name][::2], sound.tensors[name][::2])


@on(GPU + EMULATED)
@pytest.mark.parametrize("length", [-1, 2064, 2**31 - 1])
def test_a_bad_length_spoils_only_its_sequence(backend, length):
    case = of_lengths(700, 2049, 40)
    sound, spoiled = call_of(case, backend.device), call_of(case, backend.device)
    spoiled.tensors["lengths"][1] = length  # the page table holds 2064 keys
    with on_many_sms(backend):
        sound.run()
        spoiled.run()
    assert int(spoiled.cache.status) == BAD_LENGTH
    assert spoiled.tensors["out"][1].isnan().all()
    torch.testing.assert_close(spoiled.tensors["out"][::2], sound.tensors["out"][::2])


@on(GPU + EMULATED)
def test_decode_and_prepare_write_the_same_bits(backend):
    call = call_of(of_lengths(40, tokens=20), backend.device)
    t, rope = call.tensors, foveal.Rope(call.tensors["rope_table"])
    caches = []
    with on_many_sms(backend):
        for chunk, kernel in (20, "prepare"), (2, "decode"):
            k_cache, v_cache = t["k_cache"].clone(), t["v_cache"].clone()
            for first in range(0, 20, chunk):
                cache = foveal.KVCache(k_cache, v_cache, t["lengths"] + first, page_table=t["page_table"])
                tokens = [t[name][:, first : first + chunk] for name in "qkv"]
                assert foveal.explain(*tokens, cache, rope=rope).startswith(kernel)
                foveal.cached_attention(*tokens, cache, rope=rope)
            caches.append(bits(torch.stack([k_cache, v_cache])))
    assert torch.equal(*caches)

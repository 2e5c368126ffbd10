"""A window layer keeps only its window, in a ring, and a cache with rings does what one without them does."""

import copy
import pickle
import random

import pytest
import torch

from backends import CPU, on
from test_fuse import CACHE, FP8, assert_alike, causal_model, everywhere, fuse, generate, twins
from tiny_models import assert_close, prompts, transformers


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def slots(cache):
    return cache.layers[0].store.sizes()


@everywhere
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["plain", "fp8"])
def test_a_ring_does_not_grow_with_the_text(backend, cache_dtype):
    ours, _ = twins(backend, "gemma2", cache_dtype)
    tokens, results = prompts(backend, [203, 203])["input_ids"], []
    for cache in transformers.DynamicCache(), transformers.DynamicCache(config=ours.config):
        sizes, logits = [], []
        for start, end in (0, 100), (100, 101), (101, 201), (201, 202), (202, 203):
            logits.append(ours(tokens[:, start:end], **{CACHE: cache}).logits)
            sizes.append(slots(cache)[0])
            cache = pickle.loads(pickle.dumps(cache))
        results.append(torch.cat(logits, 1))
    assert sizes == [16, 16, 128, 16, 16]  # a chunk needs room until it is done
    assert slots(cache)[1] >= 203
    assert_close(*results)


@on(CPU)
def test_any_calls_and_crops_give_the_eager_logits_or_are_refused(backend):
    ours, eager = twins(backend, "gemma2")
    draw, tokens = random.Random(0), prompts(backend, [400])["input_ids"]
    expected, cache, refusals = eager(tokens).logits, transformers.DynamicCache(config=ours.config), 0
    while (length := cache.get_seq_length()) < 340:
        end = length + draw.choice([1, 1, 1, 2, 5, 13, 40])
        assert_close(ours(tokens[:, length:end], **{CACHE: cache}).logits, expected[:, length:end])
        try:
            cache.crop(-draw.choice([0, 1, 3, 12, 14, 30]))
        except ValueError:
            refusals += 1
            assert cache.get_seq_length() == end
    assert refusals > 0


@on(CPU)
def test_a_crop_beyond_a_ring_needs_recording(backend):
    ours, eager = twins(backend, "mistral")
    tokens = prompts(backend, [60])["input_ids"]
    cache = ours(tokens[:, :30])[CACHE]
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-20)
    cache.activate_past_recording()
    for end in range(31, 60):
        ours(tokens[:, end - 1 : end], **{CACHE: cache})
    cache.crop(-29)
    assert_close(ours(tokens[:, 30:32], **{CACHE: cache}).logits, eager(tokens).logits[:, 30:32])


@everywhere
def test_rejected_drafts_leave_a_ring(backend):
    ours, eager = twins(backend, "gemma2")
    inputs, draft = prompts(backend, [30]), fuse(causal_model("mistral", backend.device))
    draft.generation_config.assistant_confidence_threshold = 0.0
    expected = generate(eager, inputs, max_new_tokens=6)
    assert_alike(generate(ours, inputs, max_new_tokens=6, assistant_model=draft), expected)


@on(CPU)
def test_a_failed_call_leaves_a_ring(backend):
    ours, eager = twins(backend, "mistral")
    tokens = prompts(backend, [70])["input_ids"]
    cache = ours(tokens[:, :30])[CACHE]
    with ours.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        ours(tokens[:, 30:].flip(1), **{CACHE: cache})
    assert slots(cache) == [16, 16]
    assert_close(ours(tokens[:, 30:32], **{CACHE: cache}).logits, eager(tokens).logits[:, 30:32])


@on(CPU)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_callers_mask_may_show_only_the_keys_that_are_kept(backend, dtype):
    ours, eager = twins(backend, "mistral")
    tokens = prompts(backend, [33])["input_ids"]
    cache, causal = ours(tokens[:, :30])[CACHE], torch.ones(1, 1, 33, 33, dtype=torch.bool).tril()

    def logits(mask, cache):
        mask = mask if dtype == torch.bool else torch.where(mask, 0.0, torch.finfo(dtype).min)
        return ours(tokens[:, 30:], mask[:, :, 30:], **{CACHE: cache}).logits

    with pytest.raises(ValueError, match="a window layer has dropped"):
        logits(causal, copy.deepcopy(cache))
    assert_close(logits(causal.triu(-3), cache), eager(tokens).logits[:, 30:])

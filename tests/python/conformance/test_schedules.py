"""Each way in which the GPU kernels share out work, which `explain` confirms, under each kind of score."""

import re
from dataclasses import replace
from typing import get_args

import pytest

from backends import GPU, on
from conformance import Case, verify
from conformance.case import Scores

PROMPT = Case(dim=128, v_dim=128, q_lens=(100,), kv_lens=(1700,))
CAUSAL_PROMPTS = replace(PROMPT, group=3, causal=True, q_lens=(330, 330), kv_lens=(330, 330))
STEP = Case(dim=128, v_dim=128, group=4, causal=True, cache="paged", rope="neox", rope_dim=128)
BATCH = replace(STEP, q_lens=(1,) * 5, kv_lens=(1500, 1, 37, 2100, 300))
MIXED = replace(BATCH, group=1, rows="packed", q_lens=(70, 1, 0, 2, 150))
SHORT = replace(MIXED, kv_lens=(700, 1, 37, 900, 300), bounds=True)
CHUNKS = replace(STEP, group=1, q_lens=(100, 100), kv_lens=(1700, 300))
LISTED = replace(STEP, group=40, q_lens=(2, 2), kv_lens=(1900, 70), key_list=(1, 4), list_counts=True, sinks=True)

PICKS = replace(BATCH, key_list=(1, 1), list_heads="kv_heads", kv_heads=2, list_counts=True)
BLOCKS = Case(dim=64, v_dim=64, kv_heads=2, q_lens=(1100,), kv_lens=(1200,), block_map=(64, 64))

# The backend, the SMs of the emulated GPU, the case, and what `explain` says of it.
SCHEDULES = {
    "hopper-split": ("cuda-hopper", 3, PROMPT, "^hopper.*split"),
    "hopper-float16": ("cuda-hopper", 3, replace(PROMPT, dtype="float16"), "^hopper.*split.*fixed row max"),
    "hopper-whole": ("cuda-hopper", 2, replace(PROMPT, kv_heads=6, kv_lens=(200,)), "^hopper.*static schedule, on"),
    "hopper-longest-first": ("cuda-hopper", 4, CAUSAL_PROMPTS, "^hopper.*longest first"),
    "hopper-dynamic": ("cuda-hopper", 2, SHORT, "^prepare.*\ndecode.*\nhopper.*dynamic"),
    "hopper-packed": ("cuda-hopper", 2, MIXED, "^prepare.*\nhopper.*packed rows"),
    "hopper-dynamic-split": (
        "cuda-hopper",
        7,
        replace(CHUNKS, precision="int8"),
        "\nhopper.*dynamic schedule with split-KV",
    ),
    "portable": ("cuda-portable", 2, MIXED, "^prepare.*\ndecode.*\nportable"),
    "portable-split-list": ("cuda-portable", 16, replace(LISTED, alibi="h"), "^prepare.*\nportable.*list split over"),
    "decode-cluster": ("cuda-hopper", 16, replace(STEP, kv_lens=(1900,)), "^decode.*split over clusters"),
    "decode-list": ("cuda-portable", 7, PICKS, "^prepare.*\ndecode.*key list, stream-K"),
    "decode-list-cluster": (
        "cuda-hopper",
        40,
        replace(PICKS, q_lens=(1,), kv_lens=(900,), window=(300, 0)),
        "\ndecode.*key list.*clusters",
    ),
    "decode-list-drafts": (
        "cuda-portable",
        16,
        replace(LISTED, stored="int8"),
        "^prepare.*\ndecode.*4 x 24 rows.*key list",
    ),
    "decode-list-prompt": (
        "cuda-hopper",
        3,
        replace(PICKS, q_lens=(7, 7), kv_lens=(7, 90)),
        "\ndecode.*key list, whole",
    ),
    "shifted-list": ("cuda-portable", 3, replace(PICKS, position_shift=True), "\nportable"),
    "block-list": ("cuda-hopper", 1, BLOCKS, "^block list.*\nhopper.*key list.*\nhopper"),
    "decode-stream-k": ("cuda-portable", 7, BATCH, "^decode.*stream-K"),
}


@pytest.mark.emulated
@pytest.mark.parametrize("scores", ["normal", "rising", "spike"])
@pytest.mark.parametrize(("name", "sms", "case", "plan"), SCHEDULES.values(), ids=SCHEDULES)
def test_emulated(name, sms, case, plan, scores):
    from emulator import emulate

    with emulate(name, seed=len(scores), sms=sms):
        assert re.search(plan, verify(replace(case, scores=scores)))


# More work than a real GPU has SMs.
CROWDED = {
    "prompts": replace(PROMPT, kv_heads=5, group=2, q_lens=(1000, 1000), kv_lens=(1000, 1000)),
    "causal-prompts": replace(PROMPT, kv_heads=5, group=2, q_lens=(1000, 1000), kv_lens=(1000, 1000), causal=True),
    "short-causal-prompts": replace(CAUSAL_PROMPTS, kv_heads=16),
    "long-keys": replace(PROMPT, kv_heads=3, q_lens=(300,), kv_lens=(9000,)),
    "float16": replace(PROMPT, dtype="float16", kv_heads=3, q_lens=(300,), kv_lens=(9000,), causal=True),
    "listed": LISTED,
    "picks": replace(PICKS, q_lens=(3,) * 30, kv_lens=(1500, 3, 37, 2100, 300) * 6),
    "chunks": replace(CHUNKS, group=4, q_lens=(200,) * 3, kv_lens=(9000, 200, 1700)),
    "steps": replace(BATCH, kv_heads=2, q_lens=(1,) * 20, kv_lens=BATCH.kv_lens * 4),
    "mixed": replace(MIXED, kv_heads=2, group=4, q_lens=MIXED.q_lens * 2, kv_lens=(900, 1, 37, 700, 300) * 2),
}


@on(GPU)
@pytest.mark.parametrize("case", CROWDED.values(), ids=CROWDED)
def test_crowded(backend, case):
    for scores in get_args(Scores):
        verify(replace(case, scores=scores), backend.device)

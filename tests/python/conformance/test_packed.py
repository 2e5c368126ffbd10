"""Hopper's kernel with packed rows: each loader and kind of consumer, split and whole, which `explain` confirms."""

import re
from dataclasses import replace
from typing import get_args

import pytest

from backends import GPU, on
from conformance import Case, verify
from conformance.case import Scores

STEP = Case(
    dim=128,
    v_dim=128,
    kv_heads=2,
    group=7,
    rows="packed",
    cache="paged",
    append=False,
    causal=True,
    q_lens=(1, 40, 0, 4, 9),
    kv_lens=(1500, 900, 5, 130, 9),
)
LATENT = replace(STEP, dim=576, v_dim=512, kv_heads=1, group=40, latent=True, page_size=64)
LATENT = replace(LATENT, q_lens=(1, 2, 0), kv_lens=(700, 100, 3))
MANY = replace(STEP, dim=64, v_dim=64, kv_heads=1, group=5, q_lens=(1, 14, 0, 2, 1) * 15)
MANY = replace(MANY, kv_lens=(40, 14, 9, 3, 1) * 14 + (40, 3000, 9, 700, 1))
BLOCKS = Case(dim=128, v_dim=128, kv_heads=2, q_lens=(200,), kv_lens=(1500,), list_heads="heads")
INT8 = replace(BLOCKS, precision="int8")
FP8 = {"stored": "float8_e4m3fn"}

# The case, and what `explain` says of its tiles.
CASES = {
    "by-tma": (STEP, "128 packed rows by 128 keys,"),
    "head-64": (replace(STEP, dim=64, v_dim=64, sinks=True), "packed rows by 128 keys,"),
    "head-72": (replace(STEP, dim=72, v_dim=72, dtype="float16", rows="padded", spare=2), "packed rows"),
    "head-256": (replace(STEP, dim=256, v_dim=256, softcap=20.0, group=3, q_lens=(1, 50, 0, 4, 9)), "by 64 keys,"),
    "prompt": (replace(STEP, kv_heads=1, group=1, q_lens=(1100,), kv_lens=(1100,)), "packed rows"),
    "window": (replace(STEP, window=(700, 0), left_padding=(3, 250, 0, 17, 0)), "packed rows"),
    "alibi": (replace(STEP, alibi="h", page_size=1), "gathered"),
    "append": (replace(STEP, append=True, rope="neox", rope_dim=128), "^prepare.*\nhopper.*packed rows"),
    "many-sequences": (MANY, "packed rows"),
    "pages-of-1": (replace(STEP, page_size=1, v_table=True), "gathered"),
    "pages-of-5": (replace(STEP, page_size=5, dim=200, v_dim=200, second_pool=True), "gathered"),
    "e4m3": (replace(STEP, **FP8), "^hopper.*upcast in place"),
    "e4m3-softcap": (replace(STEP, **FP8, dim=256, v_dim=256, softcap=20.0, dtype="float16"), "upcast in place"),
    "int8": (replace(STEP, stored="int8", dim=80, v_dim=80, output="nvfp4"), "upcast in place"),
    "e5m2": (replace(STEP, stored="float8_e5m2", dim=64, v_dim=64, output="e4m3"), "upcast in place"),
    "latent": (LATENT, "64 packed rows by 64 keys,"),
    "latent-e4m3": (replace(LATENT, **FP8, page_size=3, sinks=True), "64 packed rows by 32 keys, upcast"),
    "latent-int8-320": (replace(LATENT, dim=320, v_dim=256, stored="int8", dtype="float16"), "32 keys, upcast"),
    "latent-320": (replace(LATENT, dim=320, v_dim=256, dtype="float16"), "64 packed rows"),
    "latent-list": (replace(LATENT, key_list=(1, 1), list_counts=True), "64 packed rows by 64 keys of a key list"),
    "head-512": (replace(LATENT, dim=512, latent=False, softcap=20.0, page_size=16), "64 packed rows by 64 keys,"),
    "head-400": (replace(LATENT, dim=400, v_dim=400, latent=False, page_size=1), "64 packed rows by 32 keys, gath"),
    "head-320": (replace(LATENT, dim=320, v_dim=320, latent=False, page_size=1, kv_lens=(40, 9, 3)), "gathered"),
    "key-list": (replace(STEP, key_list=(1, 4), list_heads="kv_heads"), "of a key list"),
    "blocks-of-64": (replace(BLOCKS, key_list=(64, 64), group=2, list_counts=True), "of a key list, planned"),
    "blocks-of-128": (replace(BLOCKS, key_list=(128, 128)), "of a key list, planned"),
    "blocks-of-48": (replace(BLOCKS, key_list=(100, 48), dim=192, v_dim=192), "of a key list, planned"),
    "blocks-in-pages": (replace(STEP, key_list=(1, 32), list_heads="kv_heads", v_table=True), "key list, planned"),
    "blocks-and-padding": (replace(BLOCKS, key_list=(64, 64), mask="bool", mask_axes="bk"), "key list, gathered"),
    "list-and-float-mask": (replace(BLOCKS, key_list=(1, 4), q_lens=(9,), mask="float32"), "key list, gathered"),
    "int8-blocks-of-64": (replace(INT8, key_list=(64, 64), group=2, list_counts=True), "64 packed.*key list.*INT8"),
    "fp8-blocks-of-128": (replace(INT8, key_list=(128, 128), precision="fp8", dim=192, v_dim=72), "key list.*FP8 QK"),
    "int8-blocks-and-padding": (replace(INT8, key_list=(192, 64), mask="bool", mask_axes="bk"), "key list.*INT8"),
    "int8-blocks-of-32": (replace(INT8, key_list=(64, 32)), "not 8-bit products: with a key list"),
    "blocks-of-24": (replace(BLOCKS, key_list=(64, 24), dim=64, v_dim=64), "of a key list, gathered"),
}


@pytest.mark.emulated
@pytest.mark.parametrize(("sms", "scores"), [(2, "rising"), (13, "normal"), (40, "spike")])
@pytest.mark.parametrize(("case", "plan"), CASES.values(), ids=CASES)
def test_emulated(case, plan, sms, scores):
    from emulator import emulate

    with emulate("cuda-hopper", seed=sms, sms=sms):
        assert re.search(plan, verify(replace(case, scores=scores)))


@on(GPU[1:])
@pytest.mark.parametrize(("case", "plan"), CASES.values(), ids=CASES)
def test_gpu(backend, case, plan):
    for scores in get_args(Scores):
        assert re.search(plan, verify(replace(case, scores=scores), backend.device))
    verify(replace(case, kv_heads=case.kv_heads if case.latent else 16), backend.device)  # more pieces than SMs

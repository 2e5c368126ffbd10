"""Fixed cases: each feature alone, in prefill and in decode."""

from dataclasses import replace
from typing import Any

from conformance.case import Case

_PROMPT = Case(kv_heads=2, q_lens=(140, 140), kv_lens=(333, 333))
_CHUNK = replace(_PROMPT, kv_lens=(150, 333), cache="paged", causal=True, spare=5)
_STEP = replace(_CHUNK, group=4, q_lens=(1, 1), kv_lens=(130, 1100))
_DRAFTS = replace(_STEP, q_lens=(3, 3))
_ROPE: dict[str, Any] = {"rope": "neox", "rope_dim": 64}


def _alone(*cases: Case, **fields: Any) -> list[Case]:
    return [replace(case, **fields) for case in cases or (_PROMPT, _STEP)]


def _causal(**fields: Any) -> list[Case]:
    return _alone(_PROMPT, _DRAFTS, causal=True, **fields)


def _cached(**fields: Any) -> list[Case]:
    return _alone(_CHUNK, _STEP, **fields)


FEATURES = {
    "bfloat16": _alone(),
    "float16": _alone(dtype="float16"),
    "float32": _alone(dtype="float32"),
    "grouped heads": _alone(group=3),
    "head size 37": _alone(_PROMPT, dim=37, v_dim=37),
    "strides": _alone(layout="mixed"),
    "misaligned tensors": _alone(_PROMPT, misaligned=("q", "k", "out"), transposed=("v",)),
    "large scores": _alone(scores="rising"),
    "packed sequences": _alone(_PROMPT, rows="packed", q_lens=(150, 0, 3), kv_lens=(150, 9, 400), spare=5),
    "padded sequences": _alone(_PROMPT, rows="padded", padded_keys=True, q_lens=(150, 3), kv_lens=(9, 400)),
    # Before the scores.
    "fused QKV": _cached(fused=True),
    "QKV bias": _alone(qkv_bias="qkv"),
    "QK norm": _alone(qk_norm="qk"),
    "V norm": _alone(_PROMPT, _CHUNK, _STEP, replace(_STEP, cache=None, kv_lens=(300, 300)), qk_norm="qv", v_dim=128),
    "norms across heads": _alone(
        _PROMPT, _CHUNK, _STEP, **_ROPE, kv_heads=3, qkv_bias="qk", qk_norm="qkv", across_heads=True
    ),
    "norms across wide heads": _cached(dim=320, v_dim=64, qk_norm="qkv", across_heads=True, layout="heads_first"),
    "norms across heads, NVFP4 cache": _alone(_CHUNK, qk_norm="kv", across_heads=True, stored="float4_e2m1fn_x2"),
    "RoPE, NeoX": _alone(**_ROPE),
    "RoPE, GPT-J, partial": _cached(rope="gptj", rope_dim=32, rope_first=16),
    "cosines and sines": _cached(**_ROPE, cos_and_sin="like_q", layout="sliced"),
    "cosines and sines, float32": _cached(rope="gptj", rope_dim=24, cos_and_sin="float32", rope_tables=True),
    "cosines and sines, M-RoPE": _cached(**_ROPE, cos_and_sin="like_q", positions="axes", dtype="float16"),
    "cosines and sines, strided": _alone(_PROMPT, **_ROPE, cos_and_sin="like_q", transposed=("sin",)),
    "position ids": _cached(**_ROPE, positions="ids"),
    "position offsets": _cached(**_ROPE, position_offsets=True, rope_tables=True),
    "M-RoPE": _alone(replace(_PROMPT, kv_lens=_PROMPT.q_lens), _STEP, **_ROPE, positions="axes"),
    "logn": _alone(logn=True),
    # Masks.
    "causal": _causal(),
    "causal, top left": _alone(_PROMPT, causal="top_left"),
    "window": _alone(window=(70, 9)),
    "chunks": _causal(chunk=100),
    "prefix": _causal(prefix_lens=(129, 300)),
    "sink tokens": _causal(window=(99, 0), sink_tokens=4),
    "bool mask": _alone(mask="bool", mask_axes="bqk", mask_pattern="blocks"),
    "float mask": _alone(mask="float32", mask_pattern="rows"),
    "bit mask": _alone(bit_mask="rows", mask_pattern="blocks"),
    "bit mask, TensorRT-LLM": _alone(bit_mask="tensorrt_llm"),
    "block sparse": _causal(block_sparse=(64, 1, 3, 1)),
    "block map": _alone(block_map=(64, 128)),
    "key list": _alone(replace(_CHUNK, group=4), _STEP, key_list=(1, 1), list_heads="kv_heads"),
    "key list of blocks": _alone(_PROMPT, key_list=(64, 64), list_heads="heads", list_counts=True),
    "tree": _alone(_CHUNK, _DRAFTS, **_ROPE, tree="depths"),
    # Scores.
    "softcap": _alone(softcap=5.0, scores="peaked"),
    "learned sinks": _alone(sinks=True),
    "ALiBi": _causal(alibi="h"),
    "T5 buckets": _alone(relative_bias="bfloat16", buckets=(32, 128), bidirectional=True),
    "T5 table": _alone(_PROMPT, replace(_STEP, kv_lens=(130, 300)), relative_bias="float32"),
    "gate": _alone(gate="bfloat16", layout="sliced"),
    "gate for each head": _alone(gate="float32", gate_per_head=True),
    "gate, strided": _alone(gate="float16", transposed=("gate",), dim=40, v_dim=40),
    "gate, NVFP4 output": _alone(gate="bfloat16", output="nvfp4"),
    "gate, mixed batch": _alone(
        _STEP, gate="float32", group=2, rows="packed", q_lens=(1, 130, 70), kv_lens=(900, 130, 300)
    ),
    # Caches.
    "linear cache": _cached(cache="linear"),
    "paged cache": _cached(),
    "left padding": _cached(left_padding=(129, 7)),
    "V page table": _cached(v_table=True),
    "second pool": _cached(second_pool=True),
    "ring": _cached(window=(99, 0), ring=(100, 0)),
    "position shift": _cached(**_ROPE, window=(99, 0), sink_tokens=4, ring=(96, 16), position_shift=True),
    "beams": _cached(beam_width=2, kv_lens=(333, 333), prompt_lens=(70, 70)),
    "cross attention": _cached(causal=False, kv_lens=(150, 333), new_lens=(150, 333)),
    "MLA": [
        replace(_PROMPT, dim=192, v_dim=128, causal=True),
        replace(_STEP, kv_heads=1, group=16, dim=576, v_dim=512, latent=True, **_ROPE, rope_first=512),
    ],
    "mixed batch": _alone(_STEP, **_ROPE, group=2, rows="packed", q_lens=(1, 130, 70), kv_lens=(900, 130, 300)),
    "batch invariance": _alone(
        _PROMPT, _STEP, replace(_STEP, group=1, rows="packed", q_lens=(1, 130)), batch_invariant=True
    ),
    # Quantisation.
    "8-bit products": _alone(_PROMPT, precision="int8", scores="offset", mask="bool", mask_axes="bk"),
    "FP8 products": _alone(_PROMPT, precision="fp8", causal=True),
    "E4M3 inputs": _alone(_PROMPT, stored="float8_e4m3fn", scale_axes="bh"),
    "E4M3 inputs, grouped": _alone(_PROMPT, group=3, stored="float8_e4m3fn", scale_axes="bh", grouped_q_scale=True),
    "E4M3 cache": _cached(**_ROPE, stored="float8_e4m3fn"),
    "E5M2 cache": _cached(stored="float8_e5m2"),
    "NVFP4 cache": _cached(**_ROPE, stored="float4_e2m1fn_x2"),
    "INT8 cache": _cached(stored="int8"),
    "E4M3 output": _alone(output="e4m3"),
    "ties in an NVFP4 cache": _alone(
        _CHUNK, q_lens=(333, 333), kv_lens=(333, 333), qkv_bias="qk", stored="float4_e2m1fn_x2"
    ),
    "NVFP4 output": _alone(output="nvfp4"),
}

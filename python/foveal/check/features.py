"""The fixed cases of `foveal check`. Most differ in one feature from a plain call, and each costs a GPU one compile."""

from dataclasses import replace

from foveal.check.case import Case

_PROMPT = Case(kv_heads=2, q_lens=(200, 200), kv_lens=(333, 333))
_STEP = Case(kv_heads=2, group=4, q_lens=(1, 1, 1), kv_lens=(1, 130, 2100), cache="paged", causal=True, spare=5)

FEATURES = {
    "bfloat16": _PROMPT,
    "float16": replace(_PROMPT, dtype="float16"),
    "float32": replace(_PROMPT, dtype="float32"),
    "grouped heads": replace(_PROMPT, group=3),
    "head sizes 192 and 128": replace(_PROMPT, dim=192, v_dim=128),
    "head size 37": replace(_PROMPT, dim=37, v_dim=37),
    "strides": replace(_PROMPT, layout="mixed"),
    "misaligned tensors": replace(_PROMPT, misaligned=("q", "k", "out"), transposed=("v",)),
    "large scores": replace(_PROMPT, scores="rising"),
    "causal": replace(_PROMPT, causal=True),
    "causal, top left": replace(_PROMPT, causal="top_left"),
    "window": replace(_PROMPT, window=(70, 9)),
    "bool mask": replace(_PROMPT, mask="bool", mask_axes="bqk", mask_pattern="blocks"),
    "float mask": replace(_PROMPT, mask="float32", mask_pattern="rows"),
    "softcap": replace(_PROMPT, softcap=5.0, scores="peaked"),
    "sinks": replace(_PROMPT, sinks=True),
    "packed sequences": replace(_PROMPT, rows="packed", q_lens=(150, 0, 3), kv_lens=(150, 9, 400), spare=5),
    "linear cache": replace(_STEP, cache="linear"),
    "paged cache": _STEP,
    "left padding": replace(_STEP, left_padding=(0, 129, 700)),
    "RoPE, NeoX": replace(_STEP, rope="neox", rope_dim=64),
    "RoPE, GPT-J, partial": replace(_STEP, rope="gptj", rope_dim=32),
    "prefill and decode mixed": replace(_STEP, rows="packed", q_lens=(1, 130, 70), rope="neox", rope_dim=64),
}

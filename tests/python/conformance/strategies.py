"""Draws cases. A feature is one function here: its choices become an axis of the variants, and it draws the rest."""

from dataclasses import dataclass, replace
from itertools import islice
from math import prod
from random import Random
from typing import get_args

from hypothesis import strategies as st

from conformance.variants import Variant, pairwise
from foveal.check.case import Case, Layout, MaskPattern, Scores

FEATURES = []
AXES = {}


@dataclass
class Draft:
    """What a feature may use. Features run in the order of this file, and each sees the case so far."""

    draw: st.DrawFn
    variant: Variant
    budget: int  # of multiplications
    case: Case

    def one_of(self, *values):
        return self.draw(st.sampled_from(values))

    def fixed(self, *values):
        """Like one_of, for what costs a compile: the same in every case of the variant."""
        return Random(f"{self.variant} {values}").choice(values)


def feature(*choices):
    """Registers `strategy(draft, choice)`, which returns fields of the Case. The first choice is the plainest."""

    def register(strategy):
        FEATURES.append(strategy)
        if choices:
            AXES[strategy.__name__] = choices
        return strategy

    return register


@feature("bfloat16", "float16", "float32")
def dtype(d, choice):
    return {"dtype": choice}


HUGE_HEAD_SIZES = [(576, 512), (320, 320)]
HEAD_SIZES = {
    "d128": [(128, 128)],
    "d64": [(64, 64)],
    "wide": [(256, 256), (192, 128), (160, 160), (136, 200), (64, 256)],
    "narrow": [(8, 8), (16, 16), (32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (48, 24), (128, 64)],
    "awkward": [(2, 1), (7, 7), (37, 50), (100, 100), (130, 61), *HUGE_HEAD_SIZES],
}


@feature(*HEAD_SIZES)
def head_size(d, choice):
    must_decode = choice == "awkward" and d.variant["kernel"] == "hopper_decode"
    dim, v_dim = d.fixed(*(HUGE_HEAD_SIZES if must_decode else HEAD_SIZES[choice]))
    return {"dim": dim, "v_dim": v_dim}


PAGE_SIZES = (16, 32, 64), (16, 48, 128, 256), (8, 24, 1, 3, 100)


@feature("dense", "ragged", "linear", "paged")
def storage(d, choice):
    if choice == "dense":
        return {}
    fields = {"spare": d.one_of(0, 1, 19), "bounds": d.one_of(True, False)}
    if choice == "ragged":
        return fields | {"rows": d.one_of("packed", "packed", "padded")}
    page_sizes = d.fixed(*PAGE_SIZES)
    if d.variant["kernel"] == "hopper":
        page_sizes = [size for size in page_sizes if size % 8 == 0]
    return fields | {
        "rows": d.fixed("dense", "packed", "packed", "padded"),
        "cache": choice,
        "page_size": d.one_of(*page_sizes) if choice == "paged" else Case.page_size,
        "append": d.fixed(True, True, True, False),
        "lengths_include_new": d.one_of(False, True),
    }


LENGTHS = (1, 2, 7, 15, 16, 17, 33, 63, 64, 65, 100, 127, 128, 129, 160, 191, 193, 255, 256, 257, 300, 383, 385, 500)
LENGTHS += (513, 640, 777, 1025, 1500, 2049, 3000, 4100, 9000)
MOST_ELEMENTS = 3_000_000


def _extents(d, decodes):
    """Each extent is drawn from the sizes that still fit, in a drawn order, so that each is sometimes the large one."""
    sizes = {
        "batch": (1, 2, 3, 5, 9, 35, 140),
        "kv_heads": (1, 2, 3, 8),
        "group": (1, 2, 3, 4, 7, 8, 16) if decodes else (1, 1, 2, 3, 4, 7, 8),
        "q_len": (1, 1, 1, 2, 4) if decodes else tuple(n for n in LENGTHS if 64 < n < 3000),
        "kv_len": LENGTHS,
    }
    channels = max(d.case.dim + d.case.v_dim, 128)

    def fits(batch, kv_heads, group, q_len, kv_len):
        rows, keys = max(group * q_len, 16), max(kv_len, 128)
        size = prod((batch, kv_heads, channels))
        return size * rows * keys <= d.budget and size * (rows + keys) <= MOST_ELEMENTS

    extents = {name: choices[0] for name, choices in sizes.items()}
    order = d.draw(st.permutations(list(sizes)))
    if d.one_of(True, True, False):
        order = ["kv_len", *(name for name in order if name != "kv_len")]
    for name in order:
        fitting = [n for n in sizes[name] if fits(**extents | {name: n})] or [extents[name]]
        extents[name] = d.one_of(*fitting[d.one_of(0, len(fitting) // 2) if name == "kv_len" else 0 :])
    return extents


def _lengths(d, batch, longest):
    """One is the longest. In a large batch they repeat, which keeps the draw small."""
    length = st.integers(0, longest) | st.sampled_from([0, *(n for n in LENGTHS if n <= longest)])
    others = d.draw(st.lists(length, min_size=min(batch, 7), max_size=min(batch, 7)))
    longest_at = d.draw(st.integers(0, batch - 1))
    return tuple(longest if b == longest_at else others[b % 7] for b in range(batch))


@feature("hopper", "portable", "hopper_decode", "portable_decode")
def kernel(d, choice):
    """Shapes that lead to the family. A ragged prefill mixes with short sequences, which decode takes."""
    case, extents = d.case, _extents(d, decodes=choice.endswith("decode"))
    batch, q_len, kv_len = extents["batch"], extents["q_len"], extents["kv_len"]
    q_lens = (q_len,) * batch if case.rows == "dense" else _lengths(d, batch, q_len)
    kv_lens = _lengths(d, batch, kv_len) if case.keys_are_ragged else (kv_len,) * batch
    if q_len > 4 and d.one_of(False, False, False, True):  # self-attention
        kv_lens = q_lens if case.keys_are_ragged else (q_len,) * batch
    if case.appends:
        kv_lens = tuple(map(max, q_lens, kv_lens))
    return {"kv_heads": extents["kv_heads"], "group": extents["group"], "q_lens": q_lens, "kv_lens": kv_lens}


@feature()
def left_padding(d, _):
    if not d.case.cache or d.one_of(True, True, False):
        return {}
    eighths = _lengths(d, d.case.batch + 1, 8)
    return {"left_padding": tuple(n * share // 8 for n, share in zip(d.case.kv_lens, eighths, strict=False))}


@feature("no_rope", "neox", "gptj")
def rope(d, choice):
    if choice == "no_rope":
        return {}
    step = 8 if has_aligned_rows(d.variant, d.case) else 2
    steps = d.case.dim // step
    return {"rope": choice, "rope_dim": step * d.fixed(steps, steps, max(steps // 2, 1), min(steps, 3))}


@feature("full", "causal", "window", "left_window")
def band(d, choice):
    if choice == "full":
        return {}
    reach = st.sampled_from([0, *(n for n in LENGTHS if n < max(d.case.kv_lens) - 1)])
    left = None if choice == "causal" else d.draw(reach)
    if choice == "left_window":
        return {"window": (left, None)}
    causal = d.one_of(True, True, "top_left", False)
    if not causal:
        return {"window": (left, d.draw(reach))}
    return {"causal": causal, "window": None if left is None else (left, 0)}


@feature("no_mask", "bool_mask", "float_mask")
def mask(d, choice):
    if choice == "no_mask":
        return {}
    return {
        "mask": "bool" if choice == "bool_mask" else d.fixed("float16", "bfloat16", "float32"),
        "mask_axes": d.one_of("bhqk", "bqk", "hqk", "qk", "bk", "k", "bhk", "bhq"),
        "mask_pattern": d.one_of(*get_args(MaskPattern), "blocks"),
        "mask_lowest": choice == "float_mask" and d.one_of(False, True),
    }


@feature("scaled", "softcap", "odd_scale")
def score(d, choice):
    if choice == "odd_scale":
        return {"scale": d.one_of(-0.1, -0.1, -0.5, 0.0)}
    softcap = d.one_of(30.0, 1.0, 5.0) if choice == "softcap" else None
    return {"scale": d.one_of(None, None, 0.03, 0.5), "softcap": softcap}


@feature()
def sinks(d, _):
    return {"sinks": d.one_of(False, False, True)}


@feature("aligned", "unaligned")
def alignment(d, choice):
    fields = {"layout": d.one_of(*get_args(Layout))}
    if choice == "aligned":
        return fields
    awkward = d.fixed(("q",), ("k",), ("v",), ("out",), ("k", "v"), ("q", "k", "v", "out"))
    return fields | {d.fixed("misaligned", "misaligned", "transposed"): (*awkward, "mask")}


@feature()
def values(d, _):
    return {
        "scores": d.one_of("normal", "normal", "normal", "peaked", *get_args(Scores)),
        "lse": d.one_of(True, True, True, False),
        "seed": d.draw(st.integers(0, 999)),
    }


@st.composite
def cases(draw, variant: Variant, budget: int) -> Case:
    draft = Draft(draw, variant, budget, Case())
    for strategy in FEATURES:
        draft.case = replace(draft.case, **strategy(draft, variant.get(strategy.__name__)))
    return draft.case


def possible(variant: Variant) -> bool:
    if variant["rope"] != "no_rope" and variant["storage"] not in ("linear", "paged"):
        return False
    if variant["kernel"] == "hopper" and (variant["dtype"] == "float32" or variant["head_size"] == "awkward"):
        return False
    return variant["alignment"] == "aligned" or variant["kernel"].startswith("portable")


def has_aligned_rows(variant: Variant, case: Case) -> bool:
    """The portable kernel takes all other cases, even those with the shapes of decode."""
    return variant["alignment"] == "aligned" and case.dim % 8 == case.v_dim % 8 == 0


def variants(count: int, seed: int = 0) -> list[Variant]:
    """Some are what models run most, since pairs alone would seldom leave so many features off at once."""
    plainest = {axis: choices[0] for axis, choices in AXES.items()}
    step = plainest | {"kernel": "hopper_decode", "storage": "paged", "rope": "neox", "band": "causal"}
    prompt_axes = {axis: AXES[axis][: None if axis in ("dtype", "head_size", "band") else 1] for axis in AXES}
    prompts = islice(pairwise(prompt_axes, possible, [plainest], seed), count // 8 + 1)
    return list(islice(pairwise(AXES, possible, [step, *prompts], seed), count))

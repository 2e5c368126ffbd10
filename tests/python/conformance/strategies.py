"""Draws cases. A feature is one function here: its choices become an axis of the variants, and it draws the rest."""

from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import get_args

import pytest

from conformance.case import Case, Layout, MaskPattern, Scores
from conformance.drafts import AXES, FEATURES, LENGTHS, Draft, decodes, draw_extents, draw_lengths, feature
from conformance.geometry import Geometry
from conformance.variants import OFF, Variant, candidates, pairwise

st = pytest.importorskip("hypothesis.strategies")


def cached(variant, _=None):
    return variant["storage"] in ("linear", "paged", "read_only")


def paged(variant, _=None):
    return variant["storage"] == "paged"


def must_decode(variant):
    """Such a variant leaves out the few things that would send it to prefill."""
    return decodes(variant) and variant["alignment"] == "aligned"


def may_change_keys(variant):
    return passes_keys(variant) and (cached(variant) or not must_decode(variant))


def passes_keys(variant):
    return variant["storage"] != "read_only"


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
    huge = choice == "awkward" and d.variant["kernel"] == "hopper_decode"
    sizes = HUGE_HEAD_SIZES if huge else HEAD_SIZES[choice]
    if must_decode(d.variant) and d.variant["stored"] != OFF:  # half a row must be a multiple of 16 bytes, for `rope`
        sizes = [(dim, v_dim) for dim, v_dim in sizes if dim % 32 == v_dim % 32 == 0]
    if must_decode(d.variant) and d.variant["dtype"] == "float32" and d.variant["invariant"] != OFF:
        sizes = [(dim, v_dim) for dim, v_dim in sizes if dim <= 320]  # four tiles must fit in shared memory
    if d.variant["stored"] == "nvfp4_cache":
        sizes = [(dim, v_dim) for dim, v_dim in sizes if dim % 32 == v_dim % 16 == 0]
        sizes = [(dim, v_dim) for dim, v_dim in sizes if dim % 64 == v_dim % 64 == 0 or not must_decode(d.variant)]
    dim, v_dim = d.fixed(*sizes)
    return {"dim": dim, "v_dim": v_dim}


PAGE_SIZES = (16, 32, 64), (16, 128, 256), (48, 80), (24, 40, 3, 100), (8, 1)


@feature("dense", "ragged", "linear", "paged", "read_only")
def storage(d, choice):
    if choice == "dense":
        return {}
    fields = {"spare": d.one_of(0, 1, 19), "bounds": d.fixed(True, True, False)}
    if choice == "ragged":
        rows = d.fixed("packed", "packed", "padded", "dense")
        return fields | {"rows": rows, "padded_keys": rows == "dense" or (rows == "padded" and d.one_of(True, False))}
    cache = d.fixed("linear", "paged") if choice == "read_only" else choice
    page_sizes = d.fixed(*PAGE_SIZES)
    if d.variant["kernel"] == "hopper":
        page_sizes = [size for size in page_sizes if size % 8 == 0]
    rows = d.fixed("dense", "packed", "packed", "padded")
    may_be_causal = d.variant["band"] in ("causal", "window") or d.variant["tree"] != OFF
    if rows == "padded" and must_decode(d.variant) and choice != "read_only" and not may_be_causal:
        rows = "packed"  # such an append needs kv_lengths, which decode does not take
    return fields | {
        "rows": rows,
        "cache": cache,
        "page_size": d.one_of(*page_sizes) if cache == "paged" else Case.page_size,
        "append": choice != "read_only",
        "lengths_include_new": d.one_of(False, True),
    }


def hopper_can(variant, choice):
    return choice != "hopper" or (variant["dtype"] != "float32" and variant["head_size"] != "awkward")


@feature("hopper", "portable", "hopper_decode", "portable_decode", needs=hopper_can)
def kernel(d, _):
    """Shapes that lead to the family. A ragged prefill mixes with short sequences, which decode takes."""
    case, extents = d.case, draw_extents(d)
    batch, q_len, kv_len = extents["batch"], extents["q_len"], extents["kv_len"]
    q_lens = (q_len,) * batch if case.rows == "dense" else draw_lengths(d, batch, q_len)
    kv_lens = draw_lengths(d, batch, kv_len) if case.keys_are_ragged else (kv_len,) * batch
    if not decodes(d.variant) and d.one_of(False, False, False, True):  # self-attention
        kv_lens = q_lens if case.keys_are_ragged else (q_len,) * batch
    if case.appends:
        kv_lens = tuple(map(max, q_lens, kv_lens))
    return {"kv_heads": extents["kv_heads"], "group": extents["group"], "q_lens": q_lens, "kv_lens": kv_lens}


@feature("aligned", "unaligned", needs=lambda v, choice: choice == "aligned" or v["kernel"].startswith("portable"))
def alignment(d, choice):
    fields = {"layout": d.one_of(*get_args(Layout))}
    if choice == "aligned":
        return fields
    awkward = d.fixed(("q",), ("k",), ("v",), ("out",), ("k", "v"), ("q", "k", "v", "out"))
    return fields | {d.fixed("misaligned", "misaligned", "transposed"): (*awkward, "mask")}


@feature(OFF, "beams", needs=cached)
def beams(d, _):
    """The longest sequences become the requests."""
    case, width = d.case, d.one_of(2, 3)
    longest = sorted(range(case.batch), key=lambda b: -case.q_lens[b])[: max(case.batch // width, 1)]
    q_lens, kv_lens = (tuple(n[b] for b in sorted(longest * width)) for n in (case.q_lens, case.kv_lens))
    d.case = replace(case, q_lens=q_lens, kv_lens=kv_lens, beam_width=width)
    return {"prompt_lens": d.one_of(None, d.shares_of(kv_lens))}


@feature(OFF, "cross", needs=lambda v, _: cached(v) and passes_keys(v) and not must_decode(v))
def cross(d, _):
    return {"new_lens": d.one_of(d.case.kv_lens, d.shares_of(d.case.kv_lens)), "padded_keys": d.one_of(False, True)}


@feature()
def left_padding(d, _):
    return {"left_padding": d.shares_of(d.case.kv_lens)} if d.case.cache and d.fixed(False, False, True) else {}


@feature(OFF, "v_table", needs=paged)
def v_table(d, _):
    return {"v_table": True}


@feature(OFF, "second_pool", needs=paged)
def second_pool(d, _):
    return {"second_pool": True}


@feature(OFF, "latent", needs=lambda v, _: cached(v) and v["v_table"] == OFF)
def latent(d, _):
    fields = {"latent": True, "v_dim": min(d.case.dim, d.case.v_dim)}
    return fields | {
        name: ("k", *rows) for name in ("misaligned", "transposed") if "v" in (rows := getattr(d.case, name))
    }


@feature(OFF, "shift", needs=cached)
def shift(d, _):
    return {"position_shift": True}


@feature(OFF, "neox", "gptj", needs=lambda v, _: cached(v) or not must_decode(v))
def rope(d, choice):
    case, step = d.case, 8 if has_aligned_rows(d.variant, d.case) else 2
    steps = case.dim // step
    turned = d.fixed(steps, steps, max(steps // 2, 1), min(steps, 3))
    fields = {"rope": choice, "rope_dim": step * turned, "rope_first": step * (steps - turned) * d.fixed(0, 1)}
    fields["cos_and_sin"] = d.fixed(None, None, "like_q", "float32")
    if case.latent and case.position_shift:  # V must lie before the rotated channels
        first = step * max(steps // 2, 1)
        if first + step > case.dim:
            return {}
        fields |= {"rope_first": first, "rope_dim": step * steps - first, "v_dim": min(case.v_dim, first)}
    return fields


def positions_can(variant, choice):
    """Without a cache, positions need as many keys as queries, which decode never has."""
    by_token = variant["shift"] == variant["cross"] == OFF and (cached(variant) or not decodes(variant))
    return variant["rope"] != OFF and (by_token or choice == "offsets")


@feature(OFF, "ids", "axes", "offsets", needs=positions_can)
def positions(d, choice):
    if not d.case.rope:
        return {}
    if choice == "offsets":
        offsets = d.one_of(True, True, False)
        return {"position_offsets": offsets, "rope_tables": not offsets or d.one_of(False, True)}
    fields = {"positions": choice, "position_offsets": d.one_of(False, True), "rope_tables": d.one_of(False, True)}
    if not d.case.cache:
        rows = "dense" if d.variant["storage"] == "dense" else "packed"
        fields |= {"kv_lens": d.case.q_lens, "rows": rows, "padded_keys": False}
    return fields


@feature(OFF, "qkv_bias")
def qkv_bias(d, _):
    choices = ("qk", "k") if d.case.latent else ("qkv", "qkv", "qv", "k")
    return {"qkv_bias": d.fixed(*choices) if may_change_keys(d.variant) else "q"}


@feature(OFF, "qk_norm")
def qk_norm(d, _):
    choices = ("qk", "qk", "q", "k") if d.case.latent else ("qk", "qk", "q", "k", "qkv", "v")
    operands = d.fixed(*choices) if may_change_keys(d.variant) else "q"
    return {"qk_norm": operands, "across_heads": d.fixed(False, False, True)}


@feature(OFF, "logn")
def logn(d, _):
    return {"logn": True}


@feature(OFF, "int8", "fp8")
def precision(d, choice):
    return {"precision": choice}


def stored_can(variant, choice):
    if choice == "nvfp4_cache" and (variant["second_pool"] != OFF or variant["head_size"] == "awkward"):
        return False
    if choice in ("e5m2_cache", "nvfp4_cache") and decodes(variant) and variant["shift"] != OFF:
        return False
    if choice != "e4m3_inputs":
        return cached(variant) and not (must_decode(variant) and variant["dtype"] == "float32")
    transforms = {variant[axis] for axis in ("rope", "qkv_bias", "qk_norm", "logn")} != {OFF}
    return not (cached(variant) or transforms or decodes(variant))


CACHES = {"e4m3_cache": "float8_e4m3fn", "e5m2_cache": "float8_e5m2", "int8_cache": "int8"}
CACHES["nvfp4_cache"] = "float4_e2m1fn_x2"


@feature(OFF, *CACHES, "e4m3_inputs", needs=stored_can)
def stored(d, choice):
    return {
        "stored": CACHES.get(choice, "float8_e4m3fn"),
        "dtype": "bfloat16" if choice == "e4m3_inputs" and d.case.dtype == "float32" else d.case.dtype,
    }


@feature(OFF, "e4m3_out", "nvfp4_out")
def output(d, choice):
    whole_blocks = d.case.v_dim // 16 * 16
    return {"output": "nvfp4", "v_dim": whole_blocks} if choice == "nvfp4_out" and whole_blocks else {"output": "e4m3"}


@feature()
def scales(d, _):
    absent = "" if d.case.stored == "int8" else None
    fields = {"grouped_q_scale": d.one_of(False, True)} if d.case.has_e4m3_inputs else {}
    return fields | {"scale_axes": d.one_of("h", "bh", "", absent)} if d.case.stored or d.case.output else {}


@feature()
def fused(d, _):
    case = d.case
    self_attention = case.q_lens == case.kv_lens and case.rows != "padded" and not case.padded_keys
    same_rows = (case.append and not case.new_lens and not case.latent) if case.cache else self_attention
    return {
        "fused": same_rows and case.dim == case.v_dim and d.variant["alignment"] == "aligned" and d.one_of(False, True)
    }


def _reach(d):
    return d.one_of(0, *(n for n in LENGTHS if n < max(d.case.kv_lens) - 1))


@feature(OFF, "causal", "window", "left_window")
def band(d, choice):
    left = None if choice == "causal" else _reach(d)
    if choice == "left_window":
        return {"window": (left, None)}
    causal = d.one_of(True, True, "top_left", False)
    if not causal:
        return {"window": (left, _reach(d))}
    return {"causal": causal, "window": None if left is None else (left, 0)}


@feature(OFF, "chunk")
def chunk(d, _):
    return {"chunk": _reach(d) + d.one_of(1, 0) or 1}


@feature(OFF, "block_sparse")
def block_sparse(d, _):
    return {"block_sparse": (d.one_of(64, 16, 128, 5, 100), d.one_of(1, 2, 4), d.one_of(2, 3, 8), d.one_of(0, 1, 5))}


@feature(OFF, "prefix", needs=lambda v, _: v["band"] in ("causal", "window") or v["chunk"] != OFF)
def prefix(d, _):
    return {"prefix_lens": d.one_of(d.shares_of(d.case.kv_lens), tuple(max(n - 1, 0) for n in d.case.kv_lens))}


@feature(OFF, "sink_tokens", needs=lambda v, _: v["band"].endswith("window") or v["chunk"] != OFF)
def sink_tokens(d, _):
    count, (left, right) = d.one_of(4, 1, 16, 70), d.case.window or (None, None)
    return {"sink_tokens": count, "window": d.case.window and (None if left is None else left + count, right)}


@feature(OFF, "tree", needs=lambda v, _: v["cross"] == OFF)
def tree(d, _):
    case = d.case
    kv_lens = tuple(map(max, case.q_lens, case.kv_lens)) if case.keys_are_ragged else (max(case.q_lens + case.kv_lens),)
    return {
        "tree": d.one_of("depths", "depths", "words"),
        "causal": bool(case.causal),
        "kv_lens": (kv_lens * case.batch)[: case.batch],
    }


def ring_can(variant, _):
    bounded = variant["band"].endswith("window") or variant["chunk"] != OFF
    return cached(variant) and (bounded or not (must_decode(variant) and passes_keys(variant)))


@feature(OFF, "ring", needs=ring_can)
def ring(d, _):
    """The ring barely holds the stored tokens that the call sees, so that new tokens overwrite some."""
    case, g = d.case, Geometry(d.case)
    size = int(((g.first_new - g.left_edge(g.diagonal).maximum(g.sink_end)) * (g.q_lens > 0)).max())
    if must_decode(d.variant) and case.append:  # just large enough that none does
        left = case.window[0] if case.window else None
        size = max(size, max(case.q_lens) + (case.chunk - 1 if left is None else left - case.sink_tokens))
    return {"ring": (max(size, 1) + d.one_of(0, 0, 1, 5, 64), case.sink_tokens + d.one_of(0, 0, 12))}


@feature()
def mask_shape(d, _):
    return (
        {
            "mask_axes": d.one_of("bhqk", "bqk", "hqk", "qk", "bk", "k", "bhk", "bhq"),
            "mask_pattern": d.one_of(*get_args(MaskPattern), "blocks"),
        }
        if {d.variant[axis] for axis in ("mask", "bit_mask", "block_map", "key_list")} != {OFF}
        else {}
    )


@feature(OFF, "bool_mask", "float_mask")
def mask(d, choice):
    if choice == "bool_mask":
        return {"mask": "bool"}
    return {"mask": d.fixed("float16", "bfloat16", "float32"), "mask_lowest": d.one_of(False, True)}


@feature(OFF, "bit_rows", "bit_fragments")
def bit_mask(d, choice):
    return {"bit_mask": "rows" if choice == "bit_rows" else "tensorrt_llm"}


@feature(OFF, "block_map")
def block_map(d, _):
    return {"block_map": (d.one_of(128, 64, 1, 50), d.one_of(128, 64, 256, 7))}


@feature(OFF, "key_list", needs=lambda v, _: v["kernel"] == "portable" and v["stored"] != "e4m3_inputs")
def key_list(d, _):
    return {
        "key_list": (d.fixed(1, 1, 3, 64, 100, 200), d.one_of(1, 4, 7, 64, 128)),
        "list_heads": d.one_of("one", "kv_heads", "heads"),
        "list_counts": d.one_of(False, True),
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


@feature(OFF, "alibi")
def alibi(d, _):
    return {
        "alibi": d.one_of("h", "bh"),
        "alibi_scaled": d.one_of(False, True),
        "alibi_symmetric": d.fixed(False, True),
    }


@feature(OFF, "t5_buckets", "t5_table")
def relative_bias(d, choice):
    fields = {"relative_bias": d.fixed("bfloat16", "float16", "float32")}
    if choice == "t5_table":
        return fields
    return fields | {"buckets": d.one_of((32, 128), (16, 40), (64, 1000)), "bidirectional": d.one_of(False, True)}


@feature(OFF, "gate")
def gate(d, _):
    fields = {"gate": d.fixed(d.case.dtype, "bfloat16", "float32"), "gate_per_head": d.fixed(False, False, True)}
    return fields | ({"misaligned": (*d.case.misaligned, "gate")} if d.variant["alignment"] == "unaligned" else {})


def invariant_can(variant, _):
    """Hopper's kernel gets an invariant call on an 8-bit cache only if its keys are copied anyway."""
    is_copied = variant["ring"] != OFF or variant["beams"] != OFF
    return variant["kernel"] != "hopper" or not variant["stored"].endswith("cache") or is_copied


@feature(OFF, "invariant", needs=invariant_can)
def invariant(d, _):
    return {"batch_invariant": True}


@feature()
def values(d, _):
    """A norm would undo huge scores. With logn or 8 bits, their rounding error would hide any fault."""
    huge = () if d.case.qk_norm or d.case.logn else get_args(Scores)
    if d.case.precision and not decodes(d.variant):
        huge = "offset", "offset", *(kind for kind in huge if kind in ("spike", "low"))
    return {
        "scores": d.one_of("normal", "normal", "normal", "peaked", *huge),
        "lse": d.one_of(True, True, True, False),
        "seed": d.draw(st.integers(0, 999)),
    }


@st.composite
def cases(draw, variant: Variant, budget: int) -> Case:
    draft = Draft(draw, variant, budget, Case())
    for strategy in FEATURES:
        draft.feature = strategy.__name__
        if (choice := variant.get(draft.feature)) != OFF:
            fields = strategy(draft, choice)
            draft.case = replace(draft.case, **fields)
    return draft.case


def has_aligned_rows(variant: Variant, case: Case) -> bool:
    """The portable kernel takes all other cases, even those with the shapes of decode."""
    return variant["alignment"] == "aligned" and case.dim % 8 == case.v_dim % 8 == 0


@cache
def variants(count: int, seed: int = 0) -> list[Variant]:
    """First what models run most, then every pair, which takes variants with most features on, then plainer ones."""
    plainest = {name: axis.choices[0] for name, axis in AXES.items()}
    step = plainest | {"kernel": "hopper_decode", "storage": "paged", "rope": "neox", "band": "causal"}
    varied = "dtype", "head_size", "band"
    prompt_axes = {name: replace(a, choices=a.choices[: None if name in varied else 1]) for name, a in AXES.items()}
    prompts = islice(pairwise(prompt_axes, [plainest], seed), count // 12 + 1)
    # Where products or outputs have 8 bits, limits are too wide to count as a test of the other pairs.
    fine = {"precision": (OFF,), "stored": (OFF, *CACHES), "output": (OFF,)}
    fine_axes = AXES | {name: replace(AXES[name], choices=choices) for name, choices in fine.items()}
    every_pair = pairwise(AXES, list(pairwise(fine_axes, [step, *prompts], seed)), seed)
    return list(islice(chain(every_pair, candidates(AXES, seed, mostly_off=True)), count))

"""A case as it is being drawn, the register of features, and sizes that fit a budget."""

from dataclasses import dataclass
from math import prod
from random import Random

import pytest

from conformance.case import Case
from conformance.variants import OFF, Axis, Variant

st = pytest.importorskip("hypothesis.strategies")

FEATURES = []
AXES = {}

LENGTHS = (1, 2, 7, 15, 16, 17, 33, 63, 64, 65, 100, 127, 128, 129, 160, 191, 193, 255, 256, 257, 300, 383, 385, 500)
LENGTHS += (513, 640, 777, 1025, 1500, 2049, 3000, 4100, 9000)
MOST_ELEMENTS = 3_000_000


@dataclass
class Draft:
    """What a feature may use. Features run in the order of strategies.py, and each sees the case so far."""

    draw: st.DrawFn
    variant: Variant
    budget: int  # of multiplications
    case: Case
    feature: str = ""

    def one_of(self, *values):
        return self.draw(st.sampled_from(values))

    def fixed(self, *values):
        """Like one_of, for what costs a compile: the same in every case of the variant."""
        return Random(f"{self.variant} {self.feature} {values}").choice(values)

    def shares_of(self, lengths):
        """From none to all of each length. The beams of a request get the same."""
        eighths, width = draw_lengths(self, len(lengths) + 1, 8), self.case.beam_width or 1
        return tuple(n * eighths[b // width] // 8 for b, n in enumerate(lengths))


def feature(*choices, needs=lambda variant, choice: True):
    """Registers `strategy(draft, choice)`, which returns fields of the Case.

    The first choice is the plainest, and a strategy is not called for OFF. `needs` says whether any other choice has a
    meaning beside those of the features above it.
    """

    def register(strategy):
        FEATURES.append(strategy)
        if choices:
            AXES[strategy.__name__] = Axis(choices, lambda variant, choice: choice == OFF or needs(variant, choice))
        return strategy

    return register


def decodes(variant):
    return variant["kernel"].endswith("decode")


def draw_extents(d):
    """Each extent is drawn from the sizes that still fit, in a drawn order, so that each is sometimes the large one.

    Decode has a kernel for each count of rows and size of cluster, so a variant that can reach it has two shapes.
    """
    reaches_decode = decodes(d.variant) or (d.case.cache and d.case.rows != "dense")
    shape = d.draw(st.integers(0, 1 if reaches_decode else 999))
    random, drafts = Random(f"{d.variant} {shape}"), (2, 3, 4, 9, 16) + (30,) * (d.variant["tree"] != OFF)
    sizes = {
        "batch": (1, 2, 3, 5, 9, 35, 140),
        "kv_heads": (1, 2, 3, 8),
        "group": (1, 2, 3, 4, 7, 8, 16) if decodes(d.variant) else (1, 1, 2, 3, 4, 7, 8),
        "q_len": (drafts if shape else (1,)) if decodes(d.variant) else tuple(n for n in LENGTHS if 64 < n < 3000),
        "kv_len": tuple(n for n in LENGTHS if n < 1000 or d.variant["relative_bias"] != "t5_table"),
    }
    channels = max(d.case.dim + d.case.v_dim, 128)

    def fits(batch, kv_heads, group, q_len, kv_len):
        rows, keys = max(group * q_len, 16), max(kv_len, 128)
        size = prod((batch, kv_heads, channels))
        work = size * rows * max(keys, q_len // 4)  # the keys may yet become as many as the queries
        return work <= d.budget and size * (rows + keys) <= MOST_ELEMENTS

    extents = {name: choices[0] for name, choices in sizes.items()}
    order = random.sample(list(sizes), len(sizes))
    if random.random() < 2 / 3:
        order.sort(key=lambda name: name != "kv_len")
    for name in order:
        fitting = [n for n in sizes[name] if fits(**extents | {name: n})] or [extents[name]]
        extents[name] = random.choice(fitting[len(fitting) // 2 if name == "kv_len" else 0 :])
    shorter = d.one_of(*(n for n in LENGTHS if n <= extents["kv_len"]))
    return extents | {"kv_len": d.one_of(extents["kv_len"], shorter)}


def draw_lengths(d, batch, longest):
    """One is the longest. In a large batch they repeat, which keeps the draw small."""
    length = st.integers(0, longest) | st.sampled_from([0, *(n for n in LENGTHS if n <= longest)])
    others = d.draw(st.lists(length, min_size=min(batch, 7), max_size=min(batch, 7)))
    longest_at = d.draw(st.integers(0, batch - 1))
    return tuple(longest if b == longest_at else others[b % 7] for b in range(batch))

"""Variants: the choices that cost a kernel compile. They are few, so they are picked to cover every pair of choices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from random import Random

Variant = dict[str, str]
CANDIDATES = 3000


def pairs_of(variant: Variant) -> set:
    return set(combinations(variant.items(), 2))


def pairwise(
    axes: Mapping[str, Sequence[str]], possible: Callable[[Variant], bool], first: Sequence[Variant], seed: int
) -> Iterator[Variant]:
    """Yields `first`, then always the candidate with the most pairs not yet seen. When all are seen it starts anew."""
    random, bit_of = Random(seed), {}

    def bits(pairs: set) -> int:
        return sum(bit_of.setdefault(pair, 1 << len(bit_of)) for pair in pairs)

    drawn = ({axis: random.choice(choices) for axis, choices in axes.items()} for _ in range(CANDIDATES))
    candidates = {bits(pairs_of(variant)): variant for variant in drawn if possible(variant) and variant not in first}
    yield from first
    unseen = ~bits(set().union(*map(pairs_of, first)))
    while candidates:
        best = max(candidates, key=lambda pairs: (pairs & unseen).bit_count())
        unseen = unseen & ~best if unseen & best else ~best
        yield candidates.pop(best)

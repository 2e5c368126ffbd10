"""Variants: the choices that cost a kernel compile. They are few, so they are picked to cover every pair of choices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random

Variant = dict[str, str]
OFF = "off"
CANDIDATES = 2000


@dataclass(frozen=True)
class Axis:
    choices: Sequence[str]
    allows: Callable[[Variant, str], bool]  # given the choices of the axes before it


def pairs_of(variant: Variant) -> set:
    return set(combinations(variant.items(), 2))


def candidates(axes: Mapping[str, Axis], seed: int, mostly_off: bool = False) -> Iterator[Variant]:
    random = Random(seed)
    for _ in range(CANDIDATES):
        variant = {}
        for name, axis in axes.items():
            allowed = [choice for choice in axis.choices if axis.allows(variant, choice)]
            if not allowed:
                break
            variant[name] = OFF if mostly_off and OFF in allowed and random.random() < 0.7 else random.choice(allowed)
        else:
            yield variant


def pairwise(axes: Mapping[str, Axis], first: Sequence[Variant], seed: int) -> Iterator[Variant]:
    """Yields `first`, then always a variant with many pairs not yet seen, until all are seen."""
    every = [(name, choice) for name, axis in axes.items() for choice in axis.choices]
    number = {item: n for n, item in enumerate(every)}

    def bits(variant: Variant) -> int:
        """A square of bits, with one for each pair of choices."""
        row = sum(1 << number[item] for item in variant.items())
        return sum(row << len(every) * number[item] for item in variant.items())

    def gain(pairs: int) -> int:
        return (pairs & unseen).bit_count()

    def improved(variant: Variant) -> Variant:
        for name, choice in every:
            changed = variant | {name: choice}
            if gain(bits(changed)) > gain(bits(variant)) and all(
                axes[n].allows(changed, c) for n, c in changed.items()
            ):
                variant = changed
        return variant

    pool, unseen = {bits(variant): variant for variant in candidates(axes, seed)}, -1
    for variant in first:
        unseen &= ~bits(variant)
        yield variant
    while any(map(gain, pool)):
        best = improved(pool[max(pool, key=gain)])
        unseen &= ~bits(best)
        yield best

"""The arguments of a call as flat tuples. The binding and the torch ops take their fields in this order."""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""A torch tensor or a NumPy array."""

# The values of foveal::Causal and of foveal::Rope::Style.
ALIGNMENTS = {"bottom_right": 1, "top_left": 2}
ROPE_STYLES = {"neox": 0, "gptj": 1}


class Options(NamedTuple):
    q_offsets: Array | None
    kv_offsets: Array | None
    q_lengths: Array | None
    max_q_len: int | None
    max_kv_len: int | None
    causal: int
    window_left: int | None
    window_right: int | None
    mask: Array | None
    scale: float | None
    softcap: float | None
    sinks: Array | None


class Cache(NamedTuple):
    """What only cached attention takes."""

    k: Array
    v: Array
    lengths: Array
    page_table: Array | None
    left_padding: Array | None
    lengths_include_new: bool
    rope_table: Array | None
    rope_style: int
    state: Array


# The core checks the operands after their results are allocated, so these two accept operands of any shape.


def out_shape(q: Array, v: Array | None, cache: Cache | None) -> tuple[int, ...]:
    values = v if cache is None else cache.v
    return (*q.shape[:-1], *getattr(values, "shape", ())[-1:])


def lse_shape(q: Array) -> tuple[int, ...]:
    """[B, H, S] for [B, S, H, D], and [H, T] for [T, H, D]."""
    shape = tuple(q.shape)
    return shape[:-3] + shape[-2:-1] + shape[-3:-2]

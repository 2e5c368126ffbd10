"""The arguments of a call, as the binding and the torch ops take them."""

from typing import Any, TypeAlias

from foveal import _core

Array: TypeAlias = Any
"""A torch tensor, a NumPy array or another DLPack array, or None where it is optional."""

OutAndLse: TypeAlias = tuple[Array, Array]

Scale: TypeAlias = Array | float
"""A float32 array, or a number."""

Options: TypeAlias = dict[str, Any]
"""The options that a call gives, and its cache: arrays and numbers, by flat names such as "rope.table"."""

Group: TypeAlias = tuple[tuple[type, ...], dict[str, str], int]
"""A dataclass of options: its known classes, the flat name of each field, and how many first fields are required."""

CACHE_POOLS = tuple(name for name, option in _core.SCHEMA.items() if option.written == "by_append")
"""What an append writes."""

BLOCK_SCALES = "cache.k_block_scales", "cache.v_block_scales"
"""Those of an NVFP4 cache, whose pools have two channels in an element."""

INDICES, WEIGHTS, SCALES = (
    frozenset(name for name, option in _core.SCHEMA.items() if option.contents == contents)
    for contents in ("indices", "weights", "scale")
)

INT32_BOUNDS = (-(2**31), 2**31 - 1)

INDEX_BOUNDS = dict.fromkeys(INDICES, INT32_BOUNDS) | dict.fromkeys(
    ("cache.page_table", "cache.v_page_table"), (-(2**31) - 1, 2**31 + 2**30)
)
"""Clamp an int64 on its way to int32. A value keeps its sign. A page id keeps its bit 31, and a bad id stays bad."""


def option_dtypes(int32: Any, float32: Any) -> dict[str, Any]:
    """The dtype with which each option needs no conversion. A choice always needs one, from its name to its index."""
    choices = {name: None for name, option in _core.SCHEMA.items() if option.kind == "choice" and name != "causal"}
    return choices | dict.fromkeys(INDICES, int32) | dict.fromkeys(WEIGHTS | SCALES, float32)


def check_positive(name: str, count: int) -> None:
    if not hasattr(count, "__index__") or getattr(count, "ndim", 0) != 0:
        raise TypeError(f"{name} is a {type(count).__name__}; pass a whole number")
    if count < 1:
        raise ValueError(f"{name} is {count}; pass at least 1")


# The core checks the operands after their results are allocated, so these two accept operands of any shape.


def out_shape(q: Array, v: Array | None, options: Options) -> tuple[int, ...]:
    # Slicing a tuple takes a fraction of the time of slicing a torch.Size.
    channels = tuple(getattr(options.get("cache.v", v), "shape", ()))[-1:]
    return tuple(q.shape)[:-1] + (tuple(2 * n for n in channels) if BLOCK_SCALES[0] in options else channels)


def page_size_of(table: Array, pool: Array) -> Any:
    """For find_prefixes, which passes the core no pool. Its result is allocated before the core sees the table."""
    for name, array, rank in ("cache.page_table", table, 2), ("cache.k", pool, 4):
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} is a {type(array).__name__}; pass arrays of one library")
        if len(array.shape) != rank:
            raise ValueError(f"{name} has shape {list(array.shape)}; in a paged cache it has {rank} axes")
    return pool.shape[1]


def prefixes_shape(table: Array) -> tuple[int, int, int]:
    return table.shape[0], _core.PREFIX_LEVELS, 2


def lse_shape(q: Array) -> tuple[int, ...]:
    """[B, H, S] for [B, S, H, D], and [H, T] for [T, H, D]."""
    shape = tuple(q.shape)
    return shape[:-3] + shape[-2:-1] + shape[-3:-2]

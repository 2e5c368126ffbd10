"""Turns a call's keyword arguments into flat options: `rope=Rope(table)` becomes {"rope.table": table, ...}.

An option that the binding can take as it is needs no mention here.
"""

from collections.abc import Callable
from dataclasses import MISSING, fields
from types import ModuleType
from typing import Any, TypeAlias

from foveal._api._cache import Beams, KVCache, Ring
from foveal._api._options import Alibi, BitMask, BlockMap, BlockSparse, QKNorm, RelativeBias, Tree
from foveal._api._rope import Rope
from foveal._runtime._arguments import Array, Options

# Adds a value, which is not None, to the options under a name.
_Adder: TypeAlias = Callable[[Options, str, Any, ModuleType], None]

# The values of foveal::Causal.
NOT_CAUSAL, BOTTOM_RIGHT, TOP_LEFT = range(3)

_SCALES = ("qkv_scales.q", "qkv_scales.k", "qkv_scales.v", "out_scale")


def flatten(given: dict[str, Any], cache: KVCache | None, q: Array, framework: ModuleType) -> Options:
    options: Options = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in _ADDERS:
            _ADDERS[name](options, name, value, framework)
        else:
            options[name] = value
    if cache is not None:
        _add_cache(options, cache, framework)
    if "qkv_scales" in given or "out_scale" in given:
        for name in _SCALES:
            if name in options:
                options[name] = framework.as_scale(options[name], q)
    if "rope.table" in options:
        framework.move_beside(q, options, ("rope.table", "rope.axes"), given["rope"]._copies)
    if "alibi.slopes" in options:
        framework.move_beside(q, options, ("alibi.slopes",), given["alibi"]._copies)
    return options


def _indices(options: Options, name: str, value: Array, framework: ModuleType) -> None:
    options[name] = framework.as_int32(value)


def _weights(options: Options, name: str, value: Array, framework: ModuleType) -> None:
    options[name] = framework.as_float32(value)


def _choice(*names: str | None) -> _Adder:
    """`names` are in the order of the C++ enum."""

    def add(options: Options, name: str, value: str, framework: ModuleType) -> None:
        if value not in names:
            raise ValueError(f"{name} is {value!r}; use {' or '.join(map(repr, names))}")
        options[name] = names.index(value)

    return add


def _causal(options: Options, name: str, value: bool | str, framework: ModuleType) -> None:
    if not isinstance(value, str):
        options[name] = BOTTOM_RIGHT if value else NOT_CAUSAL
    elif value in ("bottom_right", "top_left"):
        options[name] = BOTTOM_RIGHT if value == "bottom_right" else TOP_LEFT
    else:
        raise ValueError(f"causal is {value!r}; use True, False, 'bottom_right' or 'top_left'")


def _window(options: Options, name: str, value: Any, framework: ModuleType) -> None:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        _add_parts(options, ("window.left", "window.right"), value)
    elif isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"window is {value!r}; pass a number of keys, or a pair (left, right)")
    elif value < 1:
        raise ValueError(f"window is {value}; it counts a query's own key, so pass at least 1, or None for no window")
    else:
        options["window.left"], options["window.right"] = value - 1, 0


def _qkv(plural: str) -> _Adder:
    def add(options: Options, name: str, value: Any, framework: ModuleType) -> None:
        if not isinstance(value, (tuple, list)) or len(value) != 3:
            raise TypeError(
                f"{name} is a {type(value).__name__}; pass three {plural} (q, k, v), of which any may be None"
            )
        _add_parts(options, (f"{name}.q", f"{name}.k", f"{name}.v"), value)

    return add


def _add_parts(options: Options, names: tuple[str, ...], parts: Any) -> None:
    for name, part in zip(names, parts, strict=True):
        if part is not None:
            options[name] = part


def _group(name: str, kind: type, **adders: _Adder) -> _Adder:
    """Adds the fields of a dataclass. One that has no adder goes as it is."""
    parts = [(f.name, f"{name}.{f.name}", adders.get(f.name), f.default is MISSING) for f in fields(kind) if f.init]

    def add(options: Options, name: str, group: Any, framework: ModuleType) -> None:
        if not isinstance(group, kind):
            raise TypeError(f"{name} is a {type(group).__name__}; pass a foveal.{kind.__name__}")
        for part, flat_name, add_part, is_required in parts:
            value = getattr(group, part)
            if value is None or value is False:
                if is_required:
                    raise TypeError(f"{flat_name} is {value}; a {kind.__name__} needs it")
            elif add_part is None:
                options[flat_name] = value
            else:
                add_part(options, flat_name, value, framework)

    return add


_ring = _group("cache.ring", Ring)
_beams = _group("cache.beams", Beams, indirection=_indices, prompt_lengths=_indices)


def _add_cache(options: Options, cache: KVCache, framework: ModuleType) -> None:
    """Every step of decode pays for this, and a loop over the fields takes three times as long."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass a foveal.KVCache")
    if cache.k is None or cache.v is None or cache.lengths is None:
        missing = "k" if cache.k is None else "v" if cache.v is None else "lengths"
        raise TypeError(f"cache.{missing} is None; a KVCache needs it")
    options["cache.k"] = cache.k
    options["cache.v"] = cache.v
    options["cache.lengths"] = framework.as_int32(cache.lengths)
    if cache.page_table is not None:
        options["cache.page_table"] = framework.as_int32(cache.page_table)
    if cache.left_padding is not None:
        options["cache.left_padding"] = framework.as_int32(cache.left_padding)
    if cache.lengths_include_new:
        options["cache.lengths_include_new"] = True
    if cache.v_page_table is not None:
        options["cache.v_page_table"] = framework.as_int32(cache.v_page_table)
    if cache.second_k is not None or cache.second_v is not None:
        _add_parts(options, ("cache.second_k", "cache.second_v"), (cache.second_k, cache.second_v))
    if cache.ring is not None:
        _ring(options, "cache.ring", cache.ring, framework)
        options["cache.ring"] = True
    if cache.position_shift:
        options["cache.position_shift"] = True
    if cache.beams is not None:
        _beams(options, "cache.beams", cache.beams, framework)
    if cache.k_scale is not None:
        options["cache.k_scale"] = framework.as_scale(cache.k_scale, cache.k)
    if cache.v_scale is not None:
        options["cache.v_scale"] = framework.as_scale(cache.v_scale, cache.k)
    if cache._status is not None:
        options["status"] = cache._status


_ADDERS: dict[str, _Adder] = {
    "q_offsets": _indices,
    "kv_offsets": _indices,
    "q_lengths": _indices,
    "kv_lengths": _indices,
    "qkv_bias": _qkv("biases"),
    "qk_norm": _group("qk_norm", QKNorm, q=_weights, k=_weights),
    "logn": _weights,
    "rope": _group("rope", Rope, style=_choice("neox", "gptj"), axes=_indices),
    "positions": _indices,
    "position_offsets": _indices,
    "causal": _causal,
    "window": _window,
    "prefix_lengths": _indices,
    "block_sparse": _group("block_sparse", BlockSparse),
    "block_map": _group("block_map", BlockMap),
    "bit_mask": _group("bit_mask", BitMask, layout=_choice("rows", "tensorrt_llm"), first_rows=_indices),
    "tree": _group("tree", Tree, depths=_indices),
    "sinks": _weights,
    "alibi": _group("alibi", Alibi, slopes=_weights),
    "relative_bias": _group("relative_bias", RelativeBias),
    "precision": _choice(None, "8bit", "fp8"),
    "qkv_scales": _qkv("scales"),
}

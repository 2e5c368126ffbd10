"""Turns keywords into the flat options of the core's schema: `rope=Rope(table)` gives {"rope.table": table, ...}.

A keyword that has its flat name needs no mention here, and neither does a field of a group or of the cache.
"""

import sys
from dataclasses import MISSING, fields
from typing import Any

from foveal import _core
from foveal._api._cache import Beams, KVCache, Ring
from foveal._api._options import Alibi, BitMask, BlockMap, BlockSparse, KeyList, QKNorm, RelativeBias, Sol, Tree
from foveal._api._rope import Rope
from foveal._runtime._arguments import INDEX_BOUNDS, INDICES, SCALES, WEIGHTS, Array, Group, Options
from foveal._runtime._frameworks import Framework, is_dynamo_compiling

NOT_CAUSAL, BOTTOM_RIGHT, TOP_LEFT = map(_core.SCHEMA["causal"].choices.index, ("none", "bottom_right", "top_left"))

# Python says None for the native precision, and has more ways to say `causal`.
_CHOICES: dict[str, tuple[str | None, ...]] = {
    name: tuple(None if choice == "native" else choice for choice in option.choices)
    for name, option in _core.SCHEMA.items()
    if option.kind == "choice" and name != "causal"
}


def flatten(given: dict[str, Any], cache: KVCache | None, q: Array, framework: Framework) -> Options:
    options: Options = {}
    is_traced = is_dynamo_compiling()
    for name, value in given.items():
        if value is None:
            continue
        if name in _SPELLINGS:
            _SPELLINGS[name](options, name, value)
        elif name not in _GROUPS:
            options[name] = value
        elif is_traced or not _core.add_fields(options, value, _GROUPS[name]):
            _add_fields(options, name, value)
    if cache is not None:
        if is_traced or not _core.add_fields(options, cache, _GROUPS["cache"]):
            _add_fields(options, "cache", cache)
        if cache.ring is not None:
            _add_fields(options, "cache.ring", cache.ring)
            options["cache.ring"] = True
        if cache.beams is not None:
            _add_fields(options, "cache.beams", options.pop("cache.beams"))

    for name in list(options) if is_traced else _core.names_to_convert(options, framework.OPTION_DTYPES):
        if name in _CHOICES:
            if options[name] not in _CHOICES[name]:
                raise ValueError(f"{name} is {options[name]!r}; use {' or '.join(map(repr, _CHOICES[name]))}")
            options[name] = _CHOICES[name].index(options[name])
        elif name in INDICES:
            options[name] = framework.as_int32(options[name], INDEX_BOUNDS[name])
        elif name in WEIGHTS:
            options[name] = framework.as_float32(options[name])
        elif name in SCALES:
            options[name] = framework.as_scale(options[name], q)
    if "rope.table" in options:
        framework.move_to_device_of(q, options, ("rope.table", "rope.axes"), given["rope"]._copies)
    elif "rope.cos" in options:
        framework.move_to_device_of(q, options, ("rope.cos", "rope.sin", "rope.axes"), given["rope"]._copies)
    if "alibi.slopes" in options:
        framework.move_to_device_of(q, options, ("alibi.slopes",), given["alibi"]._copies)
    if "sparsity.keep" in options:
        framework.move_to_device_of(q, options, ("sparsity.keep",), given["sparsity"]._copies)
    return options


def _causal(options: Options, name: str, value: bool | str) -> None:
    if value is True or not isinstance(value, str):
        options[name] = BOTTOM_RIGHT if value else NOT_CAUSAL
    elif value in ("bottom_right", "top_left"):
        options[name] = BOTTOM_RIGHT if value == "bottom_right" else TOP_LEFT
    else:
        raise ValueError(f"causal is {value!r}; use True, False, 'bottom_right' or 'top_left'")


def _window(options: Options, name: str, value: Any) -> None:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        _add_parts(options, ("window.left", "window.right"), value)
    elif isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"window is {value!r}; pass a number of keys, or a pair (left, right)")
    elif value < 1:
        raise ValueError(f"window is {value}; it counts a query's own key, so pass at least 1, or None for no window")
    else:
        options["window.left"], options["window.right"] = value - 1, 0


def _qkv(options: Options, name: str, value: Any) -> None:
    if not isinstance(value, (tuple, list)) or len(value) != 3:
        plural = "biases" if name == "qkv_bias" else "scales"
        raise TypeError(f"{name} is a {type(value).__name__}; pass three {plural} (q, k, v), of which any may be None")
    _add_parts(options, (f"{name}.q", f"{name}.k", f"{name}.v"), value)


def _add_parts(options: Options, names: tuple[str, ...], parts: Any) -> None:
    for name, part in zip(names, parts, strict=True):
        if part is not None:
            options[name] = part


def _add_fields(options: Options, name: str, group: Any) -> None:
    """What `_core.add_fields` does for plain cases, in a way that torch.compile can trace, and with the errors."""
    kinds, names, required = _GROUPS[name]
    if not isinstance(group, kinds):
        raise TypeError(f"{name} is a {type(group).__name__}; pass a foveal.{kinds[0].__name__}")
    for index, (field, flat_name) in enumerate(names.items()):
        value = getattr(group, field)
        if value is not None and value is not False:
            options[flat_name] = value
        elif index < required:
            raise TypeError(f"{flat_name} is {value}; a {kinds[0].__name__} needs it")


def _group(name: str, kind: type, **private: str) -> Group:
    public = [field for field in fields(kind) if field.init]
    names = {field.name: sys.intern(f"{name}.{field.name}") for field in public} | private
    return (kind, *kind.__subclasses__()), names, sum(field.default is MISSING for field in public)


_GROUPS = {
    "qk_norm": _group("qk_norm", QKNorm),
    "rope": _group("rope", Rope),
    "block_sparse": _group("block_sparse", BlockSparse),
    "block_map": _group("block_map", BlockMap),
    "bit_mask": _group("bit_mask", BitMask),
    "tree": _group("tree", Tree),
    "key_list": _group("key_list", KeyList),
    "alibi": _group("alibi", Alibi),
    "relative_bias": _group("relative_bias", RelativeBias),
    "sparsity": _group("sparsity", Sol),
    "cache": _group("cache", KVCache, _status="status"),
    "cache.ring": _group("cache.ring", Ring),
    "cache.beams": _group("cache.beams", Beams),
}
# The keywords that Python spells in more ways than the core.
_SPELLINGS = {"causal": _causal, "window": _window, "qkv_bias": _qkv, "qkv_scales": _qkv}

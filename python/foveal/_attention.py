"""The public calls. They translate Python's conventions, and leave every check that they can to the core."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, TypeAlias

from foveal import _core
from foveal._arguments import ALIGNMENTS, ROPE_STYLES, Array, Cache, Options
from foveal._cache import KVCache
from foveal._frameworks import framework_of
from foveal._rope import Rope

Causal: TypeAlias = bool | Literal["bottom_right", "top_left"]
Window: TypeAlias = int | tuple[int | None, int | None]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    mask: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lengths: Array | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Computes softmax(scores(q, k)) v on torch tensors or NumPy arrays.

    Args:
        q, k, v: [B, S, heads, channels] with any strides or, with `q_offsets`, packed as [T, heads, channels].
            k and v may have fewer heads than q, and v a head size of its own.
        scale: of the scores; 1 / sqrt(D) by default.
        causal: True or "bottom_right" lines the last query up with the last key, and "top_left" the first ones.
        window: W lets a query see its own key and the W - 1 before it. (left, right) gives the keys that it sees on
            each side of its own, and None leaves a side open.
        mask: broadcasts to [B, H, Sq, Sk]. True keeps a key; a float is added to its score.
        softcap: a scaled score x becomes softcap * tanh(x / softcap).
        sinks: [H], a logit that joins each head's softmax and has no value.
        q_offsets, kv_offsets: int32 [B + 1], where each packed sequence starts. `kv_offsets` defaults to `q_offsets`.
        q_lengths: int32 [B], without packing: how many rows of q are tokens.
        max_q_len, max_kv_len: upper bounds on a sequence's lengths. Tight ones give a better plan.
        return_lse: also returns the natural log-sum-exp, as float32 [B, H, Sq], or [H, T] if packed.
        out: where to write the result; with `return_lse`, a pair (out, lse).

    Returns:
        `out`, shaped like q but with v's head size, or (out, lse). A row that sees no key is zero.
    """
    framework = framework_of(q, "q")
    options = _options(
        framework, scale, causal, window, mask, softcap, sinks, q_offsets, kv_offsets, q_lengths, max_q_len, max_kv_len
    )
    results = framework.attend(q, k, v, options, None, return_lse, *_targets(out, return_lse))
    return results if return_lse else results[0]


def cached_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    cache: KVCache,
    *,
    rope: Rope | None = None,
    scale: float | None = None,
    causal: Causal = True,
    window: Window | None = None,
    mask: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    q_offsets: Array | None = None,
    q_lengths: Array | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Rotates q and k by `rope`, appends k and v to the cache, and attends to all that the cache then holds.

    k and v are the new tokens, one for each query; None for both only reads the cache. One call may mix prompts and
    single tokens. It does not advance `cache.lengths`. The other arguments and the result are those of `attention`,
    and the last axis of a mask counts cache slots.
    """
    framework = framework_of(q, "q")
    options = _options(
        framework, scale, causal, window, mask, softcap, sinks, q_offsets, None, q_lengths, max_q_len, max_kv_len
    )
    cached = _cache(framework, q, cache, rope)
    results = framework.attend(q, k, v, options, cached, return_lse, *_targets(out, return_lse))
    return results if return_lse else results[0]


def merge(
    outs: Sequence[Array], lses: Sequence[Array], *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Combines results of attention over disjoint sets of keys into the (out, lse) of attention over all of them.

    It computes in float32, and the result has the dtype of `outs[0]` unless `out` gives a pair to write to.
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses has {len(lses)}; pass as many of each, and at least one")
    framework = framework_of(outs[0], "outs[0]")
    targets = _targets(out, True)

    # The core takes a bounded number of parts, so the last ones are folded into one until they fit.
    kept = _core.MAX_PARTIALS - 1
    while len(outs) > _core.MAX_PARTIALS:
        folded = framework.merge(outs[-kept:], lses[-kept:], framework.new_accumulator(outs[0]), None)
        outs, lses = [*outs[:-kept], folded[0]], [*lses[:-kept], folded[1]]
    results: tuple[Array, Array] = framework.merge(outs, lses, *targets)
    return results


def explain(q: Array, k: Array | None, v: Array | None, cache: KVCache | None = None, **options: Any) -> str:
    """Says which kernels a call would run, and why each other was passed over. It runs none; the wording may change.

    It takes the arguments of `attention` or, with a cache, those of `cached_attention`.
    """
    framework = framework_of(q, "q")
    return_lse = options.pop("return_lse", False)
    targets = _targets(options.pop("out", None), return_lse)
    cached = None if cache is None else _cache(framework, q, cache, options.pop("rope", None))
    options.setdefault("causal", cache is not None)
    return str(framework.explain(q, k, v, _options(framework, **options), cached, return_lse, *targets))


def _options(
    framework: ModuleType,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    mask: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lengths: Array | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
) -> Options:
    left, right = (None, None) if window is None else _reach(window)
    return Options(
        None if q_offsets is None else framework.as_int32(q_offsets),
        None if kv_offsets is None else framework.as_int32(kv_offsets),
        None if q_lengths is None else framework.as_int32(q_lengths),
        max_q_len,
        max_kv_len,
        _alignment(causal),
        left,
        right,
        mask,
        scale,
        softcap,
        None if sinks is None else framework.as_float32(sinks),
    )


def _alignment(causal: Causal) -> int:
    if not isinstance(causal, str):
        return ALIGNMENTS["bottom_right"] if causal else 0
    if causal not in ALIGNMENTS:
        raise ValueError(f"causal is {causal!r}; use True, False, 'bottom_right' or 'top_left'")
    return ALIGNMENTS[causal]


def _reach(window: Window) -> tuple[int | None, int | None]:
    if isinstance(window, (tuple, list)) and len(window) == 2:
        return window[0], window[1]
    if isinstance(window, bool) or not hasattr(window, "__index__"):
        raise TypeError(f"window is {window!r}; pass a number of keys, or a pair (left, right)")
    if window < 1:
        raise ValueError(f"window is {window}; it counts a query's own key, so pass at least 1, or None for no window")
    return window - 1, 0


def _cache(framework: ModuleType, q: Array, cache: KVCache, rope: Rope | None) -> Cache:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass a foveal.KVCache")
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope is a {type(rope).__name__}; pass a foveal.Rope or None")
    return Cache(
        cache.k,
        cache.v,
        framework.as_int32(cache.lengths),
        framework.as_int32(cache.page_table),
        framework.as_int32(cache.left_padding),
        bool(cache.lengths_include_new),
        None if rope is None else framework.table_beside(q, rope.table, rope._copies),
        0 if rope is None else ROPE_STYLES[rope.style],
        cache._state,
    )


def _targets(out: Array | tuple[Array, Array] | None, with_lse: bool) -> tuple[Array | None, Array | None]:
    if out is None or not with_lse:
        return out, None
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; this call also returns the LSE, so pass a pair (out, lse)")
    return out[0], out[1]

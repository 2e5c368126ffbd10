"""The public calls. They translate Python's conventions, and leave every check that they can to the core.

An argument goes from here through `flatten` to the row of src/core/schema.cpp that has its name. Only the arguments
that differ from their defaults travel, so that a call pays for no others. Each `add` has at most 14 keywords, since
CPython passes more in a dict.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from foveal import _core
from foveal._api._cache import KVCache
from foveal._api._flatten import flatten
from foveal._api._options import Alibi, BitMask, BlockMap, BlockSparse, KeyList, QKNorm, RelativeBias, Sol, Tree
from foveal._api._rope import Rope
from foveal._runtime._arguments import INDEX_BOUNDS, Array, Scale, check_positive
from foveal._runtime._frameworks import PLAIN_ARRAYS, framework_of, is_dynamo_compiling

Causal: TypeAlias = bool | Literal["bottom_right", "top_left"]
Precision: TypeAlias = Literal["8bit", "fp8", "int8"]
Window: TypeAlias = int | tuple[int | None, int | None]

# The adapters pass `prefixes` from this batch on. A smaller step is too short to pay for three more launches.
FEWEST_SHARING_SEQUENCES = 16


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    qkv_bias: tuple[Array | None, Array | None, Array | None] | None = None,
    qk_norm: QKNorm | None = None,
    logn: Array | None = None,
    rope: Rope | None = None,
    positions: Array | None = None,
    position_offsets: Array | None = None,
    causal: Causal = False,
    window: Window | None = None,
    mask: Array | None = None,
    chunk: int | None = None,
    prefix_lengths: Array | None = None,
    sink_tokens: int | None = None,
    block_sparse: BlockSparse | None = None,
    block_map: BlockMap | None = None,
    bit_mask: BitMask | None = None,
    tree: Tree | None = None,
    key_list: KeyList | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    alibi: Alibi | None = None,
    relative_bias: RelativeBias | None = None,
    precision: Precision | None = None,
    qkv_scales: tuple[Scale | None, Scale | None, Scale | None] | None = None,
    out_dtype: Any = None,
    out_scale: Scale | None = None,
    batch_invariant: bool = False,
    sparsity: Sol | None = None,
    gate: Array | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Computes softmax(scores(q, k)) v on torch tensors, NumPy arrays or any other DLPack arrays.

    Args:
        q, k, v: [B, S, heads, channels] with any strides or, with `q_offsets`, packed as [T, heads, channels].
            k and v may have fewer heads than q, and v a head size of its own.
        q_offsets, kv_offsets: int32 [B + 1], where each packed sequence starts. `kv_offsets` defaults to `q_offsets`.
        q_lengths, kv_lengths: int32 [B], without packing: how many rows of q, and of k and v, are tokens.
        max_q_len, max_kv_len: upper bounds on a sequence's lengths. Tight ones give a better plan.
        qkv_bias: added to q, k and v. Each is [heads, channels] or None.
        qk_norm: normalises q and k, and optionally v, after the bias.
        logn: float32 [positions], multiplies the query at each position, after RoPE.
        rope: rotates q and k, after the norm.
        positions: int32 [B, S] or [T], each token's row of the RoPE table; with `rope.axes`, [A, B, S] or [A, T].
        position_offsets: int32 [B], added to every RoPE position of a sequence.
        causal: True or "bottom_right" lines the last query up with the last key, and "top_left" the first ones.
        window: W lets a query see its own key and the W - 1 before it. (left, right) gives the keys that it sees on
            each side of its own, and None leaves a side open.
        mask: broadcasts to [B, H, Sq, Sk]. True keeps a key; a float is added to its score. It may also be
            FlexAttention's BlockMask.
        chunk: a query sees only the keys of its own chunk of this many, up to its own.
        prefix_lengths: int32 [B]: every query sees this many first keys, even those after its own.
        sink_tokens: this many first keys stay in sight of a window, and count toward it.
        block_sparse, block_map, bit_mask, tree: more masks. A query sees a key only if every given mask shows it.
        key_list: the keys that each query sees, for sparse attention. The other masks still apply.
        scale: of the scores; 1 / sqrt(D) by default.
        softcap: a scaled score x becomes softcap * tanh(x / softcap).
        sinks: [H], a logit that joins each head's softmax and has no value.
        alibi, relative_bias: added to the scores.
        precision: lets the products run in 8 bits, with scales that each call chooses. "int8" has INT8 for q and k and
            FP8 for v, and "fp8" has FP8 for all. "8bit" is "int8", unless q's dtype is known to be faster. `explain`
            says what a call gets.
        qkv_scales: what q, k and v are multiplied by if they are float8_e4m3fn. Each broadcasts to [B, heads],
            and q's may also have one for each KV head.
        out_dtype: q's by default, or bfloat16 if q has 8 bits, when float16 works too. Any call takes
            torch.float8_e4m3fn, and torch.float4_e2m1fn_x2 for NVFP4.
        out_scale: multiplies a result of 8 or 4 bits before it is rounded.
        batch_invariant: a sequence's bits depend on neither the other sequences nor the layout of the cache.
        sparsity: an approximation that skips most keys of a long sequence, for video.
        gate: multiplies the result by sigmoid(gate), before any rounding. It has the result's shape, or one channel.
        return_lse: also returns the natural log-sum-exp, as float32 [B, H, Sq], or [H, T] if packed.
        out: where to write the result; with `return_lse`, a pair (out, lse).

    Returns:
        `out`, shaped like q but with v's head size, or (out, lse). A row that sees no key is zero.
        An NVFP4 `out` is itself a pair (codes, block_scales).
    """
    given: dict[str, Any] = {} if causal is False else {"causal": causal}
    add = _add_keywords_traceably if is_dynamo_compiling() else _core.add_keywords
    add(given, q_offsets=q_offsets, kv_offsets=kv_offsets, q_lengths=q_lengths, kv_lengths=kv_lengths,
        max_q_len=max_q_len, max_kv_len=max_kv_len, qkv_bias=qkv_bias, qk_norm=qk_norm, logn=logn,
        rope=rope, positions=positions, position_offsets=position_offsets)  # fmt: skip
    add(given, window=window, mask=mask, chunk=chunk, prefix_lengths=prefix_lengths, sink_tokens=sink_tokens,
        block_sparse=block_sparse, block_map=block_map, bit_mask=bit_mask, tree=tree, key_list=key_list)  # fmt: skip
    add(given, scale=scale, softcap=softcap, sinks=sinks, alibi=alibi, relative_bias=relative_bias,
        precision=precision, qkv_scales=qkv_scales, out_dtype=out_dtype, out_scale=out_scale,
        sparsity=sparsity, gate=gate)  # fmt: skip
    if batch_invariant:
        given["batch_invariant"] = True
    framework = framework_of(q, "q")
    if mask is not None and type(mask) not in PLAIN_ARRAYS:
        given = _without_block_mask(given, q, k, None)
    options = flatten(given, None, q, framework) if given else given
    if return_lse:
        return framework.attend(q, k, v, options, True, *_pair(out))
    return framework.attend(q, k, v, options, False, out, None)[0]


def cached_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    cache: KVCache,
    *,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    qkv_bias: tuple[Array | None, Array | None, Array | None] | None = None,
    qk_norm: QKNorm | None = None,
    logn: Array | None = None,
    rope: Rope | None = None,
    positions: Array | None = None,
    position_offsets: Array | None = None,
    causal: Causal = True,
    window: Window | None = None,
    mask: Array | None = None,
    chunk: int | None = None,
    prefix_lengths: Array | None = None,
    sink_tokens: int | None = None,
    block_sparse: BlockSparse | None = None,
    block_map: BlockMap | None = None,
    bit_mask: BitMask | None = None,
    tree: Tree | None = None,
    key_list: KeyList | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    alibi: Alibi | None = None,
    relative_bias: RelativeBias | None = None,
    precision: Precision | None = None,
    out_dtype: Any = None,
    out_scale: Scale | None = None,
    batch_invariant: bool = False,
    gate: Array | None = None,
    prefixes: Array | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Appends k and v to the cache, after their bias, norm and RoPE, and attends to all that the cache then holds.

    k and v are the new tokens, usually one for each query; None for both only reads the cache. One call may mix prompts
    and single tokens. It does not advance `cache.lengths`. The other arguments and the result are those of `attention`,
    and the last axis of a mask counts the cache's tokens, left padding included. With `prefixes`, from `find_prefixes`,
    sequences read the pages that they share once.
    """
    if cache is None:
        raise TypeError("cache is None; pass a foveal.KVCache, or call foveal.attention")
    given: dict[str, Any] = {} if causal is True else {"causal": causal}
    add = _add_keywords_traceably if is_dynamo_compiling() else _core.add_keywords
    add(given, q_offsets=q_offsets, kv_offsets=kv_offsets, q_lengths=q_lengths, kv_lengths=kv_lengths,
        max_q_len=max_q_len, max_kv_len=max_kv_len, qkv_bias=qkv_bias, qk_norm=qk_norm, logn=logn,
        rope=rope, positions=positions, position_offsets=position_offsets)  # fmt: skip
    add(given, window=window, mask=mask, chunk=chunk, prefix_lengths=prefix_lengths, sink_tokens=sink_tokens,
        block_sparse=block_sparse, block_map=block_map, bit_mask=bit_mask, tree=tree, key_list=key_list)  # fmt: skip
    add(given, scale=scale, softcap=softcap, sinks=sinks, alibi=alibi, relative_bias=relative_bias,
        precision=precision, out_dtype=out_dtype, out_scale=out_scale, gate=gate, prefixes=prefixes)  # fmt: skip
    if batch_invariant:
        given["batch_invariant"] = True
    framework = framework_of(q, "q")
    if mask is not None and type(mask) not in PLAIN_ARRAYS:
        given = _without_block_mask(given, q, k, cache)
    options = flatten(given, cache, q, framework)
    if return_lse:
        return framework.attend(q, k, v, options, True, *_pair(out))
    return framework.attend(q, k, v, options, False, out, None)[0]


def _add_keywords_traceably(given: dict[str, Any], /, **keywords: Any) -> None:
    """`_core.add_keywords`, for torch.compile. `flatten` drops the Nones."""
    given.update(keywords)


def _is_block_mask(mask: Any) -> bool:
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module is not None and isinstance(mask, module.BlockMask)


def _without_block_mask(given: dict[str, Any], q: Array, k: Array | None, cache: KVCache | None) -> dict[str, Any]:
    if not _is_block_mask(given.get("mask")):
        return given
    from foveal._api._flex import replace_mask  # whose import takes seconds

    replaced: dict[str, Any] = replace_mask(given, q, k, cache is not None)
    return replaced


def attend(q: Array, k: Array | None, v: Array | None, cache: KVCache | None, given: dict[str, Any]) -> Any:
    """Either call, for an adapter that has its keywords in a dict already. It may change the dict."""
    framework, return_lse, out = framework_of(q, "q"), given.pop("return_lse", False), given.pop("out", None)
    options = flatten(given, cache, q, framework)
    if return_lse:
        return framework.attend(q, k, v, options, True, *_pair(out))
    return framework.attend(q, k, v, options, False, out, None)[0]


def write_cache(k: Array, v: Array | None, cache: KVCache, slots: Array) -> None:
    """Stores tokens in the cache, in the cache's format, for a `cached_attention` that then only reads.

    Args:
        k, v: [T, Hkv, D or Dv], stored as they are, with no RoPE. A latent cache takes None for v.
        cache: only its pools and scales are read.
        slots: int32 or int64 [T]: `page * page_size + offset` for each token. A negative slot stores nothing.
    """
    if cache is None:
        raise TypeError("cache is None; pass a foveal.KVCache")
    framework = framework_of(k, "k")
    framework.write_cache(k, v, slots, flatten({}, cache, k, framework))


def find_prefixes(cache: KVCache, *, out: Array | None = None) -> Array:
    """Finds which sequences of a paged cache begin with the same full pages, for `cached_attention(prefixes=)`.

    It runs on the cache's device and reads no value on the host, so a CUDA graph can hold it. One call serves all
    layers that share the page table, until the table changes. The result is int32 [B, 4, 2]; `out` may give its memory.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass a foveal.KVCache")
    if cache.page_table is None:
        raise ValueError("cache.page_table is None; only the sequences of a paged cache can share a prefix")
    framework = framework_of(cache.page_table, "cache.page_table")
    table = framework.as_int32(cache.page_table, INDEX_BOUNDS["cache.page_table"])
    lengths = framework.as_int32(cache.lengths, INDEX_BOUNDS["cache.lengths"])
    return framework.find_prefixes(table, lengths, cache.k, out)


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
    targets = _pair(out)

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
    keywords = [*(attention.__kwdefaults__ or {}), "prefixes"]
    for name in options:
        if name not in keywords:
            raise TypeError(f"{name} is not an option; the keywords are {', '.join(keywords)}")
    return_lse, out = options.pop("return_lse", False), options.pop("out", None)
    targets = _pair(out) if return_lse else (out, None)
    options = _without_block_mask(options, q, k, cache)
    return str(framework.explain(q, k, v, flatten(options, cache, q, framework), return_lse, *targets))


def convert_block_mask(mask: Any, *, batch: int, heads: int) -> dict[str, Any]:
    """The keywords that stand for FlexAttention's BlockMask as it is now, in calls of this batch and these query heads.

    Unlike `mask=`, they need no check for changes, so a call with them can be captured or compiled whole.
    """
    if not _is_block_mask(mask):
        raise TypeError(f"mask is a {type(mask).__name__}; pass a BlockMask of torch.nn.attention.flex_attention")
    check_positive("batch", batch)
    check_positive("heads", heads)
    from foveal._api._flex import options_of

    return options_of(mask, batch, heads, {})


def split_qkv(qkv: Array, heads: int, kv_heads: int) -> tuple[Array, Array, Array]:
    """Views a fused projection or its bias, [..., (H + 2 Hkv) D], as q [..., H, D] and as k and v [..., Hkv, D]."""
    framework_of(qkv, "qkv")
    check_positive("heads", heads)
    check_positive("kv_heads", kv_heads)
    all_heads = heads + 2 * kv_heads
    if qkv.ndim == 0 or qkv.shape[-1] % all_heads != 0:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)}; its last axis must be a multiple of heads + 2 kv_heads = {all_heads}"
        )
    qkv = qkv.reshape(*qkv.shape[:-1], all_heads, qkv.shape[-1] // all_heads)
    return qkv[..., :heads, :], qkv[..., heads:-kv_heads, :], qkv[..., -kv_heads:, :]


def _pair(out: Array | tuple[Array, Array] | None) -> tuple[Array | None, Array | None]:
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; this call also returns the LSE, so pass a pair (out, lse)")
    return out[0], out[1]

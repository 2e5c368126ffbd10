"""What each feature adds to a causal call, in Foveal's options and in plain operations that check the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._api import _formats
from foveal._tools import oracle
from foveal._tools.bench.workloads import EIGHT_BIT, MIXED, PAGED_APPEND, PAGED_READ, Workload

NVFP4 = torch.float4_e2m1fn_x2
CACHE_DTYPES = {"fp8-cache": _formats.E4M3, "int8-cache": torch.int8, "nvfp4-cache": NVFP4}
CACHE_SCALE = 2**-5  # a power of two, so that every dtype holds the stored values exactly


@dataclass(frozen=True)
class Feature:
    """Foveal's options, and the same feature as the oracle takes it. The functions' arguments broadcast."""

    options: dict[str, Any] = field(default_factory=dict)
    cache_options: dict[str, Any] = field(default_factory=dict)
    sees: Callable[[Tensor, Tensor], Tensor] | None = None  # of a query's own key and a key; None is causal
    bias: Callable[[Tensor, Tensor], Tensor] | None = None  # of a head, and a key's index less the query's
    before_rope: Callable[[str, Tensor], Tensor] = lambda name, x: x  # of "q", "k" or "v", and that tensor
    depths: Tensor | None = None  # of the queries in a tree
    slot: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda sequence, key: (sequence, key)  # in the cache
    stored: torch.dtype | None = None  # of a quantised cache

    def pools(self, k: Tensor, v: Tensor) -> dict[str, Any]:
        """The keywords of a KVCache that holds these values."""
        if self.stored == NVFP4:
            return _nvfp4_pools(k / CACHE_SCALE, v / CACHE_SCALE)
        return {"k": self._codes(k), "v": self._codes(v)}

    def as_stored(self, k: Tensor, v: Tensor) -> list[Tensor]:
        if not self.stored:
            return [k, v]
        pools = self.pools(k, v)
        values = [pools[half] for half in "kv"]
        if self.stored == NVFP4:
            values = [_formats.decode_nvfp4(pools[x].view(torch.uint8), pools[f"{x}_block_scales"]) for x in "kv"]
        return [x.to(k.dtype) * CACHE_SCALE for x in values]

    def _codes(self, x: Tensor) -> Tensor:
        if self.stored == torch.int8:
            return (x / CACHE_SCALE).round().clamp(-128, 127).to(torch.int8)
        return (x / CACHE_SCALE).to(self.stored) if self.stored else x


def _nvfp4_pools(k: Tensor, v: Tensor) -> dict[str, Any]:
    pools: dict[str, Any] = {}
    for half, x in ("k", k), ("v", v):
        *shape, dim = x.shape
        pools[half] = x.new_empty((*shape, dim // 2), dtype=torch.uint8).view(NVFP4)
        pools[f"{half}_block_scales"] = x.new_empty((*shape, dim // _formats.NVFP4_BLOCK), dtype=_formats.E4M3)
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    foveal.write_cache(k, v, foveal.KVCache(**pools), torch.arange(len(k), device=k.device))
    return pools


def channel_bytes(w: Workload, dtype: torch.dtype) -> float:
    """In the row's cache."""
    stored = CACHE_DTYPES.get(w.feature, dtype)
    return 1 / 2 + 1 / _formats.NVFP4_BLOCK if stored == NVFP4 else stored.itemsize


def feature_of(w: Workload, dtype: torch.dtype) -> Feature:
    if w.feature in ("", EIGHT_BIT):
        return Feature()
    if w.feature not in FEATURES:
        raise ValueError(f"the feature of {w.name} is {w.feature!r}; use one of {', '.join([*FEATURES, EIGHT_BIT])}")
    if w.mask != "causal" and (w.mask != "ragged" or w.feature not in ("invariant", *CACHE_DTYPES)):
        raise ValueError(f"the mask of {w.name} is {w.mask!r}; a row with a feature must be causal")
    if w.feature in ("ring", "beams", "latent") and w.q_len > 1:
        raise ValueError(f"the q_len of {w.name} is {w.q_len}; {w.feature} is timed on steps of 1 token")
    if w.feature in CACHE_DTYPES and not w.decodes:
        raise ValueError(f"the q_len of {w.name} is {w.q_len}; {w.feature} is timed on decode")
    if w.feature == "nvfp4-cache" and (w.head_dim % _formats.NVFP4_BLOCK or w.v_dim % _formats.NVFP4_BLOCK):
        raise ValueError(f"the head sizes of {w.name} are {w.head_dim} and {w.v_dim}; NVFP4 needs multiples of 16")
    if w.feature in (PAGED_READ, PAGED_APPEND, MIXED) and w.decodes:
        raise ValueError(f"the q_len of {w.name} is {w.q_len}; {w.feature} is timed on prompts")
    if w.feature == MIXED and w.batch < 2:
        raise ValueError(f"the batch of {w.name} is {w.batch}; {MIXED} needs a prompt and at least one decode")
    return FEATURES[w.feature](w, dtype)


@cache
def baseline_of(w: Workload) -> Workload:
    """Plain causal attention with as many queries, which see as many keys on average."""
    sees = feature_of(w, torch.float32).sees
    if sees is None:
        return w if w.feature in ("latent", MIXED) else replace(w, feature="")
    seen = int(sees(_own_keys(w), _range(w, w.kv_len)).sum()) / w.q_len
    batch, q_len = w.batch, w.q_len
    while q_len > 2 * seen:  # even with no earlier keys, a causal query would see more
        batch, q_len = 2 * batch, q_len // 2
    return replace(w, feature="", batch=batch, q_len=q_len, kv_len=round(seen + (q_len - 1) / 2))


def _range(w: Workload, size: int) -> Tensor:
    return torch.arange(size, device=w.device)


def _own_keys(w: Workload) -> Tensor:
    return _range(w, w.kv_len)[-w.q_len :, None]


def _span(w: Workload) -> int:
    """The size of a window, a chunk or a prefix."""
    return w.kv_len // 4


def _window(w: Workload, _: torch.dtype) -> Feature:
    return Feature({"window": _span(w)}, sees=lambda own, key: (key <= own) & (key > own - _span(w)))


def _chunk(w: Workload, _: torch.dtype) -> Feature:
    return Feature({"chunk": _span(w)}, sees=lambda own, key: (key <= own) & (key >= own - own % _span(w)))


def _prefix(w: Workload, _: torch.dtype) -> Feature:
    lengths = torch.full((w.batch,), _span(w), dtype=torch.int32, device=w.device)
    return Feature({"prefix_lengths": lengths}, sees=lambda own, key: (key <= own) | (key < _span(w)))


def _sink_tokens(w: Workload, _: torch.dtype) -> Feature:
    options = {"window": _span(w), "sink_tokens": 4}
    return Feature(options, sees=lambda own, key: (key <= own) & ((key < 4) | (key > own - _span(w) + 4)))


def _block_sparse(w: Workload, _: torch.dtype) -> Feature:
    """The pattern of Phi-3-small, the same in every head."""
    size, local_blocks, stride = min(64, max(w.kv_len // 32, 1)), 16, 8

    def sees(own: Tensor, key: Tensor) -> Tensor:
        return (key <= own) & ((key // size > own // size - local_blocks) | ((key // size + 1) % stride == 0))

    return Feature({"block_sparse": foveal.BlockSparse(size, local_blocks, stride)}, sees=sees)


def _block_map(w: Workload, _: torch.dtype) -> Feature:
    """A chequerboard of blocks."""
    size, first = min(128, _span(w)), w.kv_len - w.q_len
    keep = (_range(w, math.ceil(w.q_len / size))[:, None] + _range(w, math.ceil(w.kv_len / size))) % 2 == 0
    options = {"block_map": foveal.BlockMap(keep, rows=size, keys=size)}
    return Feature(options, sees=lambda own, key: (key <= own) & keep[(own - first) // size, key // size])


def _bit_mask(w: Workload, _: torch.dtype) -> Feature:
    """The mask hides few keys, but some in every tile, so that no tile can be skipped or left unmasked."""

    def sees(own: Tensor, key: Tensor) -> Tensor:
        return (key <= own) & (key % 32 != (own + 1) % 32)

    return Feature({"bit_mask": foveal.BitMask(_formats.pack_bits(sees(_own_keys(w), _range(w, w.kv_len))))}, sees=sees)


def _tree(w: Workload, _: torch.dtype) -> Feature:
    """A binary tree, in which node n, counted from 1, is a child of node n // 2."""
    nodes, first = _range(w, w.q_len) + 1, w.kv_len - w.q_len
    ancestors = ((nodes[:, None] >> _range(w, w.q_len.bit_length()))[:, :, None] == nodes).any(1)
    depths = ancestors.sum(1, dtype=torch.int32) - 1
    tree = foveal.Tree(_formats.pack_bits(ancestors).repeat(w.batch, 1, 1), depths.repeat(w.batch, 1))

    def sees(own: Tensor, key: Tensor) -> Tensor:
        return (key < first) | ancestors[own - first, (key - first).clamp(min=0)]

    return Feature({"tree": tree}, sees=sees, depths=depths)


# The next two are strong enough that a result without them fails the check.


def _sinks(w: Workload, _: torch.dtype) -> Feature:
    return Feature({"sinks": torch.randn(w.q_heads, device=w.device) + math.log(w.kv_len)})


def _softcap(w: Workload, _: torch.dtype) -> Feature:
    return Feature({"softcap": 2.0})


def _alibi(w: Workload, _: torch.dtype) -> Feature:
    slopes = foveal.Alibi.for_heads(w.q_heads).slopes.to(w.device)
    return Feature({"alibi": foveal.Alibi(slopes)}, bias=lambda head, distance: slopes[head] * distance)


def _t5(w: Workload, dtype: torch.dtype) -> Feature:
    table = torch.randn(w.q_heads, 32, dtype=dtype, device=w.device)
    options = {"relative_bias": foveal.RelativeBias(table, max_distance=128)}
    return Feature(options, bias=lambda head, distance: table[head, oracle.t5_bucket(distance, 32, 128, False)])


def _qk_norm(w: Workload, _: torch.dtype) -> Feature:
    weight = 0.5 + torch.rand(w.head_dim, device=w.device)

    def normed(name: str, x: Tensor) -> Tensor:
        return x if name == "v" else torch.nn.functional.rms_norm(x, [w.head_dim], weight, 1e-6)

    return Feature({"qk_norm": foveal.QKNorm(weight, weight, epsilon=1e-6)}, before_rope=normed)


def _qkv_bias(w: Workload, dtype: torch.dtype) -> Feature:
    shapes = {"q": (w.q_heads, w.head_dim), "k": (w.kv_heads, w.head_dim), "v": (w.kv_heads, w.v_dim)}
    biases = {name: torch.randn(shape, dtype=dtype, device=w.device) for name, shape in shapes.items()}
    return Feature({"qkv_bias": tuple(biases.values())}, before_rope=lambda name, x: x + biases[name])


def _ring(w: Workload, dtype: torch.dtype) -> Feature:
    options = {"ring": foveal.Ring(size=_span(w))}
    return replace(_window(w, dtype), cache_options=options, slot=lambda sequence, key: (sequence, key % _span(w)))


def _beams(w: Workload, _: torch.dtype) -> Feature:
    """Every stored token of a beam lies in another row than the one before it, and no two beams share one."""
    width = math.gcd(w.batch, 4)

    def slot(sequence: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return sequence - sequence % width + (sequence + w.kv_len - 1 - key) % width, key

    holders, _keys = slot(_range(w, w.batch).view(-1, width, 1), _range(w, w.kv_len))
    return Feature(cache_options={"beams": foveal.Beams((holders % width).int())}, slot=slot)


def _quantised_cache(w: Workload, _: torch.dtype) -> Feature:
    scale = torch.full((w.kv_heads,), CACHE_SCALE, device=w.device)
    return Feature(cache_options={"k_scale": scale, "v_scale": scale}, stored=CACHE_DTYPES[w.feature])


FEATURES: dict[str, Callable[[Workload, torch.dtype], Feature]] = {
    "sinks": _sinks,
    "window": _window,
    "chunk": _chunk,
    "alibi": _alibi,
    "tree": _tree,
    "softcap": _softcap,
    "t5": _t5,
    "prefix": _prefix,
    "sink-tokens": _sink_tokens,
    "block-sparse": _block_sparse,
    "block-map": _block_map,
    "bit-mask": _bit_mask,
    "qk-norm": _qk_norm,
    "qkv-bias": _qkv_bias,
    "ring": _ring,
    "beams": _beams,
    **dict.fromkeys(CACHE_DTYPES, _quantised_cache),
    "invariant": lambda w, dtype: Feature({"batch_invariant": True}),
    # Only the cache differs, which inputs.py builds.
    **dict.fromkeys(("latent", PAGED_READ, PAGED_APPEND, MIXED), lambda w, dtype: Feature()),
}

"""The calls of `foveal check`: each feature alone. Each costs a GPU a compile in prefill, and another in decode."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

import foveal
from foveal._runtime._arguments import Array
from foveal._runtime._frameworks import HAS_TORCH

if HAS_TORCH:
    import torch

BATCH, HEADS, KV_HEADS, PAGE_SIZE = 2, 4, 2, 16
KEYS = 640  # the capacity of a sequence
STORED = 150, 450  # the tokens in each sequence's cache


@dataclass(frozen=True)
class Inputs:
    """Makes the same random arrays each time: torch tensors, or without torch NumPy's. Calls return (out, lse)."""

    q_len: int
    device: str
    dtype: str = field(default_factory=lambda: "bfloat16" if HAS_TORCH else "float16")
    dim: int = 64
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def array(self, values: Any, dtype: str = "int32") -> Array:
        values = np.asarray(values)
        return torch.tensor(values).to(self.device, getattr(torch, dtype)) if HAS_TORCH else values.astype(dtype)

    def normal(self, *shape: int, dtype: str | None = None, spread: float = 1) -> Array:
        return self.array(spread * self.random.standard_normal(shape), dtype or self.dtype)

    def uniform(self, *shape: int) -> Array:
        return self.array(0.5 + self.random.random(shape), "float32")

    def below(self, end: int, *shape: int, dtype: str = "int32") -> Array:
        return self.array(self.random.integers(end, size=shape), dtype)

    def qkv(self, kv_len: int) -> list[Array]:
        rows = (self.q_len, HEADS), (kv_len, KV_HEADS), (kv_len, KV_HEADS)
        return [self.normal(BATCH, *each, self.dim) for each in rows]

    def rope(self, channels: int = 64, **options: Any) -> foveal.Rope:
        angles = 2 * np.pi * self.random.random((KEYS, channels // 2))
        return foveal.Rope(self.array(np.stack([np.cos(angles), np.sin(angles)], -1), "float32"), **options)

    def pool(self, dtype: str | None = None, spread: float = 1) -> Array:
        return self.normal(BATCH * KEYS // PAGE_SIZE, PAGE_SIZE, KV_HEADS, self.dim, dtype=dtype, spread=spread)

    def page_table(self, second_pool: bool = False) -> Array:
        pages = self.random.permutation(BATCH * KEYS // PAGE_SIZE).reshape(BATCH, -1)
        return self.array(pages - 2**31 * (pages % 2) * second_pool)

    def cache(self, **options: Any) -> foveal.KVCache:
        usual = {"k": self.pool(), "v": self.pool(), "lengths": self.array(STORED), "page_table": self.page_table()}
        return foveal.KVCache(**usual | options)

    def attention(self, *qkv: Array, **options: Any) -> Any:
        return foveal.attention(*qkv or self.qkv(KEYS), return_lse=True, **options)

    def cached(self, cache: foveal.KVCache | None = None, **options: Any) -> Any:
        q, k, v = self.qkv(self.q_len)
        return foveal.cached_attention(q, k, v, cache or self.cache(), return_lse=True, **options)


Feature: TypeAlias = Callable[[Inputs], tuple[Array, Array]]


def _packed(x: Inputs) -> Any:
    q, k, v = (each.reshape(-1, *each.shape[2:]) for each in x.qkv(KEYS))
    offsets = {"q_offsets": x.array([0, 1, 1, len(q)]), "kv_offsets": x.array([0, 900, 909, len(k)])}
    return x.attention(q, k, v, causal=True, **offsets)


def _mixed_batch(x: Inputs) -> Any:
    q, k, v = (each.reshape(-1, *each.shape[2:])[: x.q_len + 1] for each in x.qkv(x.q_len))
    return foveal.cached_attention(q, k, v, x.cache(), q_offsets=x.array([0, 1, len(q)]), return_lse=True)


def _cross_attention(x: Inputs) -> Any:
    q = x.normal(BATCH, x.q_len, HEADS, x.dim)
    return foveal.cached_attention(q, None, None, x.cache(), causal=False, return_lse=True)


def _shared_prefixes(x: Inputs) -> Any:
    batch, shared = 12, 8  # sequences, and the pages that they have in common
    table = x.random.integers(BATCH * KEYS // PAGE_SIZE, size=(batch, KEYS // PAGE_SIZE))
    table[:, :shared] = table[0, :shared]
    cache = x.cache(page_table=x.array(table), lengths=x.array(shared * PAGE_SIZE + x.q_len + np.arange(batch)))
    q = x.normal(batch, x.q_len, HEADS, x.dim)
    return foveal.cached_attention(q, None, None, cache, prefixes=foveal.find_prefixes(cache), return_lse=True)


def _latent_cache(x: Inputs) -> Any:
    x = replace(x, dim=576)
    (q, k, _), pool = x.qkv(x.q_len), x.pool()
    rope = x.rope(first_channel=512)
    return foveal.cached_attention(q, k, None, x.cache(k=pool, v=pool[..., :512]), rope=rope, return_lse=True)


def _eight_bit_cache(x: Inputs, dtype: str) -> Any:
    return x.cached(x.cache(k=x.pool(dtype, 20), v=x.pool(dtype, 20), k_scale=0.05, v_scale=0.04))


def _nvfp4_cache(x: Inputs) -> Any:
    k, v = (x.below(256, *x.pool().shape[:-1], x.dim // 2, dtype="uint8").view(torch.float4_e2m1fn_x2) for _ in "kv")
    k_scales, v_scales = (x.uniform(*k.shape[:-1], x.dim // 16).to(torch.float8_e4m3fn) for _ in "kv")
    return x.cached(x.cache(k=k, v=v, k_block_scales=k_scales, v_block_scales=v_scales, k_scale=0.3))


def _records(x: Inputs) -> Any:
    slots = BATCH * KEYS
    pool = x.array(np.zeros((slots // PAGE_SIZE, PAGE_SIZE, 1, 656)), "uint8")
    cache = x.cache(k=pool, v=pool[..., :512])
    foveal.write_cache(x.normal(slots, 1, 576), None, cache, x.array(np.arange(slots)))
    q, key_list = (
        x.normal(BATCH, x.q_len, HEADS, 576),
        foveal.KeyList(x.below(slots, BATCH, 1, x.q_len, 40), slots=True),
    )
    return foveal.cached_attention(q, None, None, cache, causal=False, key_list=key_list, return_lse=True)


def _words(x: Inputs, *rows: int, keys: int) -> Array:
    return x.array(x.random.integers(-(2**31), 2**31, (*rows, -(-keys // 32))))


FEATURES: dict[str, Feature] = {
    "float16": lambda x: replace(x, dtype="float16").attention(),
    "float32": lambda x: replace(x, dtype="float32").attention(),
    "head size 37": lambda x: replace(x, dim=37).attention(),
    "head size 128": lambda x: replace(x, dim=128).attention(),
    "strides": lambda x: x.attention(*(each[..., 1::2] for each in replace(x, dim=128).qkv(KEYS))),
    "large scores": lambda x: x.attention(scale=20.0),
    "packed sequences": _packed,
    "padded sequences": lambda x: x.attention(q_lengths=x.array([x.q_len, 1]), kv_lengths=x.array([9, 400])),
    # Before the scores.
    "QKV bias": lambda x: x.attention(qkv_bias=[x.normal(heads, x.dim) for heads in (HEADS, KV_HEADS, KV_HEADS)]),
    "QK norm": lambda x: x.attention(qk_norm=foveal.QKNorm(x.uniform(x.dim), x.uniform(x.dim))),
    "RoPE, NeoX": lambda x: x.attention(rope=x.rope()),
    "RoPE, GPT-J, partial": lambda x: x.cached(rope=x.rope(32, style="gptj", first_channel=16)),
    "position ids": lambda x: x.cached(rope=x.rope(), positions=x.below(KEYS, BATCH, x.q_len)),
    "position offsets": lambda x: x.cached(rope=x.rope(), position_offsets=x.array([9, 2])),
    "M-RoPE": lambda x: x.cached(rope=x.rope(axes=x.below(3, 32)), positions=x.below(KEYS, 3, BATCH, x.q_len)),
    "logn": lambda x: x.attention(logn=x.uniform(KEYS)),
    # Masks.
    "causal": lambda x: x.attention(causal=True),
    "causal, top left": lambda x: x.attention(causal="top_left"),
    "window": lambda x: x.attention(window=(70, 9)),
    "chunks": lambda x: x.cached(chunk=100),
    "prefix": lambda x: x.cached(prefix_lengths=x.array([152, 300])),
    "sink tokens": lambda x: x.cached(window=100, sink_tokens=4),
    "bool mask": lambda x: x.attention(mask=x.below(2, BATCH, 1, x.q_len, KEYS, dtype="bool")),
    "float mask": lambda x: x.attention(mask=x.normal(HEADS, x.q_len, KEYS, dtype="float32")),
    "bit mask": lambda x: x.attention(bit_mask=foveal.BitMask(_words(x, x.q_len, keys=KEYS))),
    "bit mask, TensorRT-LLM": lambda x: x.attention(
        bit_mask=foveal.BitMask(_words(x, BATCH * -(-x.q_len // 128) * 128, keys=768), layout="tensorrt_llm")
    ),
    "block sparse": lambda x: x.cached(block_sparse=foveal.BlockSparse(64, 1, 3, head_step=1)),
    "block map": lambda x: x.attention(block_map=foveal.BlockMap(x.below(2, HEADS, 1, KEYS // 128, dtype="bool"))),
    "tree": lambda x: x.cached(tree=foveal.Tree(_words(x, BATCH, x.q_len, keys=x.q_len))),
    "key list": lambda x: x.attention(key_list=foveal.KeyList(x.below(KEYS // 4, BATCH, 1, x.q_len, 40), keys=4)),
    # Scores.
    "softcap": lambda x: x.attention(softcap=2.0),
    "learned sinks": lambda x: x.attention(sinks=8 * x.uniform(HEADS)),
    "ALiBi": lambda x: x.cached(alibi=foveal.Alibi(x.uniform(HEADS) / 64)),
    "T5 buckets": lambda x: x.attention(relative_bias=foveal.RelativeBias(x.normal(HEADS, 32), max_distance=128)),
    "T5 table": lambda x: x.attention(relative_bias=foveal.RelativeBias(x.normal(HEADS, KEYS, KEYS))),
    # Caches.
    "linear cache": lambda x: x.cached(x.cache(k=x.qkv(KEYS)[1], v=x.qkv(KEYS)[2], page_table=None)),
    "paged cache": lambda x: x.cached(),
    "left padding": lambda x: x.cached(x.cache(left_padding=x.array([129, 7]))),
    "V page table": lambda x: x.cached(x.cache(v_page_table=x.page_table())),
    "second pool": lambda x: x.cached(x.cache(page_table=x.page_table(True), second_k=x.pool(), second_v=x.pool())),
    "ring": lambda x: x.cached(x.cache(ring=foveal.Ring(size=100)), window=100),
    "position shift": lambda x: x.cached(
        x.cache(ring=foveal.Ring(size=96), position_shift=True), rope=x.rope(), window=100, sink_tokens=4
    ),
    "beams": lambda x: x.cached(x.cache(lengths=x.array([333, 333]), beams=foveal.Beams(x.below(2, 1, 2, KEYS)))),
    "cross attention": _cross_attention,
    "MLA": _latent_cache,
    "mixed batch": _mixed_batch,
    "shared prefixes": _shared_prefixes,
    "batch invariance": lambda x: x.cached(batch_invariant=True),
    "INT8 cache": lambda x: _eight_bit_cache(x, "int8"),
}

# NumPy lacks the dtypes of these, or they need limits that only `foveal.cross_check` has.
TORCH_FEATURES: dict[str, Feature] = {
    "bfloat16": lambda x: x.attention(),
    "8-bit products": lambda x: x.attention(precision="int8"),
    "FP8 products": lambda x: x.attention(precision="fp8", causal=True),
    "E4M3 inputs": lambda x: replace(x, dtype="float8_e4m3fn").attention(qkv_scales=(0.5, 2.0, 3.0)),
    "E4M3 cache": lambda x: _eight_bit_cache(x, "float8_e4m3fn"),
    "E5M2 cache": lambda x: _eight_bit_cache(x, "float8_e5m2"),
    "NVFP4 cache": _nvfp4_cache,
    "DeepSeek's records": _records,
    "Sol-Attn": lambda x: x.attention(sparsity=foveal.Sol(keep=[(-10, None)])),
    "E4M3 output": lambda x: x.attention(out_dtype=torch.float8_e4m3fn, out_scale=8.0),
    "NVFP4 output": lambda x: x.attention(out_dtype=torch.float4_e2m1fn_x2, out_scale=8.0),
}

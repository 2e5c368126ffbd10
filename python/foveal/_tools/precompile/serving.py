"""The calls that each way of serving makes. Tests hold the first two to what the adapters really do."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foveal._api._cache import CacheOfOneCall, KVCache, Ring
from foveal._api._options import QKNorm
from foveal._api._rope import Rope
from foveal._api._sweep import Call, Sizes, blank
from foveal._tools.precompile.layers import Layer
from foveal.transformers._store import TILE_KEYS


@dataclass(frozen=True)
class Serving:
    """One kind of layer, as it is served."""

    layer: Layer
    dtype: torch.dtype
    cache_dtype: torch.dtype
    page_size: int | None = None  # None for a linear cache
    rope: Rope | None = None
    keywords: Collection[str] = ()  # those that the calls of `cached` pass

    def backend(self, sizes: Sizes) -> Iterator[Call]:
        (batch, tokens, keys), layer = sizes, self.layer
        operands = self._queries(batch, tokens), *self._keys_and_values(self.dtype, batch, keys)
        masks: list[dict[str, Any]] = [{"mask": blank(torch.bool, batch, 1, tokens, keys)}]
        if layer.causal:
            paddings, windows = (None, _padding(sizes)), {None, layer.window}
            masks += [{"causal": True, "mask": mask, "window": window} for mask in paddings for window in windows]
        else:
            masks.append({})
        for mask in masks:
            yield Call(*operands, None, {"softcap": layer.softcap, **mask})

    def fused(self, sizes: Sizes) -> Iterator[Call]:
        batch, tokens, _ = sizes
        operands, linear = self._new_tokens(batch, tokens), self._cache(sizes)
        caches = (
            [linear, replace(linear, ring=Ring(size=sizes.keys - sizes.keys % TILE_KEYS))]
            if self.layer.window
            else [linear]
        )
        shared = {"rope": self.rope, "window": self.layer.window, "qk_norm": self._norm()}
        for cache, mask in itertools.product(caches, (None, _padding(sizes))):
            for positions in None, blank(torch.int32, batch, tokens):
                yield Call(*operands, cache, {"mask": mask, "positions": positions, **shared})

    def cached(self, sizes: Sizes) -> Iterator[Call]:
        batch, tokens, _ = sizes
        cache, offsets = self._cache(sizes), blank(torch.int32, batch + 1)
        packed = {"q_offsets": offsets, "max_q_len": tokens}
        is_unrotated = self.rope is None and "rope" in self.keywords  # a layer with no RoPE, among those that have it
        for rows, lengths in ((batch, tokens), {}), ((batch - 1 + tokens,), packed):
            values = {
                "rope": self.rope,
                "positions": None if is_unrotated else blank(torch.int32, *rows),
                "qk_norm": self._norm(),
                "batch_invariant": True,
            }
            chosen = {name: values[name] for name in self.keywords}
            scores = {"window": self.layer.window, "softcap": self.layer.softcap}
            yield Call(*self._new_tokens(*rows), cache, chosen | scores | lengths)

    def _queries(self, *rows: int) -> Tensor:
        return blank(self.dtype, *rows, self.layer.heads, self.layer.dim)

    def _keys_and_values(self, dtype: torch.dtype, *rows: int) -> tuple[Tensor, Tensor]:
        shape = (*rows, self.layer.kv_heads)
        return blank(dtype, *shape, self.layer.dim), blank(dtype, *shape, self.layer.v_dim)

    def _new_tokens(self, *rows: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._queries(*rows), *self._keys_and_values(self.dtype, *rows)

    def _norm(self) -> QKNorm | None:
        weights = blank(torch.float32, self.layer.dim)
        return QKNorm(weights, weights) if self.layer.has_norm else None

    def _cache(self, sizes: Sizes) -> KVCache:
        batch, _, keys = sizes
        page_size = self.page_size or keys
        width = -(-keys // page_size)
        return CacheOfOneCall(
            *self._keys_and_values(self.cache_dtype, batch, page_size),
            blank(torch.int32, batch),
            page_table=blank(torch.int32, batch, width) if self.page_size else None,
        )


def _padding(sizes: Sizes) -> Tensor:
    return blank(torch.bool, sizes.batch, 1, 1, sizes.keys)

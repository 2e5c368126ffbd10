"""A fused model's cache. It moves into the caller's transformers cache, so `generate` and its users keep their own."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, StaticCache

from foveal._cache import KVCache
from foveal.transformers import _layers
from foveal.transformers._graph import Graphs
from foveal.transformers._step import LayerState

_SPARE_TOKENS = 256


class Store(CacheLayerMixin):
    """The keys and values of all layers. To transformers they are one layer, since they share a length."""

    is_croppable = True
    is_sliding = False
    supports_early_init = False

    def __init__(self, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.capacity = capacity
        self.length = 0  # what `lengths` holds, so that the host never reads it
        self.layers: list[LayerState] = []
        self.graphs = Graphs()

    @staticmethod
    def inside(cache: Any) -> "Store":
        """The store of a cache. An empty cache is given one."""
        if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
            kind = (
                f"an offloaded {type(cache).__name__}" if getattr(cache, "offloading", False) else type(cache).__name__
            )
            raise ValueError(f"the cache is {kind}; a fused model takes a DynamicCache or a StaticCache on its device")
        if not (cache.layers and isinstance(cache.layers[0], Store)):
            if cache.get_seq_length() > 0:
                raise ValueError("the cache was filled by a model that is not fused; pass an empty one")
            cache.layers = [Store(cache.get_max_length() if isinstance(cache, StaticCache) else 0)]
            cache.layer_class_to_replicate = None
        store: Store = cache.layers[0]
        return store

    @property
    def lengths(self) -> Tensor:
        lengths: Tensor = self.layers[0].cache.lengths
        return lengths

    def make_room(self, decoder: Any, hidden: Tensor, dtype: torch.dtype | None) -> None:
        batch, tokens, _ = hidden.shape
        needed = self.length + tokens
        if self.length > 0 and batch != len(self.lengths):
            raise ValueError(f"the batch has {batch} sequences, but the cache has {len(self.lengths)}")
        capacity = self.capacity if needed <= self.capacity else needed + max(needed // 4, _SPARE_TOKENS)
        if self.length == 0:
            self._allocate(decoder, hidden, capacity, dtype)
        elif capacity > self.capacity:
            self._move(torch.arange(batch, device=hidden.device), capacity)

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self.lengths.add_(tokens)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.inference_mode(False)  # the cache may be continued outside that mode
    def _allocate(self, decoder: Any, hidden: Tensor, capacity: int, dtype: torch.dtype | None) -> None:
        device = hidden.device
        usual = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
        lengths = torch.zeros(len(hidden), dtype=torch.int32, device=device)
        self.reset()
        self.capacity = capacity
        for layer in decoder.layers:
            shape = (len(hidden), capacity, decoder.config.num_key_value_heads, layer.self_attn.head_dim)
            k, v = (torch.empty(shape, dtype=dtype or usual, device=device) for _ in "kv")
            scales: dict[str, Any] = _layers.fp8_scales(layer) if dtype else {}
            self.layers.append(LayerState(KVCache(k, v, lengths, **scales), _layers.norm_of(layer.self_attn)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.inference_mode(False)
    def _move(self, sequences: Tensor, capacity: int) -> None:
        """Keeps these sequences, in new tensors. Only one layer is held twice at a time."""
        lengths = self.lengths[sequences]
        self.capacity = capacity
        self.graphs.clear()
        for index, layer in enumerate(self.layers):
            k, v = (old.new_empty(len(sequences), capacity, *old.shape[2:]) for old in (layer.cache.k, layer.cache.v))
            self._gather(layer.cache, sequences, k, v)
            cache = dataclasses.replace(layer.cache, k=k, v=v, lengths=lengths)
            self.layers[index] = LayerState(cache, layer.norm)

    def _gather(self, source: KVCache, sequences: Tensor, k: Tensor, v: Tensor) -> None:
        for old, new in ((source.k, k), (source.v, v)):
            new[:, : self.length] = old[sequences, : self.length]

    # What transformers asks of a layer.

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def reset(self) -> None:
        self.length, self.layers = 0, []
        self.graphs.clear()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; pass -n to remove the last n tokens")
        if self.length > 0:
            self.advance(max(int(tokens_to_remove), -self.length))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, so that a graph stays valid."""
        if self.length == 0 or len(beam_idx) != len(self.lengths):
            self.batch_select_indices(beam_idx)
            return
        beam_idx = beam_idx.to(self.lengths.device)
        for layer in self.layers:
            self._gather(layer.cache, beam_idx, layer.cache.k, layer.cache.v)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.length > 0:
            self._move(torch.arange(len(self.lengths), device=self.lengths.device)[indices], self.capacity)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.length > 0:
            self.batch_select_indices(torch.arange(len(self.lengths)).repeat_interleave(repeats))

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("the cache belongs to a fused model; give this model a new one")

    lazy_initialization = update

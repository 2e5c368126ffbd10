"""A fused model's layers in the caller's transformers cache, which stays in use."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticCache

from foveal.transformers._route import running
from foveal.transformers._store import Store

_FOREIGN = "the cache belongs to a fused model; give this model a new one"


def store_of(cache: Any) -> Store | None:
    return next((layer.store for layer in getattr(cache, "layers", ()) if isinstance(layer, FusedLayer)), None)


def take_over(cache: Any, config: Any) -> Store:
    """The store of a cache. An empty cache is given one, in place of its layers of plain keys and values."""
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        kind = ("an offloaded " if getattr(cache, "offloading", False) else "") + type(cache).__name__
        raise ValueError(f"the cache is {kind}; a fused model takes a DynamicCache or a StaticCache on its device")
    return store_of(cache) or _give_store(cache, config)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _give_store(cache: Any, config: Any) -> Store:
    if cache.get_seq_length() > 0:
        raise ValueError("the cache was filled by a model that is not fused; pass an empty one")
    usual: list[Any] = DynamicCache(config=config).layers
    fused = [index for index, layer in enumerate(usual) if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)]
    given = cache.layers if len(cache.layers) == len(usual) else None  # one with no config keeps every key
    windows = {i: usual[i].sliding_window for i in fused if given and given[i].is_sliding and usual[i].is_sliding}
    store = Store(windows, max(cache.get_max_length(), 0) if isinstance(cache, StaticCache) else 0)
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        store.recorded_from = 0
    layers = list(given or usual)
    for index in fused:
        layers[index] = FusedLayer(store, index, is_first=index == fused[0], is_sliding=index in windows)
    cache.layers, cache.layer_class_to_replicate = layers, None
    return store


def has_other_states(cache: Any) -> bool:
    """Whether some layers keep a state of their own, as those of linear attention do."""
    return any(not isinstance(x, FusedLayer) and type(x).__name__ != "DummyLayer" for x in cache.layers)


class FusedLayer(CacheLayerMixin):
    """transformers asks each layer in turn to crop or reorder itself, and the first does so for the whole store."""

    is_croppable = True
    is_initialized = False
    supports_early_init = False

    def __init__(self, store: Store, index: int, is_first: bool, is_sliding: bool) -> None:
        # The base class would assign `keys` and `values`.
        self.store, self.index, self.is_first, self.is_sliding = store, index, is_first, is_sliding

    def _pass(self) -> Any:
        return running.now if running.now is not None and running.now.store is self.store else None

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if (current := self._pass()) is None:
            raise ValueError(_FOREIGN)
        return current.update(self.index, key_states, value_states)

    def lazy_initialization(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_FOREIGN)

    def get_seq_length(self) -> Any:
        current = self._pass()
        return self.store.length if current is None else current.length_of(self.index)

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """A mask has a column for each token, even for those that a ring has dropped."""
        current = self._pass()
        return self.store.length + query_length if current is None else current.mask_width, 0

    @property
    def record_past(self) -> bool:
        return self.store.recorded_from is not None

    @record_past.setter
    def record_past(self, value: bool) -> None:
        if value != self.record_past:
            self.store.recorded_from = self.store.length if value else None

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.store.reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; pass -n to remove the last n tokens")
        if self.is_first:
            self.store.crop(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_first:
            self.store.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_first:
            self.store.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.store.length > 0:
            self.batch_select_indices(torch.arange(len(self.store.lengths)).repeat_interleave(repeats))

    @property
    def keys(self) -> NoReturn:  # type: ignore[override]
        raise ValueError("a fused model's cache has no keys and values to read; copy it with copy.deepcopy(cache)")

    values = keys

"""A fused model's KV cache. It replaces the layers of the caller's transformers cache, which stays in use."""

import contextlib
import dataclasses
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache, StaticCache
from transformers.utils.import_utils import is_tracing

from foveal._api._cache import KVCache
from foveal.transformers import _layers, _scales
from foveal.transformers._graph import Graph
from foveal.transformers._step import require

_SPARE_TOKENS = 256
_EDITED = "the weights that gave this FP8 cache its scales have changed; pass an empty cache"


class FusedLayer(CacheLayerMixin):
    """The keys and values of all layers. To transformers they are one layer, since they share a length."""

    is_croppable = True
    is_sliding = False
    is_initialized = False
    supports_early_init = False

    def __init__(self, first_capacity: int) -> None:  # the base class would assign `keys` and `values`
        self.first_capacity = first_capacity
        self.graphs: dict[Any, Graph] = {}
        self.reset()

    def reset(self) -> None:
        self.layers: list[KVCache] = []
        self.graphs.clear()
        self.expected_length = 0  # the length that `generate` may reach
        self._length = 0  # a copy of `lengths` on the host, which saves a synchronisation
        self._is_in_callers_graph = False  # replays of a caller's CUDA graph advance `lengths`, but not `_length`
        self._layer_ids: list[int] = []
        self._weight_norms: Tensor | None = None

    @staticmethod
    def of(cache: Any) -> "FusedLayer":
        """The fused layer of a transformers cache. An empty cache is given one."""
        if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
            kind = ("an offloaded " if getattr(cache, "offloading", False) else "") + type(cache).__name__
            raise ValueError(f"the cache is {kind}; a fused model takes a DynamicCache or a StaticCache on its device")
        if not (cache.layers and isinstance(cache.layers[0], FusedLayer)):
            if cache.get_seq_length() > 0:
                raise ValueError("the cache was filled by a model that is not fused; pass an empty one")
            cache.layers = [FusedLayer(cache.get_max_length() if isinstance(cache, StaticCache) else 0)]
            cache.layer_class_to_replicate = None
        return cast(FusedLayer, cache.layers[0])

    @property
    def lengths(self) -> Tensor:
        return cast(Tensor, self.layers[0].lengths)

    @property
    def length(self) -> int:
        if not torch.compiler.is_compiling() and self._is_in_callers_graph and not is_tracing():
            self._length = int(self.lengths[0])
            if self._length > self.capacity:
                raise ValueError(f"a graph has replayed beyond the cache's {self.capacity} tokens; use a larger one")
        return self._length

    @property
    def capacity(self) -> int:
        """In tokens. The layers' capacities differ only after a failed allocation."""
        return min([layer.k.shape[1] for layer in self.layers]) if self.layers else self.first_capacity

    def reserve(self, decoder: Any, hidden: Tensor, dtype: torch.dtype | None) -> None:
        batch, tokens, _ = hidden.shape
        device, length, capacity = hidden.device, self.length, self.capacity
        if dtype is None:
            dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
        if length > 0:
            self._check_fit(decoder, batch, dtype, device)
        if (needed := length + tokens) > capacity:
            # Each growth costs a copy and a capture, but short texts in a large batch must not get mostly spare slots.
            wanted = needed + max(needed // 4, _SPARE_TOKENS)
            capacity = min(wanted, max(needed + needed * 3 // 4, self.expected_length))
        if length == 0:
            self._allocate(decoder, batch, capacity, dtype, device)
        elif capacity > self.capacity:
            self._resize(capacity)
        if is_tracing():  # a compiled step may be captured later
            self._is_in_callers_graph = True

    def _check_fit(self, decoder: Any, batch: int, dtype: torch.dtype, device: torch.device) -> None:
        k = self.layers[0].k
        if batch != len(k):
            raise ValueError(f"the batch has {batch} sequences, but the cache has {len(k)}")
        if (k.dtype, k.device) != (dtype, device):
            raise ValueError(f"the cache is {k.dtype} on {k.device}, and not {dtype} on {device}; pass an empty cache")
        if _layer_ids(decoder) != self._layer_ids:
            raise ValueError("the cache was filled by other layers, or in another order; pass an empty cache")
        if self._weight_norms is not None:
            norms = _scales.weight_norms(decoder)
            if norms.shape != self._weight_norms.shape:
                raise ValueError(_EDITED)
            require(torch.isclose(norms, self._weight_norms, rtol=1e-3, atol=0), _EDITED)

    def advance(self, tokens: int) -> None:
        self.lengths.add_(tokens)
        self._length += tokens

    def rewind(self, length: int, capacity: int) -> None:
        """Undoes a call that failed. It has written only beyond `length`."""
        if length == 0:
            self.reset()
            return
        self._length = length
        self.lengths.fill_(length)
        with contextlib.suppress(RuntimeError, MemoryError):  # shrinking allocates, and spare slots do no harm
            self._resize(capacity)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.inference_mode(False)  # the cache may be continued outside that mode
    def _allocate(self, decoder: Any, batch: int, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.reset()
        lengths, is_fp8 = torch.zeros(batch, dtype=torch.int32, device=device), dtype == torch.float8_e4m3fn
        for layer in _layers.layers_of(decoder):
            shape = (batch, capacity, decoder.config.num_key_value_heads, layer.self_attn.head_dim)
            k, v = (torch.empty(shape, dtype=dtype, device=device) for _ in "kv")
            scales: dict[str, Any] = _scales.scales_of(decoder, layer) if is_fp8 else {}
            self.layers.append(KVCache(k, v, lengths, **scales))
        self._layer_ids = _layer_ids(decoder)
        self._weight_norms = _scales.weight_norms(decoder) if is_fp8 else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.inference_mode(False)
    def _resize(self, capacity: int) -> None:
        """Layer by layer, so that only one layer is held twice, and a failed allocation loses no token."""
        for index, layer in enumerate(self.layers):
            if layer.k.shape[1] != capacity:
                self.graphs.clear()
                k, v = (_with_capacity(x[:, : self._length], capacity) for x in (layer.k, layer.v))
                self.layers[index] = dataclasses.replace(layer, k=k, v=v)

    # Spare slots are uninitialised memory, so a copy or a pickle gets only the tokens.

    def __getstate__(self) -> dict[str, Any]:
        length, layers = self.length, []
        for layer in self.layers:
            k, v = (_with_capacity(x[:, :length], length).view(torch.uint8) for x in (layer.k, layer.v))
            layers.append((k, v, layer.k.dtype, layer.k_scale, layer.v_scale))  # torch cannot unpickle FP8 tensors
        return vars(self) | {"layers": layers, "graphs": {}, "capacity": self.capacity}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layers=[], _is_in_callers_graph=False)
        capacity = vars(self).pop("capacity")
        for k, v, dtype, k_scale, v_scale in state["layers"]:
            lengths = self.lengths if self.layers else k.new_full((len(k),), self._length, dtype=torch.int32)
            k, v = (_with_capacity(x, capacity).view(dtype) for x in (k, v))
            self.layers.append(KVCache(k, v, lengths, k_scale=k_scale, v_scale=v_scale))

    # What transformers asks of a layer.

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; pass -n to remove the last n tokens")
        if (length := self.length) > 0:
            self.advance(max(int(tokens_to_remove), -length))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, so that a graph stays valid. Nothing is allocated after the first write."""
        if (length := self.length) == 0 or len(beam_idx) != len(self.lengths):
            self.batch_select_indices(beam_idx)
            return
        beam_idx = beam_idx.to(self.lengths.device)
        held = [x[:, :length].view(torch.uint8) for layer in self.layers for x in (layer.k, layer.v)]
        scratch = held[0].new_empty(held[0].shape)
        for tokens in held:
            tokens.copy_(torch.index_select(tokens, 0, beam_idx, out=scratch))

    @torch.inference_mode(False)
    def batch_select_indices(self, indices: Tensor) -> None:
        """All layers change at once, since they share their lengths."""
        if (length := self.length) > 0:
            lengths, capacity, layers = self.lengths[indices], self.capacity, []
            for layer in self.layers:
                k, v = (_with_capacity(x[indices, :length], capacity) for x in (layer.k, layer.v))
                layers.append(dataclasses.replace(layer, k=k, v=v, lengths=lengths))
            self.graphs.clear()
            self.layers = layers

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.length > 0:
            self.batch_select_indices(torch.arange(len(self.lengths)).repeat_interleave(repeats))

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("the cache belongs to a fused model; give this model a new one")

    lazy_initialization = update

    @property
    def keys(self) -> NoReturn:  # type: ignore[override]
        raise ValueError("a fused model's cache has no keys and values to read; copy it with copy.deepcopy(cache)")

    values = keys


def _with_capacity(tokens: Tensor, capacity: int) -> Tensor:
    larger = tokens.new_empty(len(tokens), capacity, *tokens.shape[2:])
    larger[:, : tokens.shape[1]] = tokens
    return larger


def _layer_ids(decoder: Any) -> list[int]:
    return [layer._modules["self_attn"].layer_idx for layer in _layers.layers_of(decoder)]

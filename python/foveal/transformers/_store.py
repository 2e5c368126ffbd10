"""The keys and values of a fused model's layers. They share a length, and a window layer's lie in a ring."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from foveal._api._cache import KVCache, Ring
from foveal.transformers import _scales
from foveal.transformers._plan import Plan, Slot

_SPARE_TOKENS = 256
TILE_KEYS = 16  # a GPU reads a ring faster if no tile of keys straddles its end
_EDITED = "the weights that gave this FP8 cache its scales have changed; pass an empty cache"


def require(condition: Tensor, message: str, on_device: bool = False) -> None:
    """Raises ValueError. A trace cannot read the condition, so there it asserts on the device."""
    if on_device or is_tracing(condition):
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


class Store:
    def __init__(self, windows: dict[int, int], first_capacity: int) -> None:
        """`windows` has an entry for each layer of transformers' cache that would keep only a window."""
        self._all_windows, self._first_capacity = windows, first_capacity
        self.graphs: dict[Any, Any] = {}
        self.recorded_from: int | None = None  # while drafts are tried, the length that a crop may return to
        self.passes = 0  # how many have begun outside a trace
        self.reset()

    def reset(self) -> None:
        self.layers: list[KVCache] = []
        self.windows: list[int | None] = []
        self.graphs.clear()
        self.capacity = self._first_capacity  # in tokens; a ring has fewer slots
        self.expected_length = 0  # the length that `generate` may reach
        self.is_spoilt = False  # a failed call has advanced recurrent states beside this store
        self.recorded_from = None if self.recorded_from is None else 0
        self._length = 0  # a copy of `lengths` on the host, which saves a synchronisation
        self._end = 0  # of the tokens of the last pass
        self._shortest = 0  # the least length whose windows the rings held when they last changed
        self._is_in_callers_graph = False  # replays of a caller's CUDA graph advance `lengths`, but not `_length`
        self._slots: list[Slot] = []
        self._weight_norms: Tensor | None = None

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

    def reserve(self, plan: Plan, batch: int, tokens: int, dtype: torch.dtype) -> None:
        length, capacity = self.length, self.capacity
        if length > 0:
            self._check_fit(plan, batch, dtype)
        if (needed := length + tokens) > capacity:
            # Each growth costs a copy and a capture, but short texts in a large batch must not get mostly spare slots.
            wanted = needed + max(needed // 4, _SPARE_TOKENS)
            capacity = min(wanted, max(needed + needed * 3 // 4, self.expected_length))
        if length == 0:
            self._allocate(plan, batch, tokens, capacity, dtype)
        elif capacity > self.capacity or any(self.windows):
            held, needs = self.sizes(), self._sizes_for(tokens, capacity)
            may_shrink = not is_tracing()
            sizes = [
                wanted if size < least or (may_shrink and size > 2 * wanted) else size
                for size, (least, wanted) in zip(held, needs, strict=True)
            ]
            if capacity > self.capacity or sizes != held:
                self._resize(capacity, sizes)
        if is_tracing():  # a compiled step may be captured later
            self._is_in_callers_graph = True
        else:
            self.passes, self._end = self.passes + 1, needed

    def sizes(self) -> list[int]:
        return [layer.k.shape[1] for layer in self.layers]

    def _sizes_for(self, tokens: int, capacity: int) -> list[tuple[int, int]]:
        """The slots that each layer needs for a call, and those that it gets if it is allocated now.

        A call overwrites no key that its first query sees, so that a failed call can be undone.
        """
        recorded = 0 if self.recorded_from is None else self._length - self.recorded_from
        is_final = self._length == 0 and self.recorded_from is None  # nothing returns to the start of this prompt
        sizes = []
        for slot, window in zip(self._slots, self.windows, strict=True):
            # Under a dense mask a reader's first query reaches back by the call's tokens, once these are written.
            new = 2 * tokens if slot.is_shared else 1 if is_final else tokens
            least = capacity if window is None else min(window - 1 + recorded + new, capacity)
            wanted = least + least // 8
            sizes.append((least, min(wanted + -wanted % TILE_KEYS, capacity)))
        return sizes

    def _check_fit(self, plan: Plan, batch: int, dtype: torch.dtype) -> None:
        k = self.layers[0].k
        if self.is_spoilt:
            raise ValueError("a call failed after it had changed this cache's recurrent states; pass an empty cache")
        if batch != len(k):
            raise ValueError(f"the batch has {batch} sequences, but the cache has {len(k)}")
        if (k.dtype, k.device) != (dtype, plan.device):
            wanted = f"{dtype} on {plan.device}"
            raise ValueError(f"the cache is {k.dtype} on {k.device}, and not {wanted}; pass an empty cache")
        if plan.slots != self._slots:
            raise ValueError("the cache was filled by other layers, or in another order; pass an empty cache")
        if self._weight_norms is not None:
            norms = _scales.weight_norms(cast(Any, plan.bounds))
            if norms.shape != self._weight_norms.shape:
                raise ValueError(_EDITED)
            require(torch.isclose(norms, self._weight_norms, rtol=1e-3, atol=0), _EDITED)

    def advance(self, tokens: int) -> None:
        self.lengths.add_(tokens)
        self._length += tokens

    def crop(self, tokens: int) -> None:
        if (length := self.length) > 0:
            kept, shortest = max(length - tokens, 0), self._shortest_after(length)
            if 0 < kept < shortest:
                raise ValueError(
                    f"the cache's window layers have dropped the keys that a crop to {kept} tokens needs; call "
                    "cache.activate_past_recording() first, or start from a DynamicCache() with no config"
                )
            self._shortest = shortest
            self.advance(kept - length)
            self.recorded_from = None if self.recorded_from is None else kept

    def _shortest_after(self, end: int) -> int:
        """The least length that can be continued, once the rings have been written up to `end`."""
        rings = [(size, window) for size, window in zip(self.sizes(), self.windows, strict=True) if window]
        return max([self._shortest] + [end - size + window - 1 for size, window in rings if end > size])

    def rewind(self, length: int, capacity: int, sizes: list[int]) -> None:
        """Undoes a call that failed."""
        if length == 0:
            self.reset()
            return
        self._shortest = min(self._shortest_after(max(self._end, length)), length)
        self._length = length
        self.lengths.fill_(length)
        with contextlib.suppress(RuntimeError, MemoryError):  # shrinking allocates, and spare slots do no harm
            self._resize(capacity, list(map(min, sizes, self.sizes())))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.inference_mode(False)  # the cache may be continued outside that mode
    def _allocate(self, plan: Plan, batch: int, tokens: int, capacity: int, dtype: torch.dtype) -> None:
        expected_length = self.expected_length
        self.reset()
        self._slots, self.capacity, self.expected_length = plan.slots, capacity, expected_length
        self.windows = [None if slot.is_latent else self._all_windows.get(slot.layer) for slot in plan.slots]
        lengths = torch.zeros(batch, dtype=torch.int32, device=plan.device)
        bounds: Any = plan.bounds if dtype == torch.float8_e4m3fn else None
        for index, (slot, (_, size)) in enumerate(zip(plan.slots, self._sizes_for(tokens, capacity), strict=True)):
            k = torch.empty(batch, size, slot.heads, slot.dim, dtype=dtype, device=plan.device)
            v = k[..., : slot.v_dim] if slot.is_latent else k.new_empty(*k.shape[:3], slot.v_dim)
            scales = bounds[index].scales() if bounds else {}
            self.layers.append(KVCache(k, v, lengths, ring=Ring() if size < capacity else None, **scales))
        self._weight_norms = _scales.weight_norms(bounds) if bounds else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.inference_mode(False)
    def _resize(self, capacity: int, sizes: list[int]) -> None:
        """Layer by layer, so that only one layer is held twice, and a failed allocation loses no token."""
        self.graphs.clear()
        self.capacity = min(self.capacity, capacity)
        for index, (held, size) in enumerate(zip(self.sizes(), sizes, strict=True)):
            self._shortest = self._shortest_after(self._length)
            change = partial(_with_slots, length=self._length, size=size) if size != held else None
            self.layers[index] = self._changed(index, change, ring=Ring() if size < capacity else None)
        self.capacity = capacity

    def _changed(self, index: int, change: Callable[[Tensor], Tensor] | None, **fields: Any) -> KVCache:
        layer, slot = self.layers[index], self._slots[index]
        if change is not None:
            k = change(layer.k)
            fields.update(k=k, v=k[..., : slot.v_dim] if slot.is_latent else change(layer.v))
        return dataclasses.replace(layer, **fields)

    def _pools(self, index: int) -> list[Tensor]:
        layer = self.layers[index]
        return [layer.k] if self._slots[index].is_latent else [layer.k, layer.v]

    def reorder(self, indices: Tensor) -> None:
        """In place, so that a graph stays valid. Nothing is allocated after the first write."""
        if (length := self.length) == 0 or len(indices) != len(self.lengths):
            self.select(indices)
            return
        indices = indices.to(self.lengths.device)
        held = [x[:, :length].view(torch.uint8) for index in range(len(self.layers)) for x in self._pools(index)]
        scratch = held[0].new_empty(max(x.numel() for x in held))
        for tokens in held:
            tokens.copy_(torch.index_select(tokens, 0, indices, out=scratch[: tokens.numel()].view(tokens.shape)))

    @torch.inference_mode(False)
    def select(self, indices: Tensor) -> None:
        """All layers change at once, since they share their lengths."""
        if (length := self.length) > 0:
            lengths = self.lengths[indices]

            def selected(x: Tensor) -> Tensor:
                return _padded(x[indices, :length], x.shape[1])

            self.layers = [self._changed(index, selected, lengths=lengths) for index in range(len(self.layers))]
            self.graphs.clear()

    # Spare slots are uninitialised memory, so a copy or a pickle gets only the tokens.

    def __getstate__(self) -> dict[str, Any]:
        length, layers = self.length, []
        for index, layer in enumerate(self.layers):
            pools = [x[:, :length].clone(memory_format=torch.contiguous_format) for x in self._pools(index)]
            fields = {"ring": layer.ring, "k_scale": layer.k_scale, "v_scale": layer.v_scale}
            # torch cannot unpickle FP8 tensors.
            layers.append(([x.view(torch.uint8) for x in pools], layer.k.dtype, layer.k.shape[1], fields))
        return vars(self) | {"layers": layers, "graphs": {}}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layers=[], _is_in_callers_graph=False)
        for slot, (pools, dtype, size, fields) in zip(self._slots, state["layers"], strict=True):
            k, *v = (_padded(x, size).view(dtype) for x in pools)
            lengths = self.lengths if self.layers else k.new_full((len(k),), self._length, dtype=torch.int32)
            self.layers.append(KVCache(k, v[0] if v else k[..., : slot.v_dim], lengths, **fields))


def _padded(tokens: Tensor, size: int) -> Tensor:
    larger = tokens.new_empty(len(tokens), size, *tokens.shape[2:])
    larger[:, : tokens.shape[1]] = tokens
    return larger


def _with_slots(old: Tensor, length: int, size: int) -> Tensor:
    """Token j moves to slot j % size. Dropped tokens become zeros, since a mask cannot hide a NaN."""
    held = old.shape[1]
    new = (old.new_zeros if length > held else old.new_empty)(len(old), size, *old.shape[2:])
    first = max(length - min(held, size), 0)
    while first < length:
        source, target = first % held, first % size
        count = min(length - first, held - source, size - target)
        new[:, target : target + count] = old[:, source : source + count]
        first += count
    return new

"""One pass of a fused decoder. The model's own code runs, and its masks, cache writes and attention calls end here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from foveal._api._attention import attend
from foveal._api._cache import CacheOfOneCall
from foveal._api._rope import Rope
from foveal.transformers import _gates, _interface, _latent, _masks, _norms
from foveal.transformers._causal_mask import Band, CausalMask
from foveal.transformers._plan import LayerPlan, Plan
from foveal.transformers._rotations import Rotation
from foveal.transformers._route import running
from foveal.transformers._store import Store, require

_CHANGED = "a layer of this fused model does not use its cache and attention as it did when fused; unfuse the model"
_DROPPED = "attention_mask shows keys that a window layer has dropped; start from a DynamicCache() with no config"


class Pass:
    """What the cache's layers and the mask functions ask of a step or a probe.

    A static pass gives the model no number that depends on the cache's length, as a StaticCache does, so that one
    captured or compiled graph serves all lengths.
    """

    def __init__(self, store: Store | None, length: int, tokens: int, is_static: bool) -> None:
        self.store, self.length, self.tokens, self.is_static = store, length, tokens, is_static
        self.mask_width = store.capacity if store is not None and is_static else length + tokens
        self.masks: list[Tensor] = []

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        outer = running.now, running.layer
        running.now, running.layer = self, None
        try:
            return forward(**inputs)
        finally:
            running.now, running.layer = outer

    def make_mask(self, **arguments: Any) -> Tensor | None:
        """As the backend's, but a step of one token has a band too, and nothing is read back from the device."""
        if self.store is None:
            return _masks.make_mask(**arguments)
        window = _masks._causal_window(arguments["mask_function"], arguments.get("config"), arguments)
        if window is None:
            skips: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            mask: Any = masking_utils.sdpa_mask(**arguments | skips)
        else:
            padding, keys = arguments.get("attention_mask"), arguments["kv_length"]
            band = Band(keys, window or None, None if padding is None else padding[:, None, None, :keys])
            mask = CausalMask.of(band, (arguments["batch_size"], 1, arguments["q_length"], keys), arguments["device"])
        self.masks.append(mask)
        return self.masks[-1]


class Step(Pass):
    def __init__(
        self,
        plan: Plan,
        store: Store | None,
        length: int,
        tokens: int,
        dtype: torch.dtype,
        is_static: bool,
        defers: bool,
    ) -> None:
        super().__init__(store, length, tokens, is_static)
        self._plan, self._dtype, self._defers = plan, dtype, defers
        self._calls = 0
        self._written: dict[int, tuple[Tensor, Tensor]] = {}  # the new keys and values, by slot
        self._is_attending = False
        self._is_deferring = False
        self.angles: tuple[Tensor, ...] = ()  # what the current layer gave the stand-in for its RoPE
        self._ropes: list[tuple[Tensor, Rotation, Rope]] = []
        self._seen: list[tuple[Tensor | None, int | None, dict[str, Any]]] = []  # each mask's options
        self._rows: Tensor | None = None
        norms = [layer.deferral.norms if layer.deferral else None for layer in plan.layers] if defers else []
        self._norms = _norms.options_of(norms, plan.device)

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        out = super().run(forward, inputs)
        if self._calls != len(self._plan.layers):
            raise ValueError(_CHANGED)
        return out

    def call(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Runs an attention module."""
        layers = self._plan.layers
        if self._calls == len(layers) or (layer := layers[self._calls]).module is not module:
            raise ValueError(_CHANGED)
        # With no cache, a layer that shares its keys must hand them on finished.
        is_handed_on = self.store is None and self._plan.slots[layer.slot].is_shared
        deferral = layer.deferral if self._defers and not is_handed_on else None
        if deferral is not None and torch.compiler.is_compiling() and not deferral.originals.hold():
            deferral = None
        running.layer, self._is_attending, self._is_deferring = layer, True, deferral is not None
        if deferral is not None:
            out = deferral.forward(*args, **keywords)
        else:
            out = type(module).forward(module, *args, **keywords)
        if self._is_attending:
            raise ValueError(_CHANGED)
        running.layer = None
        self._calls += 1
        return out

    def length_of(self, index: int) -> Any:
        assert self.store is not None
        is_written = any(self._plan.slots[slot].layer == index for slot in self._written)
        return (self.store.lengths[0] if self.is_static else self.length) + (self.tokens if is_written else 0)

    def update(self, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Returns only the new tokens, which the attention call then appends."""
        layer = running.layer
        if layer is None:
            raise ValueError("a fused model caches only its self-attention; for cross attention, unfuse the model")
        slot = self._plan.slots[layer.slot]
        if self.store is None or slot.layer != index or layer.slot in self._written or k.shape[2] != self.tokens:
            raise ValueError(_CHANGED)
        self._written[layer.slot] = k, v
        if slot.is_latent and not self._absorbs(layer):
            return _latent.append(self.store.layers[layer.slot], self.length, k, v)
        return k, v

    def _absorbs(self, layer: LayerPlan) -> bool:
        return layer.expansion is not None and self.length > 0 and self.tokens <= _latent.MOST_ABSORBED_QUERIES

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor | _gates.Result, None]:
        _interface.refuse_keywords(module, dropout, keywords)
        call = partial(
            self._attend, query, key, value, attention_mask, {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        )
        if self._is_deferring and running.layer.deferral.is_gated:
            return _gates.result_of(call, query, value), None
        return call(None), None

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        options: dict[str, Any],
        gate: Tensor | None,
    ) -> Any:
        layer, store = running.layer, self.store
        if not self._is_attending or (store is not None and layer.slot not in self._written):
            raise ValueError(_CHANGED)
        self._is_attending = False
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        if not q.dtype == k.dtype == v.dtype == self._dtype:  # under autocast, a norm or RoPE may give float32
            q, k, v = (x.to(self._dtype) for x in (q, k, v))
        kept = None if store is None else store.windows[layer.slot]
        seen = next((seen for mask, window, seen in self._seen if mask is attention_mask and window == kept), None)
        if seen is None:
            self._seen.append((attention_mask, kept, seen := self._visibility(attention_mask, kept)))
        options.update(seen)
        if self._is_deferring:
            options.update(self._prologue(layer, len(q)), gate=gate)
        if store is None:
            return attend(q, k, v, None, options)

        cache, (new_k, new_v) = store.layers[layer.slot], self._written[layer.slot]
        if self._plan.slots[layer.slot].is_latent:
            if self._absorbs(layer):
                return _latent.attend(q, new_k, new_v, layer.expansion, cache, options)
            mask = options["mask"]
            return attend(q, k, v, None, options | {"mask": None if mask is None else mask[..., : k.shape[1]]})
        if key is not new_k or value is not new_v:
            raise ValueError(_CHANGED)
        if layer.writes:
            return attend(q, k, v, cache, options)
        fields = {"ring": cache.ring, "k_scale": cache.k_scale, "v_scale": cache.v_scale}
        filled = CacheOfOneCall(cache.k, cache.v, cache.lengths + self.tokens, **fields)
        return attend(q, None, None, filled, options)

    def _prologue(self, layer: LayerPlan, batch: int) -> dict[str, Any]:
        """The options that take the place of the steps that the layer has skipped."""
        assert layer.deferral is not None
        options: dict[str, Any] = {"qk_norm": self._norms[self._calls]}
        if (rotation := layer.deferral.rotation) is not None:
            rope = next((rope for x, kind, rope in self._ropes if x is self.angles[0] and kind == rotation), None)
            if rope is None:
                self._ropes.append((self.angles[0], rotation, rope := rotation.rope(self.angles)))
            if self._rows is None:
                self._rows = torch.arange(self.tokens, dtype=torch.int32, device=self._plan.device).expand(batch, -1)
            options.update(rope=rope, positions=self._rows)
        return options

    def _visibility(self, mask: Tensor | None, kept: int | None) -> dict[str, Any]:
        """As with "eager", the mask says what a query sees, among the keys that a layer with a window has `kept`."""
        causal, window, given = False, None, mask
        if mask is None:
            if self.tokens > 1:
                raise ValueError("a layer of this fused model got no mask, and would not be causal; unfuse the model")
        elif isinstance(mask, CausalMask) and mask.band is not None:
            causal, window, mask = True, mask.band.window, mask.band.padding
        elif isinstance(mask, CausalMask):
            if self.is_static:
                raise ValueError("a compiled or captured step of a fused model has no mask that other code can read")
            mask = mask.dense()
        if kept is None or (window is not None and window <= kept) or (self.length < kept and not self.is_static):
            return {"causal": causal, "window": window, "mask": mask}

        # The layer has the call's keys and the kept - 1 before them, however far the mask reaches.
        assert self.store is not None
        is_foreign = not causal and mask is not None and not any(given is each for each in self.masks)
        if is_foreign or self.tokens > 1:
            width = self.mask_width if mask is None else mask.shape[-1]
            is_kept = torch.arange(width, device=self._plan.device) > self.store.lengths[0] - kept
            if mask is None or mask.dtype == torch.bool:
                shown, mask = mask, is_kept if mask is None else mask & is_kept
            else:
                shown, mask = mask > torch.finfo(mask.dtype).min, mask.where(is_kept, -torch.inf)
            if is_foreign and shown is not None:
                require(is_kept | ~shown, _DROPPED, on_device=self.is_static)
        reach = kept + self.tokens - 2
        return {"causal": causal, "window": (reach if window is None else min(reach, window - 1), None), "mask": mask}


def forward(module: Any, /, *args: Any, **keywords: Any) -> Any:
    """Takes the place of an attention module's forward pass."""
    if running.now is None:
        return type(module).forward(module, *args, **keywords)
    return running.now.call(module, args, keywords)


def skip_norm(x: Tensor) -> Tensor:
    return x


def skip_rotation(operands: int, /, *args: Any, **_: Any) -> Any:
    running.now.angles = args[operands:]
    return args[0] if operands == 1 else args[:operands]

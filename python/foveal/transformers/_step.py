"""One pass through the layers. It reads RoPE, norms and windows from the model anew, so no copy can go stale."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import find_packed_sequence_indices
from transformers.utils.import_utils import is_tracing

from foveal._api._attention import attention, cached_attention
from foveal._api._cache import KVCache
from foveal._api._options import QKNorm
from foveal._api._rope import Rope
from foveal._api._sdpa import refuse_dropout
from foveal.transformers import _layers


class LayerInputs(NamedTuple):
    """The keyword `foveal`, which a layer gets in place of a mask, RoPE and a cache."""

    options: dict[str, Any]  # of `attention` and `cached_attention`
    cache: KVCache | None


@dataclass(frozen=True)
class Step:
    causal: bool
    mask: Tensor | None
    positions: Tensor | None
    caches: list[KVCache] | None

    def run(self, decoder: Any, hidden: Tensor) -> Tensor:
        layers, windows = _layers.layers_of(decoder), _layers.windows_of(decoder)
        shared = {"causal": self.causal, "mask": self.mask, **self._rope(decoder, hidden)}
        norms = _norms(layers) if _layers.has_qk_norm(decoder) else [None] * len(layers)
        for index, (layer, norm) in enumerate(zip(layers, norms, strict=True)):
            options = {"window": windows[index] if self.causal else None, "qk_norm": norm, **shared}
            hidden = layer(hidden, foveal=LayerInputs(options, None if self.caches is None else self.caches[index]))
        out: Tensor = decoder.norm(hidden)
        return out

    def _rope(self, decoder: Any, hidden: Tensor) -> dict[str, Any]:
        """A table for each sequence, with a row for each new token."""
        batch, tokens, _ = hidden.shape
        rows = torch.arange(tokens, dtype=torch.int32, device=hidden.device)[None]
        positions = self.positions
        if positions is None:
            positions = rows if self.caches is None else rows + self.caches[0].lengths[:1]
        table = rope_table(decoder, hidden, positions)
        return {"rope": Rope(table[0] if len(table) == 1 else table), "positions": rows.expand(batch, -1)}


def rope_table(decoder: Any, hidden: Tensor, positions: Tensor) -> Tensor:
    """float32 [B, S, D / 2, 2]. `rotary_emb` gives each angle twice, once for each channel of its pair."""
    is_hooked = _layers.has_hooks(decoder.rotary_emb)
    like = hidden if is_hooked else hidden.new_empty(0, dtype=torch.float32)  # only its dtype and device count
    first, second = zip(*(x.chunk(2, -1) for x in decoder.rotary_emb(like, positions)), strict=True)
    table = torch.stack(first, -1)
    if is_hooked:
        require(table == torch.stack(second, -1), "a hook on rotary_emb gives a pair two angles; remove the hook")
    return table.float()


def require(condition: Tensor, message: str) -> None:
    """Raises ValueError. A trace cannot read the condition, so there it asserts on the device."""
    if is_tracing(condition):
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def _norms(layers: list[Any]) -> list[QKNorm | None]:
    """None where a layer has to call its norms itself. All weights become float32 in one batch."""
    children = [layer._modules["self_attn"]._modules for layer in layers]  # Module.__getattr__ is slow
    pairs = [(each.get("q_norm"), each.get("k_norm")) for each in children]
    fusable = {
        index: (q, k)
        for index, (q, k) in enumerate(pairs)
        if _layers.is_plain_norm(q) and _layers.is_plain_norm(k) and q.variance_epsilon == k.variance_epsilon
    }
    norms: list[QKNorm | None] = [None] * len(layers)
    if fusable:
        weights = torch.stack([norm.weight for pair in fusable.values() for norm in pair]).detach().float().unbind()
        for place, (index, (q, _)) in enumerate(fusable.items()):
            norms[index] = QKNorm(weights[2 * place], weights[2 * place + 1], epsilon=q.variance_epsilon)
    return norms


def attend(
    module: Any, /, hidden_states: Tensor, *args: Any, foveal: LayerInputs | None = None, **keywords: Any
) -> Any:
    """Takes the place of an attention module's forward pass, in the calls that come from a fused decoder."""
    if foveal is None:
        return type(module).forward(module, hidden_states, *args, **keywords)
    refuse_dropout("attention_dropout", module.attention_dropout if module.training else 0.0)
    options, cache = foveal
    projections = (module.q_proj, module.k_proj, module.v_proj)
    q, k, v = (project(hidden_states).unflatten(-1, (-1, module.head_dim)) for project in projections)
    if options["qk_norm"] is None and _layers.has_qk_norm(module):
        q, k = module.q_norm(q).to(v.dtype), module.k_norm(k).to(v.dtype)
    if cache is None:
        out = attention(q, k, v, scale=module.scaling, **options)
    else:
        out = cached_attention(q, k, v, cache, scale=module.scaling, **options)
    return module.o_proj(out.flatten(-2)), None


def mask_of(mask: Any, positions: Tensor | None, hidden: Tensor, keys: int, may_be_packed: bool) -> tuple[bool, Any]:
    """(causal, mask). Padding is one row for each sequence. As in transformers, a 4-D mask replaces causality."""
    batch, tokens, _ = hidden.shape
    if positions is not None and positions.shape != (batch, tokens) and positions.shape != (1, tokens):
        raise ValueError(f"position_ids has shape {list(positions.shape)}; it must be [{batch} or 1, {tokens}]")
    if mask is None:
        if may_be_packed and positions is not None:
            sequences = find_packed_sequence_indices(positions)
            mask = None if sequences is None else sequences[:, None, :, None] == sequences[:, None, None, :]
        return True, mask
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; pass a tensor with 2 or 4 axes")
    if mask.ndim not in (2, 4) or mask.shape[0] not in (1, batch) or mask.shape[-1] < keys:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}; it must cover the cached tokens and the new ones, "
            f"as [{batch}, {keys}] or with 4 axes"
        )
    mask = mask[..., :keys].to(hidden.device)
    if mask.ndim == 4:
        return False, mask
    is_padded = is_tracing(mask) or not mask.all()
    return True, mask.bool()[:, None, None, :] if is_padded else None

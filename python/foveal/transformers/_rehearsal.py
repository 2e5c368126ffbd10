"""One small step of continuous batching in the caller's thread, since the manager's thread only logs a refusal."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from foveal.transformers._paged import KEYWORD, Call, refusal

_TOKENS = 2


class _WatchedCall(Call):
    def __init__(self, offsets: Tensor, stored: tuple[Tensor, Tensor]) -> None:
        super().__init__({"q_offsets": offsets})
        self.stored, self.copies = stored, [x.clone() for x in stored]
        self.got_what_is_stored: list[bool] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: dict[str, Any]) -> Tensor:
        pairs = zip((key, value), self.stored, self.copies, strict=True)
        self.got_what_is_stored.append(all(x is stored and torch.equal(x, copy) for x, stored, copy in pairs))
        out: Tensor = super().attend(query, key, value, scores)
        return out


class EmptyPagedCache(PagedAttentionCache):
    """A model knows a step by the class of its cache, and then builds no mask."""

    def __init__(self, offsets: Tensor) -> None:
        self.offsets = offsets
        self.calls: list[tuple[int, _WatchedCall]] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any] | None = None
    ) -> tuple[Tensor, Tensor]:
        call = _WatchedCall(self.offsets, (key_states, value_states))
        self.calls.append((layer_idx, call))
        if kwargs and "write_index" in kwargs:
            kwargs[KEYWORD] = call
        return key_states, value_states


@torch.no_grad()
def rehearse(model: Any) -> bool:
    """Raises what a step would. Returns whether the pages can be read in place.

    They cannot if a layer changes k or v between the cache and attention, as DiffLlama and MLA do.
    """
    positions = torch.arange(_TOKENS, dtype=torch.int32, device=model.device)
    cache = EmptyPagedCache(positions * _TOKENS)
    step = {"cache": cache, "use_cache": False, "is_causal": True, "write_index": [positions.long()]}
    try:
        model(input_ids=positions[None], position_ids=positions[None], attention_mask=None, **step)
    except AttributeError as error:
        if error.obj is not cache:
            raise
        raise refusal(model, f"transformers' paged cache has no {error.name}") from error

    served = [layer for layer, call in cache.calls if call.got_what_is_stored]
    if len(served) != len(cache.calls) or served != list(range(model.config.get_text_config().num_hidden_layers)):
        raise refusal(model, "not every layer stores its keys once and then calls the attention backend")
    return all(all(call.got_what_is_stored) for _, call in cache.calls)

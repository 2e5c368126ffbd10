"""What a model's layers ask of attention, found by a forward pass with no weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

_PROBE = "foveal_probe"


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    has_norm: bool = False
    type: str | None = None  # as in the config's layer_types

    def split_over(self, ranks: int) -> "Layer":
        """One rank's share under tensor parallelism. Ranks that outnumber the KV heads have a copy of one each."""
        if self.heads % ranks or max(self.kv_heads, ranks) % min(self.kv_heads, ranks):
            raise ValueError(f"{ranks} ranks cannot share {self.heads} heads and {self.kv_heads} KV heads evenly")
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))


def layers_of(config: Any) -> set[Layer]:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} has an encoder and a decoder; only models with one are covered")
    layers, types = set(), getattr(config, "layer_types", None)

    def note(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, None]:
        (batch, heads, tokens, dim), v_dim, causal = q.shape, v.shape[3], keywords.get("is_causal")
        layer = Layer(
            heads,
            k.shape[1],
            dim,
            v_dim,
            causal=getattr(module, "is_causal", True) if causal is None else causal,
            window=keywords.get("sliding_window"),
            softcap=keywords.get("softcap"),
            has_norm=hasattr(module, "q_norm"),
            type=types[module.layer_idx] if types else None,
        )
        layers.add(layer)
        return q.new_empty(batch, tokens, heads, v_dim), None

    transformers.AttentionInterface.register(_PROBE, note)
    try:
        with torch.device("meta"), torch.no_grad():
            model = transformers.AutoModel.from_config(config, attn_implementation=_PROBE, dtype=torch.bfloat16)
            model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.int64))
    except Exception as error:  # a model of images, or a config that does not add up, can raise anything
        reason = f"transformers knows no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        parameters = getattr(config, "rope_parameters", None) or {}
        reason += "".join(f"; its RoPE's {name} is null" for name, value in parameters.items() if value is None)
        raise ValueError(f"this {config.model_type} config gives no text model that runs: {reason}") from error
    if not layers:
        raise ValueError(f"{config.model_type} models call no attention backend, so their heads are unknown")
    return layers

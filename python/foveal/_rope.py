"""Rotary embeddings. Every scaling is only a table, so the kernels know none of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal._arguments import Array
from foveal._frameworks import HAS_TORCH, framework_of

Style: TypeAlias = Literal["neox", "gptj"]
_Frequencies: TypeAlias = NDArray[np.float64]
_Settings: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates R channels of each query and key, by the token's position.

    Args:
        table: float32 [positions, R / 2, 2], the cosine and the sine of each pair's angle; with a leading axis B, each
            sequence has its own. A table on the host is copied to a GPU when it is first used there; that call
            synchronises, so it cannot be captured in a graph.
        style: pair i is channels i and i + R / 2 in "neox", and channels 2 i and 2 i + 1 in "gptj".
        first_channel: the first of the R.
        axes: int32 [R / 2], for M-RoPE and vision: which of a token's several `positions` turns each pair.
    """

    table: Array
    style: Style = "neox"
    first_channel: int = 0
    axes: Array | None = None
    _copies: dict[Any, Array] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        framework_of(self.table, "table")
        if self.style not in ("neox", "gptj"):
            raise ValueError(f"style is {self.style!r}; use 'neox' or 'gptj'")

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        positions: int | None = None,
        layer_type: str | None = None,
        style: Style = "neox",
        device: Any = None,
    ) -> "Rope":
        """Builds the table of a transformers model, with default, linear, llama3 or yarn scaling.

        Args:
            config: a transformers config, or the contents of a config.json.
            positions: the length of the table; `max_position_embeddings` by default.
            layer_type: which layers' table, if the model has one for each type, such as "sliding_attention".
            style: configs do not record it. Llama, Qwen, Mistral and Gemma use "neox"; GPT-J and Cohere use "gptj".
            device: a torch device for the table.
        """
        settings = _settings(config, layer_type)
        kind = settings.get("rope_type") or settings.get("type") or "default"
        if kind not in _SCALINGS:
            raise ValueError(f"rope_type is {kind!r}; use one of {', '.join(_SCALINGS)}, or build the table yourself")
        if positions is None:
            positions = _require(settings, "max_position_embeddings")
        if positions < 1:
            raise ValueError(f"positions is {positions}; pass at least 1")

        channels = _rotated_channels(settings)
        frequencies = _theta(settings) ** (-np.arange(0, channels, 2) / channels)
        frequencies, magnitude = _SCALINGS[kind](frequencies, settings)
        angles = np.outer(np.arange(positions), frequencies)  # float32 would be off by 0.01 at position 131,072
        table = np.empty((*angles.shape, 2), np.float32)
        table[..., 0] = magnitude * np.cos(angles)
        table[..., 1] = magnitude * np.sin(angles)
        if device is None and not HAS_TORCH:
            return cls(table, style)
        import torch

        return cls(torch.as_tensor(table, device=device), style)


def _settings(config: Any, layer_type: str | None) -> _Settings:
    """The model's settings and its RoPE parameters in one flat mapping, whichever spelling the config has."""
    model = dict(config) if isinstance(config, Mapping) else config.to_dict()
    model = model.get("text_config") or model
    parameters = model.get("rope_parameters") or model.get("rope_scaling") or {}
    if "rope_local_base_freq" in model and "rope_parameters" not in model:
        parameters = {"full_attention": parameters, "sliding_attention": {"rope_theta": model["rope_local_base_freq"]}}

    by_layer_type = {name: value for name, value in parameters.items() if isinstance(value, Mapping)}
    if by_layer_type:
        if layer_type not in by_layer_type:
            raise ValueError(f"layer_type is {layer_type!r}; this model needs one of {', '.join(by_layer_type)}")
        parameters = by_layer_type[layer_type]

    settings = {name: value for source in (model, parameters) for name, value in source.items() if value is not None}
    for name in ("mrope_section", "qk_rope_head_dim"):
        if name in settings:
            raise ValueError(f"the config has {name}; Rope only rotates a head's first channels, by one position")
    return settings


def _require(settings: _Settings, *spellings: str) -> Any:
    for name in spellings:
        if name in settings:
            return settings[name]
    raise ValueError(f"the config has no {spellings[0]}; add it, or build the table yourself")


def _theta(settings: _Settings) -> float:
    return float(_require(settings, "rope_theta", "rotary_emb_base"))


def _rotated_channels(settings: _Settings) -> int:
    head_dim = settings.get("head_dim")
    if head_dim is None:
        head_dim = _require(settings, "hidden_size") // _require(settings, "num_attention_heads")
    fraction = settings.get("partial_rotary_factor", settings.get("rotary_pct", 1))
    return int(settings.get("rotary_dim", head_dim * fraction))


def _trained_length(settings: _Settings) -> float:
    return float(_require(settings, "original_max_position_embeddings", "max_position_embeddings"))


def _slow_down(frequencies: _Frequencies, factor: float, share: _Frequencies | float) -> _Frequencies:
    """Blends each frequency, by its share from 0 to 1, with the same divided by `factor`."""
    slowed: _Frequencies = frequencies * (1 - np.clip(share, 0, 1) * (1 - 1 / factor))
    return slowed


def _linear(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    return _slow_down(frequencies, _require(settings, "factor"), 1.0), 1.0


def _llama3(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    low, high = _require(settings, "low_freq_factor"), _require(settings, "high_freq_factor")
    turns = _trained_length(settings) * frequencies / math.tau
    return _slow_down(frequencies, _require(settings, "factor"), (high - turns) / (high - low)), 1.0


def _yarn(frequencies: _Frequencies, settings: _Settings) -> tuple[_Frequencies, float]:
    pairs, trained = len(frequencies), _trained_length(settings)
    factor = settings.get("factor") or _require(settings, "max_position_embeddings") / trained

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (math.tau * turns), _theta(settings))

    first, last = pair_that_makes(settings.get("beta_fast") or 32), pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 0.001)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = settings.get("mscale"), settings.get("mscale_all_dim")
    magnitude = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    return _slow_down(frequencies, factor, share), settings.get("attention_factor", magnitude)


# Each gives the scaled frequencies, and the magnitude of the cosines and sines.
_SCALINGS: dict[str, Callable[[_Frequencies, _Settings], tuple[_Frequencies, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}

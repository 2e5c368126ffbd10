"""Reads RoPE's settings from a transformers config, in any of its spellings. The core computes the scalings."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from foveal import _core

_Scaling: TypeAlias = "_core.Scaling"  # only the stub has it


class RopeConfig:
    """A model's settings and the RoPE parameters of one layer type, as one flat mapping."""

    def __init__(self, config: Any, layer_type: str | None) -> None:
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise TypeError(f"config is a {type(config).__name__}; pass a model's config, or a config.json as a dict")
        model = dict(config) if isinstance(config, Mapping) else config.to_dict()
        model = model.get("text_config") or model
        parameters = model.get("rope_parameters") or model.get("rope_scaling") or {}
        if "rope_local_base_freq" in model and "rope_parameters" not in model:
            local = {"rope_theta": model["rope_local_base_freq"]}
            parameters = {"full_attention": parameters, "sliding_attention": local}

        by_layer_type = {name: value for name, value in parameters.items() if isinstance(value, Mapping)}
        if by_layer_type:
            if layer_type not in by_layer_type:
                raise ValueError(f"layer_type is {layer_type!r}; this model needs one of {', '.join(by_layer_type)}")
            parameters = by_layer_type[layer_type]

        self._settings = {
            name: value for source in (model, parameters) for name, value in source.items() if value is not None
        }
        # As in transformers, this one setting is the model's to override (Phi-3).
        if model.get("original_max_position_embeddings"):
            self._settings["original_max_position_embeddings"] = model["original_max_position_embeddings"]

    def get(self, name: str, default: Any = None) -> Any:
        return self._settings.get(name, default)

    def require(self, *spellings: str) -> Any:
        for name in spellings:
            if name in self._settings:
                return self._settings[name]
        raise ValueError(f"the config has no {spellings[0]}; add it, or build the table yourself")

    def theta(self) -> float:
        return float(self.require("rope_theta", "rotary_emb_base"))

    def max_length(self) -> int:
        return int(self.require("max_position_embeddings"))

    def trained_length(self) -> int:
        return int(self.require("original_max_position_embeddings", "max_position_embeddings"))

    def extension(self) -> float:
        return float(self.get("factor") or self.max_length() / self.trained_length())

    def pairs(self) -> int:
        channels = self.get("qk_rope_head_dim") or self.get("rotary_dim")
        if channels is None:
            head_dim = self.get("head_dim") or self.require("hidden_size") // self.require("num_attention_heads")
            channels = head_dim * self.get("partial_rotary_factor", self.get("rotary_pct", 1))
        return (int(channels) + 1) // 2

    def interleaves_pairs(self) -> bool:
        """Only models with latent attention record their style. DeepSeek's own configs leave even that out."""
        return bool(self.get("rope_interleave", self.get("model_type") in ("deepseek_v2", "deepseek_v3")))

    def scaling(self) -> _Scaling:
        kind = self.get("rope_type") or self.get("type") or "default"
        if kind == "su" or (kind == "yarn" and self.get("long_factor")):  # LongRoPE's names in early Phi-3 configs
            kind = "longrope"
        if kind not in _SCALINGS:
            raise ValueError(f"rope_type is {kind!r}; use one of {', '.join(_SCALINGS)}, or build the table yourself")
        return _SCALINGS[kind](self)

    def axes(self) -> list[int] | None:
        """For M-RoPE: whether time, height or width turns each pair."""
        if self.get("mrope_section") is None and self.get("type") != "mrope":
            return None
        sections, pairs = self.require("mrope_section"), self.pairs()
        if len(sections) != 3 or sum(sections) != pairs:
            raise ValueError(f"mrope_section is {sections}; it must be three numbers that add up to {pairs} pairs")
        if self._interleaves_axes():
            return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
        return [axis for axis, size in enumerate(sections) for _ in range(size)]

    def _interleaves_axes(self) -> bool:
        """A config need not say, and some models deal out their sections in yet other ways."""
        family = self.get("model_type") or "qwen2"
        if self.get("mrope_interleaved") is not None or family.startswith(("qwen", "glm")):
            return bool(self.get("mrope_interleaved", not family.startswith(("qwen2", "glm"))))
        raise ValueError(
            f"model_type is {family!r}, whose order of mrope_section is unknown; "
            "set mrope_interleaved to False (as in Qwen2-VL) or True (as in Qwen3-VL), or give Rope its axes yourself"
        )


def _llama3(config: RopeConfig) -> _core.Llama3Scaling:
    return _core.Llama3Scaling(
        factor=config.require("factor"),
        trained_length=config.trained_length(),
        low_freq_factor=config.require("low_freq_factor"),
        high_freq_factor=config.require("high_freq_factor"),
    )


def _yarn(config: RopeConfig) -> _core.YarnScaling:
    weighted = config.get("mscale") and config.get("mscale_all_dim")  # transformers takes both or neither
    return _core.YarnScaling(
        factor=config.extension(),
        trained_length=config.trained_length(),
        beta_fast=config.get("beta_fast") or 32,
        beta_slow=config.get("beta_slow") or 1,
        truncate=bool(config.get("truncate", True)),
        mscale=config.get("mscale") if weighted else 1,
        mscale_all_dim=config.get("mscale_all_dim") if weighted else 0,
        magnitude=config.get("attention_factor"),
    )


def _longrope(config: RopeConfig) -> _core.LongRopeScaling:
    return _core.LongRopeScaling(
        factor=config.extension(),
        trained_length=config.trained_length(),
        short_factors=config.require("short_factor"),
        long_factors=config.require("long_factor"),
        short_magnitude=config.get("short_mscale", config.get("attention_factor")),
        long_magnitude=config.get("long_mscale", config.get("attention_factor")),
    )


_SCALINGS: dict[str, Callable[[RopeConfig], _Scaling]] = {
    "default": lambda config: _core.LinearScaling(1),
    "mrope": lambda config: _core.LinearScaling(1),
    "linear": lambda config: _core.LinearScaling(config.require("factor")),
    "dynamic": lambda config: _core.DynamicNtkScaling(config.require("factor"), config.max_length()),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}

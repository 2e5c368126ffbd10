"""Turns a transformers config, or the contents of a config.json, into the settings of its text model."""

import copy
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from numbers import Real
from typing import Any

_TYPES: dict[str, tuple[Any, str]] = {
    name: kind
    for kind, names in {
        (Real, "a number"): """
            hidden_size embed_dim num_attention_heads num_heads head_dim global_head_dim kv_channels rotary_dim
            attention_head_dim num_hidden_layers
            qk_rope_head_dim qk_nope_head_dim partial_rotary_factor rotary_pct rope_theta rotary_emb_base
            rope_local_base_freq max_position_embeddings original_max_position_embeddings factor attention_factor alpha
            low_freq_factor high_freq_factor beta_fast beta_slow mscale mscale_all_dim short_mscale long_mscale""",
        ((list, tuple), "a list of numbers"): """
            short_factor long_factor mrope_section no_rope_layers layer_rope_theta rope_scaling_layers""",
        (int, "true or false"): "rope_interleave mrope_interleaved truncate alibi use_mem_rope rotary_value",
        (Mapping, "a dict, or null"): "rope_scaling rope_parameters text_config per_layer_config",
        (str, "a name"): "model_type rope_type type",
    }.items()
    for name in names.split()
}


def checked(name: str, value: Any) -> Any:
    kind, words = _TYPES.get(name, (None, ""))
    if kind and (value if kind is Mapping else value is not None):
        numbers = value if isinstance(value, list | tuple) else [value] if kind is Real else ()
        if not isinstance(value, kind) or not all(isinstance(each, Real) and math.isfinite(each) for each in numbers):
            raise ValueError(f"the config's {name} is {value!r}; it must be {words}")
    return value


def refuse_text(settings: Mapping[str, Any]) -> None:
    """Names a setting that was typed in quotes, or is NaN, before transformers computes with it."""
    for name, value in settings.items():
        items = value if isinstance(value, list) else [value]
        if isinstance(value, Mapping) and re.search("text|thinker|decoder|rope|attention", name):
            refuse_text(value)
        elif name in ("rope_scaling", "rope_parameters") or any(
            isinstance(item, str) or item != item for item in items
        ):
            checked(name, value)


def text_settings(config: Any) -> dict[str, Any]:
    if not type(config).__module__.startswith("transformers.models."):
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise TypeError(f"config is a {type(config).__name__}; pass a model's config, or a config.json as a dict")
        settings = dict(config) if isinstance(config, Mapping) else config.to_dict()
        refuse_text(settings)
        if (config := _with_defaults(settings)) is None:
            text = checked("text_config", settings.get("text_config")) or settings
            return {**text, "model_type": text.get("model_type") or settings.get("model_type")}
    config = config.get_text_config()
    settings = config.to_dict()
    settings |= {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    if (settings.get("rope_parameters") or {}).get("rope_type") == "default":
        settings.pop("partial_rotary_factor", None)  # only a scaling reads the top-level value
    return dict(settings)


def _with_defaults(settings: dict[str, Any]) -> Any:
    """The config object of a config.json, with its model's defaults. None if transformers cannot build one."""
    if not (model_type := checked("model_type", settings.get("model_type"))) or not find_spec("transformers"):
        return None
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING and settings.get("text_config"):
        raise ValueError(f"model_type is {model_type!r}, which is unknown; pass its text_config, if it rotates as that")
    with suppress(Exception):  # whatever else is wrong with a config does not bear on RoPE
        return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
    return None

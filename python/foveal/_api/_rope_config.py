"""Reads RoPE's settings from a model's config, in any of its spellings. The core computes the scalings."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from foveal import _core
from foveal._api._model_config import checked, text_settings
from foveal._api._rope_models import AXES, HEAD_SIZES, SWITCHES, traits_of
from foveal._runtime._arguments import Array

_Scaling: TypeAlias = "_core.Scaling"  # only the stub has it

# The keys of rope_parameters or rope_scaling. No rotation depends on llama_4_scaling_beta or finetuned.
_PARAMETERS = """
    rope_type type factor attention_factor beta_fast beta_slow truncate mscale mscale_all_dim low_freq_factor
    high_freq_factor short_factor long_factor llama_4_scaling_beta finetuned"""
_PARAMETERS_BY_TRAIT = {
    "alpha": "alpha",
    "short_mscale": "short_mscale long_mscale",
    "mrope_section": "mrope_section mrope_interleaved interleaved",
}
# These may be among the RoPE parameters, or at the top level of the config.
_SHARED = "rope_theta partial_rotary_factor original_max_position_embeddings max_position_embeddings"
# The top-level RoPE settings that the config of an unlisted model may have.
_SETTINGS = """
    rope_parameters rope_scaling rope_theta rotary_emb_base rope_local_base_freq partial_rotary_factor rotary_pct
    rotary_dim qk_rope_head_dim rope_interleave mrope_section mrope_interleaved rope_type no_rope_layers
    no_rope_layer_interval"""
_OR_BUILD_IT = "or build the table yourself"


class UnrotatedLayersError(ValueError):
    """Some or all of the layers of a type have no RoPE."""


class RopeConfig:
    """A model's settings and the RoPE parameters of one layer type, as one flat mapping."""

    def __init__(self, config: Any, layer_type: str | None, style: str | None) -> None:
        settings = text_settings(config)
        model = {name: value for name, value in settings.items() if value is not None}
        self._name, self._layers = model.get("model_type"), [model]
        self._traits = traits_of(self._name)
        if self._has("sliding only if windowed") and settings.get("sliding_window", True):  # by default it has a window
            self._traits.add("sliding only")
        if not self._has("unlisted"):  # transformers reads these only inside the RoPE parameters
            for name in " ".join([_PARAMETERS, *_PARAMETERS_BY_TRAIT.values()]).split():
                model.pop(name, None)
        self._check_model(model, style)
        self._parameters = self._parameters_of(model, layer_type)
        self._layers = [layer | self._parameters for layer in self._layers_of(model, layer_type)]
        self._check_parameters()

    def _check_model(self, model: dict[str, Any], style: str | None) -> None:
        if self._has("unsupported"):
            raise ValueError(f"{self._name}'s RoPE does not follow from its config; rotate q and k before the call")
        name, wanted = SWITCHES.get(self._name or "", ("alibi", False) if self._has("unlisted") else ("", False))
        if (self.get(name) or False) != wanted:
            raise ValueError(f"the config's {name} is {self.get(name)!r}; a RoPE of q and k needs {wanted!r}")
        if not self._has("unlisted"):
            return
        if self._name and not style:
            raise ValueError(
                f"model_type is {self._name!r}, which has no RoPE that Foveal knows; "
                "if it has a usual one, pass its style, 'neox' or 'gptj'"
            )
        for name, value in model.items():
            if value and re.search(r"rotary|(\b|_)m?rope", name) and name not in _SETTINGS.split():
                raise ValueError(f"the config has {name}, which Foveal does not know; remove it, {_OR_BUILD_IT}")
        for name in "position_embedding_type", "position_embeddings_type":
            if model.get(name, "rope") not in ("rope", "rotary"):
                raise ValueError(f"the config's {name} is {model[name]!r}, so the model has no RoPE")

    def _parameters_of(self, model: dict[str, Any], layer_type: str | None) -> dict[str, Any]:
        parameters = self.get("rope_scaling") or self.get("rope_parameters") or {}
        if self.get("rope_scaling") and self.get("rope_parameters") not in (None, {}, parameters):
            raise ValueError("the config has both rope_parameters and rope_scaling, and they differ; keep one")
        if not parameters and self._has("needs rope_parameters"):
            self.require("rope_parameters")
        is_nested = any(isinstance(value, Mapping) for value in parameters.values())
        if self._has("scales full layers") and not is_nested:  # as in transformers, an older `type` is then ignored
            parameters = {"rope_type": "default", "rope_theta": model.get("rope_theta"), **parameters}
        if self._has("rope_local_base_freq") and "rope_local_base_freq" in model and "rope_parameters" not in model:
            local = {"rope_theta": self.get("rope_local_base_freq")}
            parameters, is_nested = {"full_attention": parameters, "sliding_attention": local}, True
        elif self._has("by layer type") and not (is_nested and "rope_parameters" in model):
            if is_nested or not (self._has("scales full layers") and layer_type == "full_attention"):
                raise ValueError(f"{self._name} needs rope_parameters for each layer type; add them to the config")
            parameters, is_nested = {layer_type: parameters}, True
        elif self._has("rope_scaling_layers") and parameters.get("rope_type", parameters.get("type")) != "default":
            scaled = self.get("rope_scaling_layers")
            if parameters and scaled is not None and len(scaled) < self.require("num_hidden_layers"):
                unscaled = {"rope_theta": parameters.get("rope_theta")}
                parameters, is_nested = {"scaled": parameters, "unscaled": unscaled}, True

        if is_nested:
            types = [name for name, value in parameters.items() if isinstance(value, Mapping)]
            if layer_type in parameters and parameters[layer_type] is None:
                raise UnrotatedLayersError(f"the {layer_type} layers have no RoPE; attend with rope=None")
            if layer_type not in types:
                raise ValueError(f"layer_type is {layer_type!r}; this model needs one of {', '.join(types)}")
            parameters = parameters[layer_type]
            if self._has("by layer type"):  # each of these models has its own rule for top-level settings
                for name in {"rope_theta", "partial_rotary_factor"} & model.keys() - parameters.keys():
                    raise ValueError(f"the config has {name} only outside rope_parameters[{layer_type!r}]; move it in")
        parameters = {name: value for name, value in parameters.items() if value is not None}
        if "max_position_embeddings" in model:
            parameters.pop("max_position_embeddings", None)
        # As in transformers, the top-level value wins here (Phi-3), unless the parameters are by layer type.
        if trained := model.get("original_max_position_embeddings"):
            fallback = parameters.get("original_max_position_embeddings", model.get("max_position_embeddings"))
            parameters["original_max_position_embeddings"] = fallback if is_nested and self._name else trained
        return parameters

    def _layers_of(self, model: dict[str, Any], layer_type: str | None) -> list[dict[str, Any]]:
        """The settings of each layer of the type, or with None of each layer that has RoPE."""
        flags = self.get("no_rope_layers") if self._has("no_rope_layers") else None  # despite the name, 1 means RoPE
        thetas = self.get("layer_rope_theta") if self._has("layer_rope_theta") else None
        overrides = {int(index): values for index, values in self.get("per_layer_config", {}).items()}
        if self._has("global_head_dim") and "per_layer_config" not in model and layer_type != "sliding_attention":
            model = model | {"head_dim": self.require("global_head_dim")}
        if self._has("latent") and self._has("by layer type"):
            self.require("per_layer_config")
        if overrides and layer_type:
            self.require("layer_types")
        if layer_type and not (flags or thetas) and self._has("needs layer list"):
            raise ValueError(
                "the config does not list the layers that have RoPE; leave layer_type out to get their RoPE"
            )
        types = self.get("layer_types") or [layer_type] * max(len(flags or thetas or ()), max(overrides, default=0) + 1)

        layers, rotates = [], []
        for index, kind in enumerate(types):
            if layer_type in (kind, None):
                layers.append(model | overrides.get(index, {}))
                rotates.append(all(each[index : index + 1] != [0] for each in map(list, (flags or [], thetas or []))))
                if thetas and rotates[-1] and self._has("theta by layer"):
                    layers[-1]["layer_theta"] = thetas[min(index, len(thetas) - 1)]
        if layer_type and (
            not all(rotates)
            or (self._has("sliding only") and layer_type != "sliding_attention")
            or re.match("linear|mamba|conv|recurrent", layer_type)
        ):
            raise UnrotatedLayersError(
                f"some or all {layer_type} layers have no RoPE, and attend with rope=None; "
                "leave layer_type out for the RoPE of the model's other layers"
            )
        if rotates and not any(rotates):
            raise ValueError("no layer of this model has RoPE; attend with rope=None")
        return [layer for layer, is_rotated in zip(layers, rotates, strict=True) if is_rotated] or [model]

    def _check_parameters(self) -> None:
        kind, extras = self.rope_type(), (names for trait, names in _PARAMETERS_BY_TRAIT.items() if self._has(trait))
        known = " ".join([_PARAMETERS, _SHARED, *extras]).split()
        unread = {
            "type": kind == "default" and self.get("type") not in ("default", "mrope", "axial"),
            "alpha": kind != "dynamic",
            "short_mscale": kind != "longrope",
            "long_mscale": kind != "longrope",
            "factor": kind == "default" and self.get("factor") != 1,
            "truncate": self._has("by layer type") and not self.get("truncate"),
            "interleaved": self._has("unlisted") and self.get("interleaved") != self.get("mrope_interleaved"),
        }
        for name in self._parameters:
            if name not in known or unread.get(name):
                raise ValueError(
                    f"the config's RoPE has {name}, which {self._name or 'Foveal'} does not read "
                    f"with rope_type {kind!r}; remove it, {_OR_BUILD_IT}"
                )

    def _has(self, trait: str) -> bool:
        return trait in self._traits

    def get(self, name: str, default: Any = None) -> Any:
        value, *others = (layer.get(name) for layer in self._layers)
        if any(other != value for other in others):
            raise ValueError(f"the layers differ in {name}; pass a layer_type whose layers agree, {_OR_BUILD_IT}")
        return default if value is None else checked(name, value)

    def require(self, *spellings: str) -> Any:
        for name in spellings:
            if (value := self.get(name)) is not None:
                return value
        raise ValueError(f"the config has no {spellings[0]}; add it, {_OR_BUILD_IT}")

    def _spellings(self, name: str, neox_name: str) -> tuple[str, ...]:
        if self._has("rotary_pct") and name not in self._parameters:
            return (neox_name,)
        return (name, neox_name) if self._has("unlisted") else (name,)

    def rope_type(self) -> str:
        kind = self.get("rope_type") or self.get("type") or "default"
        is_phi3 = self.get("long_factor") if self._has("unlisted") else self._has("phi3")
        if kind == "su" or (kind == "yarn" and is_phi3):
            return "longrope"  # its names in early Phi-3 configs
        return "default" if kind == "mrope" or (kind == "axial" and self._has("vision")) else str(kind)

    def theta(self) -> float:
        """Adjusted, so that the core's exponent of -n / pairs gives the model's frequencies."""
        if self._has("fixed theta"):
            return 1e4
        theta = self.get("layer_theta") or self.require(*self._spellings("rope_theta", "rotary_emb_base"))
        if (nested := self.get("attn_config", {}).get("rope_theta", theta)) != theta:  # DBRX
            raise ValueError(f"attn_config has rope_theta {nested}, but transformers takes {theta}; make them agree")
        channels, alpha = self.channels(), self._alpha() or 1
        if min(theta, alpha) <= 0:
            raise ValueError(f"the config's {'alpha' if theta > 0 else 'rope_theta'} is not above 0; correct it")
        return float((theta * alpha ** (channels / max(channels - 2, 1))) ** (2 * self.pairs() / channels))

    def _alpha(self) -> float | None:
        """Hunyuan's NTK factor, which does not depend on the length."""
        return self.get("alpha") if self.rope_type() == "dynamic" else None

    def max_length(self) -> int:
        return int(self.require("max_position_embeddings"))

    def trained_length(self) -> int:
        fallback = [] if self._has("phi3") else ["max_position_embeddings"]
        return int(self.require("original_max_position_embeddings", *fallback))

    def extension(self) -> float:
        return float(self.get("factor") or self.max_length() / max(self.trained_length(), 1))

    def _is_latent(self) -> bool:
        return self._has("latent") or (self._has("unlisted") and bool(self.get("qk_rope_head_dim")))

    def _head_size(self) -> int:
        usual = "head_dim" if self.get("head_dim") or self._has("needs head_dim") else "hidden_size num_attention_heads"
        names = HEAD_SIZES.get(self._name or "", "qk_rope_head_dim" if self._is_latent() else usual)
        width, *divisors = map(self.require, names.split())
        size = int(width // max(math.prod(divisors), 1))
        if self._name in HEAD_SIZES and self.get("head_dim", size) != size:
            raise ValueError(f"the config's head_dim is not the {size} of its {names.split()[0]}; remove it")
        return size

    def _fraction(self) -> float:
        names = self._spellings("partial_rotary_factor", "rotary_pct")
        if self._has("needs fraction") or any(self.get(name) is not None for name in names):
            return float(self.require(*names))
        return 1

    def channels(self) -> int:
        """The rotated channels. Their count is odd in some partly rotated heads."""
        if self._has("rotary_dim") and self.get("rotary_dim") and (self._has("unlisted") or self._fraction() == 1):
            return int(self.get("rotary_dim"))
        head = self._head_size()
        fraction = 1 if self._is_latent() or self.rope_type() == "proportional" else self._fraction()
        # Only a default RoPE may ignore the fraction, since transformers' scalings all read it.
        if fraction != 1 and self.rope_type() == "default" and not self._has("partial_rotary_factor"):
            raise ValueError(f"partial_rotary_factor is {fraction}, but {self._name} rotates whole heads; remove it")
        channels = head - head % 6 if self._has("three axes") else int(head * fraction)
        if not 0 < channels <= head - head % 2 or (channels % 2 and self.rope_type() in ("dynamic", "yarn")):
            raise ValueError(f"the config rotates {channels} of {head} channels; check head_dim, {_OR_BUILD_IT}")
        return channels

    def pairs(self) -> int:
        return (self.channels() + 1) // 2

    def first_channel(self) -> int:
        if self._has("last channels"):
            return self._head_size() - self.channels()
        if self._has("latent"):
            return int(self.require("qk_nope_head_dim"))
        return int(self.get("qk_nope_head_dim", 0)) if self._has("unlisted") else 0

    def interleaves_pairs(self) -> bool:
        default = self._has("gptj")
        stated = bool(self.get("rope_interleave", default))
        if stated != default and not self._has("rope_interleave"):
            raise ValueError(f"rope_interleave is {stated}, which {self._name} does not read; remove it, or pass style")
        return stated

    def scaling(self, length: int | None) -> _Scaling:
        if (kind := self.rope_type()) not in _SCALINGS or (kind != "default" and self._has("never scaled")):
            kinds = "default" if self._has("never scaled") else ", ".join(_SCALINGS)
            raise ValueError(f"rope_type is {kind!r}; use one of {kinds}, {_OR_BUILD_IT}")
        if self._name == "phimoe" and kind == "longrope" and (length or 0) > self.trained_length():
            raise ValueError(
                f"length is {length}, where transformers keeps phimoe's short_factor; to take its long_factor, "
                "pass the config as a dict with no model_type"
            )
        return _SCALINGS["default" if self._alpha() else kind](self)

    def adjust(self, table: Array) -> Array:
        """Edits the core's table for the traits that no scaling expresses."""
        pairs = table.shape[1]
        if self.rope_type() == "proportional":
            table[:, int(self._fraction() * pairs) :] = 1, 0
        if self._has("clockwise"):
            table[..., 1] *= -1
        if not self._has("vision"):
            return table
        # With n axes, the pairs of each axis take every nth frequency.
        axes, shift = self.axes() or [], self._has("odd frequencies")
        return table.take([len(set(axes)) * axes[:n].count(axis) + shift * axis for n, axis in enumerate(axes)], 1)

    def axes(self) -> list[int] | None:
        """The position axis of each pair: time, height or width, or a patch's row or column."""
        order, pairs, stated = next(filter(self._has, AXES), None), self.pairs(), self.get("mrope_interleaved")
        if self._has("unlisted") and (self.get("mrope_section") or "mrope" in map(self.get, ("type", "rope_type"))):
            if stated is None and self._name:
                raise ValueError(
                    f"model_type is {self._name!r}, whose order of mrope_section is unknown; set mrope_interleaved "
                    "to False (as in Qwen2-VL) or True (as in Qwen3-VL), or give Rope its axes yourself"
                )
            order = "interleaved" if stated else "contiguous"
        elif order and stated is not None and bool(stated) != (order == "interleaved"):
            raise ValueError(f"mrope_interleaved is {stated}, which {self._name} does not read; remove it")
        if order is None:
            return None
        if not self._has("mrope_section"):
            count = 3 if self._has("three axes") else 2
            if pairs % count:
                raise ValueError(f"the config's {pairs} pairs do not split between {count} axes; check head_dim")
            return [AXES[order](pair, [pairs // count] * count) for pair in range(pairs)]
        usual = [int(size) for trait in self._traits if trait[0].isdigit() for size in trait.split()]
        sections = self.get("mrope_section", usual) if usual else self.require("mrope_section")
        if len(sections) != 3 or (sum(sections) != pairs and order != "interleaved"):
            raise ValueError(f"mrope_section is {sections}; it must be three numbers that add up to {pairs} pairs")
        return [AXES[order](pair, sections) for pair in range(pairs)]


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
    "linear": lambda config: _core.LinearScaling(config.require("factor")),
    "proportional": lambda config: _core.LinearScaling(config.get("factor", 1)),
    "dynamic": lambda config: _core.DynamicNtkScaling(config.require("factor"), config.max_length()),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}

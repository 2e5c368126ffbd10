"""Finds the RoPE models of the installed transformers, and runs each one's own rotary code on q and k."""

import copy
import importlib
import inspect
import re
from functools import cache

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING

# These have no RoPE by default.
SWITCHED_ON = {
    "esm": {"position_embedding_type": "rotary", "vocab_size": 8},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "zamba2": {"use_mem_rope": True},
}
# The default configs of these do not add up, so their own code raises.
MENDED = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm4v_moe_text": {"head_dim": 128},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "hunyuan_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [16, 16, 16, 16]}},
    "qwen3_omni_moe_text": {"head_dim": 128},
}


_source = cache(inspect.getsource)


def build(model_type, settings):
    return transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))


@cache
def default_configs():
    """By model_type: each config that has RoPE, or whose text model has."""
    configs = {}
    for model_type in transformers.CONFIG_MAPPING:
        settings = (SWITCHED_ON | MENDED).get(model_type, {})
        try:
            config = build(model_type, settings)
            text = config.get_text_config()
            if text is not config and text.model_type in MENDED:
                vars(text).update(vars(build(text.model_type, MENDED[text.model_type])))
        except Exception:  # it has no defaults, or needs another package
            continue
        if re.search("rope_param|rope_theta|rotary_[dv]|use_rotary", " ".join(vars(text))) or model_type == "vjepa2":
            configs[model_type] = config
    return configs


def layer_types(config):
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    nested = [name for name, value in parameters.items() if isinstance(value, dict)]
    return [name for name in nested if name in config.get_text_config().layer_types] or nested or [None]


def _is_axial(config):
    return getattr(config, "default_rope_type", None) == "axial"


@cache
def _modeling(kind):
    try:
        return importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    except ModuleNotFoundError:  # another model's code serves it
        return inspect.getmodule(MODEL_MAPPING[kind])


@cache
def _embedding_class(config_class):
    """Of a module's rotary classes, the one that the model of this config constructs."""
    module = _modeling(config_class)
    classes = [
        kind
        for name, kind in vars(module).items()
        if name.endswith("RotaryEmbedding")
        and hasattr(kind, "compute_axial_rope_parameters") == _is_axial(config_class)
    ]
    if len(classes) > 1:
        users = [
            inspect.getsource(kind.__init__)
            for kind in vars(module).values()
            if inspect.isclass(kind) and getattr(kind, "config_class", None) is config_class
        ]
        classes = [kind for kind in classes if any(f"{kind.__name__}(" in user for user in users)] or classes
    return classes[0]


def head_size(config, layer_type):
    """And the channels before those that latent attention rotates."""
    if getattr(config, "is_heterogeneous", False) and layer_type:
        config = config.per_layer_config[config.layer_types.index(layer_type)]
    if "qk_nope_head_dim" in config.__dataclass_fields__:
        return config.qk_nope_head_dim + config.qk_rope_head_dim, config.qk_nope_head_dim
    if hasattr(config, "memory_attention_hidden_size"):
        heads = config.memory_attention_num_attention_heads
        return config.memory_attention_hidden_size // config.memory_attention_downsample_rate // heads, 0
    width = config.embed_dim if config.model_type == "qwen2_vl_vision" else config.hidden_size
    return getattr(config, "head_dim", None) or width // config.num_attention_heads, 0


def axis_count(config):
    if _is_axial(config):
        return 3 if "// 3" in _source(_embedding_class(type(config))) else 2
    source = _source(_embedding_class(type(config)).forward) if hasattr(config, "rope_parameters") else ""
    return int(found[1]) if (found := re.search(r"\.expand\((\d),", source)) else None


def rotate(config, layer_type, q, k, positions):
    """q and k are [1, heads, tokens, channels], and `positions` is [1, tokens] or [axes, 1, tokens]."""
    module, first = _modeling(type(config)), head_size(config, layer_type)[1]
    if config.model_type == "roformer":
        table = module.RoFormerSinusoidalPositionalEmbedding(int(positions.max()) + 1, q.shape[-1]).create_weight()
        return module.RoFormerSelfAttention.apply_rotary_position_embeddings(table[positions[0]], q, k)
    if hasattr(module, "rotate_every_two"):
        width = config.rotary_dim
        sin, cos = module.create_sinusoidal_positions(int(positions.max()) + 1, width)[positions].chunk(2, -1)
        turned = (module.apply_rotary_pos_emb(x[..., :width].transpose(1, 2), sin, cos).transpose(1, 2) for x in (q, k))
        return [torch.cat([x, whole[..., width:]], -1) for x, whole in zip(turned, (q, k), strict=True)]

    if config.model_type in ("granite_swa", "granitemoe_swa"):  # their models construct one for each layer's theta
        config.rope_parameters["rope_theta"] = config.layer_rope_theta[0]
    embedding = _embedding_class(type(config))(config)
    if _is_axial(config):
        cos, sin = (x.reshape(q.shape[2], -1) for x in embedding(q, positions[:, 0].T))
        if apply := getattr(module, "apply_rotary_pos_emb_vision", None):
            return [x.transpose(0, 1)[None] for x in apply(q[0].transpose(0, 1), k[0].transpose(0, 1), cos, sin)]
        angles = cos[None], sin[None]
    else:
        angles = embedding(q, positions, *filter(None, [layer_type]))
    # These models slice a partly rotated head themselves.
    slices = re.search(r"\.\.\., : self.rotary_ndims", _source(module))
    last = first + angles[0].shape[-1] if slices else q.shape[-1]
    turned = _apply(module, config, layer_type, q[..., first:last], k[..., first:last], angles)
    return [torch.cat([x[..., :first], y, x[..., last:]], -1) for x, y in zip((q, k), turned, strict=True)]


def _apply(module, config, layer_type, q, k, angles):
    if torch.is_tensor(angles):  # complex
        if config.model_type == "llama4_text":
            return [x.transpose(1, 2) for x in module.apply_rotary_emb(q.transpose(1, 2), k.transpose(1, 2), angles)]
        return module.apply_rotary_emb(q, k, angles)
    names = "apply_rotary_pos_emb", "apply_rotary_pos_emb_2d", "apply_rotary_pos_emb_2d_self_attn"
    apply = next(filter(None, map(vars(module).get, names)), None)
    if hasattr(module, "apply_rotary_pos_emb_interleave") and head_size(config, layer_type)[1]:
        asks = "config.rope_interleave" in _source(module)
        apply = apply if asks and not config.rope_interleave else module.apply_rotary_pos_emb_interleave
    if "x" not in inspect.signature(apply).parameters:
        return apply(q, k, *angles)
    return apply(q, *angles), apply(k, *angles)

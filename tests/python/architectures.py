"""Any architecture of transformers, shrunk from its default config, with inputs that it takes."""

import contextlib
import inspect
import re

import torch

from tiny_models import transformers

_WIDTH, _HEADS, _VOCABULARY, _TOKENS = 32, 2, 128, 12
_MOST_WEIGHTS = 20_000_000
_SIZES = {
    _WIDTH: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim projection_dim out_hidden_size "
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size d_inner "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp word_embed_proj_dim mlp_dim "
    "encoder_hidden_size cross_attention_hidden_size expert_ffn_hidden_size dense_intermediate_size",
    _HEADS: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads num_kv_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_num_heads mamba_n_heads mamba_num_heads num_experts_per_tok moe_topk moe_k",
    _WIDTH // _HEADS: "head_dim d_kv d_head kv_channels global_head_dim v_head_dim kv_lora_rank q_lora_rank "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size",
    1: "n_group n_groups topk_group",
    0: "num_kv_shared_layers",
    _VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size",
}
_DEPTH = re.compile(r"depth|n_layers?|(num_)?(hidden_|encoder_|decoder_)?layers")
_REQUIRED = ("num_key_value_heads", "head_dim", "pad_token_id", "vocab_size", "num_experts_per_tok", "n_routed_experts")
_LIMITS = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(config, depth, keep):
    """The settings that differ from the defaults. Whatever a config derives from them, it derives anew."""
    values, settings = config.to_dict(), {}
    fields = inspect.signature(type(config)).parameters
    layers, width = values.get("num_hidden_layers"), values.get("hidden_size")
    for name, value in values.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = type(part)(**_shrunk(part, depth, keep))
        elif name in keep or name not in fields:
            continue
        elif type(value) is int and _DEPTH.fullmatch(name):
            settings[name] = min(value, depth)
        elif type(value) is int and name in _LIMITS:
            settings[name] = min(value, _LIMITS[name])
        elif type(value) is int and name.endswith(("hidden_size", "_dim", "_channels")) and value == width:
            settings[name] = min(value, _WIDTH)
        elif type(value) is int and name == "image_size" and type(values.get("patch_size")) is int:
            settings[name] = min(value, 8 * values["patch_size"])
        elif value is None and name in _REQUIRED:
            settings[name] = _LIMITS.get(name, 0)
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= _VOCABULARY:
            settings[name] = 0 if name == "pad_token_id" else _VOCABULARY - 1
        elif isinstance(value, list) and len(value) == layers and layers > depth:
            kinds = [x for index, x in enumerate(value) if x not in value[:index]]
            settings[name] = (kinds * depth)[:depth]
        elif name == "rope_parameters" and "mrope_section" in inspect.getsource(type(config)):
            settings[name] = (value or {}) | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
    return settings


def _inputs(model):
    """Lists of calls to try, the fullest first. A list has a call with padding and one without."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    sight = getattr(config, "vision_config", None) or config
    side = getattr(sight, "image_size", None) or 64
    picture = (getattr(sight, "num_channels", 3), *(side if isinstance(side, list | tuple) else (side, side)))
    real = (torch.arange(_TOKENS) < torch.tensor([[_TOKENS], [_TOKENS - 1]])).long()
    text = {"input_ids": torch.randint(3, 60, real.shape), "attention_mask": real}
    if model.can_generate() and "input_ids" in takes:
        steps = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return [[text | steps | {"attention_mask": mask} for mask in (real.flip(1), torch.ones_like(real))]]
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    others = [
        {"pixel_values": (2, *picture)},
        {"pixel_values": (1, getattr(sight, "num_frames", 2), *picture)},
        {"input_values": (2, 2000)},
        {"input_values": (2, 1, 4000)},
        {"input_features": (1, bins, 2 * getattr(config, "max_source_positions", 20))},
        {"input_features": (2, 40, bins)},
    ]
    decoder = {"decoder_input_ids": torch.randint(3, 60, (2, 5))} if "decoder_input_ids" in takes else {}
    others = [{name: torch.randn(shape) for name, shape in x.items()} for x in others if x.keys() <= takes.keys()]
    if "grid_thw" in takes:  # the patches of two images, packed
        patch = getattr(config, "patch_size", 14)
        for frames in 1, 2:
            patches = {next(iter(takes)): torch.randn(24, 3 * frames * patch**2)}
            others.append(patches | {"grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])})
    texts = [text] if "input_ids" in takes else []
    sets = [x | decoder for x in [a | b for a in texts for b in others] + texts + others]
    return [[x, x | {"attention_mask": None}] if "attention_mask" in x else [x] for x in sets]


def run(model, inputs):
    """The float tensors that the model returns, whether or not it draws random numbers."""
    torch.manual_seed(2)
    with torch.no_grad():
        results = [model.generate(**x).logits if "max_new_tokens" in x else model(**x) for x in inputs]
    leaves = torch.utils._pytree.tree_leaves(results)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def tiny(kind, auto):
    """A builder, the eager model and its calls, which are None if none runs. None if the model cannot be built tiny."""
    best = None
    for depth, keep in (2, ()), (4, ("head_dim", "rope_parameters")), (12, ("num_key_value_heads", "head_dim")):
        with contextlib.suppress(Exception):

            def make(implementation, depth=depth, keep=keep):
                default = transformers.AutoConfig.for_model(kind)
                config = type(default)(**_shrunk(default, depth, keep))
                torch.manual_seed(1)
                return auto.from_config(config, attn_implementation=implementation).float().eval()

            with torch.device("meta"):
                if sum(x.numel() for x in make("eager").parameters()) > _MOST_WEIGHTS:
                    continue
            model = make("eager")
            best = make, model, None
            with torch.no_grad():
                for weight in model.parameters():
                    if weight.ndim == 2:  # so that attention is far from uniform
                        weight.normal_(std=weight.shape[1] ** -0.5)
                    elif weight.ndim == 1:
                        weight += 0.1 * torch.randn_like(weight)
            for inputs in _inputs(model):
                with contextlib.suppress(Exception):
                    if (results := run(model, inputs)) and not any(x.isnan().any() for x in results):
                        return make, model, inputs
    return best

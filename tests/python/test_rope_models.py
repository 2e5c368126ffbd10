"""Rope.from_config on every RoPE model of transformers, against the model's own rotary code: right, or refused."""

import copy
import dataclasses
import inspect
import json
import re
from collections import Counter
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import foveal
from foveal._api import _model_config
from foveal._api._rope_models import traits_of

transformers = pytest.importorskip("transformers")
import rotary_code  # noqa: E402

TOKENS, TRAINED = 6, 64
SAMPLE = """
    cohere glm4 llama4 ernie4_5 deepseek_v32 glm_moe_dsa jetmoe hunyuan_v1_dense qwen2_vl qwen3_vl gemma3 gemma4
    gpt_neox phi3 gpt_oss nanochat pixtral"""
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 1.0, "alpha": 500.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3},
    {"rope_type": "yarn", "factor": 4.0, "truncate": False},
    {"rope_type": "longrope", "factor": 4.0},
    {"rope_type": "longrope", "factor": 4.0, "short_mscale": 1.1, "long_mscale": 1.3},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {"rope_type": "default", "partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5},
]
# Settings that some models read, and that the others must ignore or refuse.
STRAYS = [
    {"rope_interleave": False},
    {"rope_interleave": True},
    {"rotary_dim": 16},
    {"head_dim": 48},
    {"rope_theta": 500.0},
    {"original_max_position_embeddings": 32},
    {"rotary_pct": 0.5, "rotary_emb_base": 500},
    {"partial_rotary_factor": 0.25},
    {"rope_local_base_freq": 500.0},
    {"qk_rope_head_dim": 16},
    {"rope_type": "linear", "factor": 2.0},
]


def without_transformers():
    return patch.object(_model_config, "find_spec", lambda name: None)


def turned(rope, x, positions):
    """As the contract defines it."""
    pairs = torch.arange(rope.table.shape[1])
    rows = positions[0, :, None] if rope.axes is None else positions[rope.axes, 0].T
    cos, sin = rope.table[rows, pairs].unbind(-1)
    first, second = (pairs, pairs + len(pairs)) if rope.style == "neox" else (2 * pairs, 2 * pairs + 1)
    first, second, x = first + rope.first_channel, second + rope.first_channel, x.clone()
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def verdicts(config, sources, length=TRAINED):
    """For each layer type and each way to pass the config. Scores are compared, since some models permute channels."""
    text = config.get_text_config()
    for layer_type in rotary_code.layer_types(config):
        try:
            axes, size = rotary_code.axis_count(text), rotary_code.head_size(text, layer_type)[0]
            generator = torch.Generator().manual_seed(0)
            positions = torch.randint(length, (axes, 1, TOKENS) if axes else (1, TOKENS), generator=generator)
            positions[..., -1] = length - 1
            q, k = torch.randn(2, 1, 1, TOKENS, size, generator=generator)
            their_q, their_k = rotary_code.rotate(copy.deepcopy(text), layer_type, q, k, positions)
            expected = their_q @ their_k.mT
        except Exception:  # the model's own code takes no such config, or no token positions
            expected = None
        for way, (source, context) in sources.items():
            try:
                with context():
                    rope = foveal.Rope.from_config(source, positions=length, length=length, layer_type=layer_type)
            except ValueError:
                yield way, layer_type, "refused" if expected is not None else "refused, with no answer"
                continue
            if expected is None:
                yield way, layer_type, "unchecked"
            elif (rope.axes is None) != (axes is None) or rope.first_channel + 2 * rope.table.shape[1] > size:
                yield way, layer_type, "wrong"
            else:
                error = (turned(rope, q, positions) @ turned(rope, k, positions).mT - expected).norm() / expected.norm()
                yield way, layer_type, "right" if error < 1e-4 else "wrong"


def ways(config, settings):
    return {"object": (config, nullcontext), "dict": (settings, nullcontext), "alone": (settings, without_transformers)}


def saved(config):
    return json.loads(config.to_json_string())


def older(settings):
    """As transformers 4 wrote it."""
    settings = copy.deepcopy(settings)
    parameters = settings.pop("rope_parameters", None) or {}
    if isinstance(local := parameters.get("sliding_attention"), dict) and parameters.get("full_attention"):
        parameters = parameters["full_attention"]
        if "gemma" in settings["model_type"]:
            settings["rope_local_base_freq"] = local["rope_theta"]
    neox = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    for name in neox.keys() & parameters.keys():
        settings[neox[name] if "neox" in settings["model_type"] else name] = parameters.pop(name)
    kind = parameters.pop("rope_type", "default")
    kind = {"longrope": "su"}.get(kind, kind) if settings["model_type"] == "phi3" else kind
    return settings | {"rope_scaling": {"type": kind, **parameters} if parameters or kind != "default" else None}


def scaled(config, scaling):
    settings = saved(config) | {"max_position_embeddings": TRAINED if "dynamic" in scaling.values() else 4 * TRAINED}
    settings.pop(config.attribute_map.get("max_position_embeddings"), None)
    if "original_max_position_embeddings" in settings:
        settings["original_max_position_embeddings"] = TRAINED
    for layer_type in rotary_code.layer_types(config):
        old = settings["rope_parameters"][layer_type] if layer_type else settings["rope_parameters"]
        new = {name: old[name] for name in ("partial_rotary_factor", "mrope_section") if name in old}
        new |= {"rope_theta": 500.0, **scaling}
        if new["rope_type"] in ("llama3", "yarn", "longrope"):
            new["original_max_position_embeddings"] = TRAINED
        if new["rope_type"] == "longrope":
            pairs = foveal.Rope.from_config(config, positions=1, layer_type=layer_type).table.shape[1]
            new |= {"short_factor": [1 + n / 8 for n in range(pairs)], "long_factor": [2.0 + n for n in range(pairs)]}
        old.clear()
        old.update(new)
    settings.pop("layer_rope_theta", None)
    return settings


def variations(config):
    """Contents of a config.json, each with a length."""
    settings = saved(config)
    wider = settings | {"hidden_size": 2 * settings.get("hidden_size", 1)}  # so that no default agrees by chance
    for base in settings, older(settings), wider, older(wider):
        yield base, TRAINED
    for base in wider, older(wider):
        for name in base:
            if any(word in name for word in ("rope", "rotary", "head_dim", "position", "layer_", "channels")):
                yield {key: value for key, value in base.items() if key != name}, TRAINED
    yield {"model_type": settings["model_type"]}, TRAINED
    for stray in STRAYS:
        yield older(settings) | stray, TRAINED
        yield settings | stray, TRAINED
    for scaling in SCALINGS if settings.get("rope_parameters") else []:
        varied = scaled(config, scaling)
        yield older(varied), TRAINED
        for length in (TRAINED, 3 * TRAINED) if scaling["rope_type"] in ("dynamic", "longrope") else (TRAINED,):
            yield varied, length


def judge_defaults(model_types):
    configs = rotary_code.default_configs()
    return {
        (model_type, way, layer_type): verdict
        for model_type in model_types
        for way, layer_type, verdict in verdicts(
            configs[model_type], ways(configs[model_type], saved(configs[model_type]))
        )
    }


def judge_variations(model_types):
    wrong, counts = [], Counter()
    for model_type in model_types:
        default = rotary_code.default_configs()[model_type].get_text_config()
        if not any(verdict == "right" for *_, verdict in verdicts(default, {"object": (default, nullcontext)})):
            continue
        for settings, length in variations(default):
            try:
                config = rotary_code.build(default.model_type, settings)
            except Exception:  # transformers takes no such config
                continue
            for way, layer_type, verdict in verdicts(config, ways(config, settings), length):
                counts[way, verdict] += 1
                if verdict == "wrong":
                    changes = {name: value for name, value in settings.items() if saved(default).get(name) != value}
                    wrong.append((model_type, way, layer_type, length, changes, saved(default).keys() - settings))
    return wrong, counts


def text_models():
    return [name for name, config in rotary_code.default_configs().items() if config.get_text_config() is config]


def sample():
    return [name for name in SAMPLE.split() if name in rotary_code.default_configs()]


def test_the_default_configs_of_some_models_are_right():
    assert set(judge_defaults(sample()).values()) == {"right"}


@pytest.mark.slow
def test_no_default_config_is_wrong_and_few_are_refused():
    judged = judge_defaults(rotary_code.default_configs())
    assert [case for case, verdict in judged.items() if verdict in ("wrong", "unchecked")] == []
    for way in "object", "dict":
        counts = Counter(verdict for case, verdict in judged.items() if case[1] == way)
        assert counts["right"] >= 0.95 * (counts["right"] + counts["refused"])
    for (model_type, way, _), verdict in judged.items():
        if way != "alone" and verdict != "right":
            assert "unsupported" in traits_of(rotary_code.default_configs()[model_type].get_text_config().model_type)


def yarn(factor, trained, **more):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": trained, **more}


MROPE = {"hidden_size": 3584, "num_attention_heads": 28, "rope_theta": 1e6}
HUNYUAN = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0}
STEP = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
SU = {"type": "su", "original_max_position_embeddings": 4096, "short_factor": [1.1] * 48, "long_factor": [3.0] * 48}
# In the shapes that checkpoints ship.
SHIPPED = {
    "deepseek_v3": {"rope_theta": 10000, "rope_scaling": yarn(40, 4096, mscale=1.0, mscale_all_dim=1.0, beta_fast=32)},
    "gemma3": {"text_config": {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
    "gemma4": {"text_config": {"model_type": "gemma4_text", "head_dim": 256, "global_head_dim": 384}},
    "gpt_neox": {"hidden_size": 512, "num_attention_heads": 8, "rotary_pct": 0.25, "rotary_emb_base": 10000},
    "gptj": {"n_embd": 4096, "n_head": 16, "n_positions": 2048, "rotary": True, "rotary_dim": 64},
    "hunyuan_v1_dense": {"head_dim": 128, "rope_theta": 1e4, "rope_scaling": HUNYUAN, "use_rotary_pos_emb": True},
    "llama": {"hidden_size": 576, "num_attention_heads": 9, "rope_theta": 100000, "rope_interleaved": False},
    "llama4": {
        "text_config": {"no_rope_layers": [], "rope_scaling": STEP | {"original_max_position_embeddings": 8192}}
    },
    "llava": {"text_config": {"model_type": "llama", "max_position_embeddings": 4096}},
    "modernbert": {"global_rope_theta": 160000.0, "local_rope_theta": 5000.0, "position_embedding_type": "absolute"},
    "olmo3": {"rope_theta": 500000, "rope_scaling": yarn(8.0, 8192, rope_type="yarn", attention_factor=1.2)},
    "phi3": {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "rope_scaling": SU},
    "qwen2_5_vl": MROPE | {"rope_scaling": yarn(4, 32768, mrope_section=[16, 24, 24])},
    "qwen2_vl": MROPE | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
}


@pytest.mark.parametrize("model_type", SHIPPED)
def test_a_terse_config_in_older_spellings_is_right(model_type):
    settings = {"model_type": model_type, **SHIPPED[model_type]}
    config, before = rotary_code.build(model_type, settings), copy.deepcopy(settings)
    for way, _, verdict in verdicts(config, ways(config, settings)):
        assert verdict == "right" or (way, verdict) == ("alone", "refused")
    assert settings == before


def test_no_variation_of_some_models_is_wrong():
    wrong, counts = judge_variations(["cohere", "gemma3", "phi3", "qwen2_vl"])
    assert wrong == []
    assert all(counts[way, "right"] > counts[way, "refused"] for way in ("object", "dict", "alone"))


@pytest.mark.slow
def test_no_variation_of_any_model_is_wrong():
    wrong, counts = judge_variations(text_models())
    assert wrong == []
    assert all(counts[way, "right"] > counts[way, "refused"] for way in ("object", "dict", "alone"))


def attended(model, positions):
    """Each layer's q and k. Attention returns zeros, so what a layer is given depends on no earlier position."""
    calls = []

    def note(module, q, k, v, *args, **keywords):
        calls.append((getattr(module, "layer_idx", len(calls)), q[:, :1], k[:, :1]))
        return v.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register("rope_probe", note)
    with torch.no_grad():
        model(input_ids=torch.arange(3, 3 + TOKENS)[None], position_ids=positions, use_cache=False)
    return calls


def tiny_model(default):
    """With the head size of the default config, and eight layers in its pattern."""
    settings = saved(default)
    layers = settings["num_hidden_layers"]
    for name, value in settings.items():
        if isinstance(value, list) and len(value) == layers:
            settings[name] = value[:8]
        elif type(value) is int and re.search(
            "intermediate_size|ffn_hidden|vocab_size|lora_rank|per_layer_input", name
        ):
            settings[name] = min(value, 32)
        elif type(value) is int and re.search("(n|num)_(routed_|local_)?experts$", name):
            settings[name] = min(value, 16)
        elif name.endswith("token_id"):
            settings[name] = value and 1
    overrides = settings.get("per_layer_config") or {}
    if overrides:
        settings["per_layer_config"] = {index: values for index, values in overrides.items() if int(index) < 8}
    size = default.hidden_size // default.num_attention_heads if "head_dim" not in settings else 32
    settings |= {"num_hidden_layers": min(layers, 8), "hidden_size": 2 * size, "num_attention_heads": 2}
    config = rotary_code.build(default.model_type, settings | {"num_key_value_heads": 2})
    config._attn_implementation = "rope_probe"
    transformers.AttentionInterface.register("rope_probe", None)
    kind = rotary_code.MODEL_MAPPING[type(config)]
    with torch.device("meta"):
        if sum(weights.numel() for weights in kind(config).parameters()) > 3e7:
            raise ValueError("it has other sizes")
    return kind(config).eval()


def judge_layers(model_type):
    """The model itself says which layers rotate, and which channels. None if it cannot be built small."""
    torch.manual_seed(0)
    try:
        model = tiny_model(rotary_code.default_configs()[model_type])
        config, axes = model.config, rotary_code.axis_count(model.config)
        positions = torch.randint(TRAINED, (axes, 1, TOKENS) if axes else (1, TOKENS))
        calls = list(zip(attended(model, 0 * positions), attended(model, positions), strict=True))
    except Exception:
        return None
    found = set()
    for (index, q, k), (_, their_q, their_k) in calls:
        layer_type = (getattr(config, "layer_types", None) or [None] * (index + 1))[index]
        for asked in layer_type, None:
            try:
                rope = foveal.Rope.from_config(config, positions=TRAINED, layer_type=asked)
            except ValueError:
                continue
            if asked is None and layer_type and torch.equal(q, their_q):
                continue  # with no layer_type, the RoPE is that of the layers that have one
            magnitude, expected = rope.table[0, 0, 0], their_q @ their_k.mT
            # This function leaves GPT-J pairs in NeoX order, at position 0 too. The sweeps above check its style.
            if hasattr(inspect.getmodule(model), "apply_rotary_pos_emb_interleave"):
                rope = dataclasses.replace(rope, style="neox")
            rope = dataclasses.replace(rope, table=rope.table / magnitude)  # position 0 has applied it
            error = (turned(rope, q, positions) @ turned(rope, k, positions).mT - expected).norm()
            found.add("right" if error <= 1e-4 * expected.norm() else f"layer {index} is wrong")
    return found or None


@pytest.mark.parametrize("model_type", ["cohere2", "exaone4", "llama4_text", "smollm3"])
def test_no_layer_without_rope_gets_one(model_type):
    assert judge_layers(model_type) == {"right"}


@pytest.mark.slow
def test_every_layer_of_small_models_is_right():
    judged = {name: found for name in text_models() if (found := judge_layers(name))}
    assert {name: found for name, found in judged.items() if found != {"right"}} == {}
    assert len(judged) >= 80

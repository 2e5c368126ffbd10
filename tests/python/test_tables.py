"""The tables of RoPE, ALiBi and logn, against transformers' own and against their formulas."""

import copy
import dataclasses
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import foveal
from backends import GPU, on
from foveal._api import _model_config
from foveal._runtime import _torch
from oracle import assert_accurate, indices, operands

MODEL = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 512}
TRAINED = {"original_max_position_embeddings": 128}
FACTORS = {"short_factor": [1 + i / 32 for i in range(32)], "long_factor": [1.0 + i for i in range(32)]}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 3.0, "partial_rotary_factor": 0.25},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    {"rope_type": "yarn", "factor": None, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, **TRAINED},
    {"rope_type": "longrope", **FACTORS, **TRAINED},
    {"rope_type": "longrope", "factor": 2.0, **FACTORS, **TRAINED},
    {"rope_type": "longrope", "attention_factor": 1.5, **FACTORS, **TRAINED},
]


@pytest.mark.parametrize("length", [128, 129, 700])  # within the trained length, just past it, and past the longest
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_the_table_equals_that_of_transformers_in_both_spellings(scaling, length):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(**MODEL, rope_parameters={**scaling, "rope_theta": 5e4})
    table = foveal.Rope.from_config(config, positions=length, length=length).table
    for column, expected in enumerate(llama.LlamaRotaryEmbedding(config)(table, torch.arange(length)[None])):
        # transformers computes the angles in float32.
        torch.testing.assert_close(table[..., column], expected[0].chunk(2, -1)[0], rtol=0, atol=length * 2**-22)

    old = {"type" if name == "rope_type" else name: value for name, value in scaling.items()}
    longer = foveal.Rope.from_config({**MODEL, "rope_theta": 5e4, "rope_scaling": old}, positions=800, length=length)
    assert torch.equal(longer.table[:length], table)


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_early_phi3_configs_mean_longrope(name):
    old = MODEL | TRAINED | {"rope_theta": 1e4, "rope_scaling": {"type": name, **FACTORS}}
    new = MODEL | {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **FACTORS, **TRAINED}}
    assert torch.equal(*(foveal.Rope.from_config(config, length=512).table for config in (old, new)))


@pytest.mark.parametrize(
    ("scaling", "trained"),
    [({"type": "longrope", **FACTORS, **TRAINED}, 128), ({"type": "dynamic", "factor": 2.0}, 512)],
)
def test_no_table_serves_a_sequence_that_needs_other_frequencies(scaling, trained):
    config = MODEL | {"rope_theta": 1e4, "rope_scaling": scaling}
    short = foveal.Rope.from_config(config, positions=100, length=100).table
    for options in {}, {"length": 100}, {"length": 100, "positions": 800}:
        rope = foveal.Rope.from_config(config, **options)
        assert len(rope.table) == trained
        assert torch.equal(rope.table[:100], short)
        with pytest.raises(ValueError, match=r"rope\.table"):
            foveal.attention(*torch.zeros(3, 1, trained + 1, 1, 64), rope=rope)
    with pytest.raises(ValueError, match="pass the longer sequence's length"):
        foveal.Rope.from_config(config, positions=trained + 1)
    rows = len(foveal.Rope.from_config(config, positions=800, length=700).table)
    assert rows == (700 if scaling["type"] == "dynamic" else 800)


@pytest.mark.parametrize("model_type", [None, "hunyuan_v1_dense"])
def test_alpha_raises_theta_at_every_length(model_type):
    parameters = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 500, "factor": 1}
    config = MODEL | {"model_type": model_type, "head_dim": 32, "rope_parameters": parameters}
    expected = foveal.Rope.from_config({"head_dim": 32, "rope_theta": 1e4 * 500 ** (32 / 30)}, positions=600)
    torch.testing.assert_close(foveal.Rope.from_config(config, positions=600).table, expected.table)


def test_an_unknown_model_needs_its_style():
    config = MODEL | {"rope_theta": 1e4, "rope_scaling": {"type": "yarn", "factor": 4.0, **TRAINED}}
    with pytest.raises(ValueError, match=r"model_type is 'tomorrow'.* pass its style"):
        foveal.Rope.from_config(config | {"model_type": "tomorrow"})
    rope = foveal.Rope.from_config(config | {"model_type": "tomorrow"}, style="gptj")
    assert rope.style == "gptj"
    assert torch.equal(rope.table, foveal.Rope.from_config(config).table)


def test_without_transformers_a_config_must_state_what_its_model_would_default(monkeypatch):
    monkeypatch.setattr(_model_config, "find_spec", lambda name: None)
    config = MODEL | {"model_type": "glm4", "rope_theta": 1e4}
    for name, value in ("head_dim", 128), ("partial_rotary_factor", 0.5):
        with pytest.raises(ValueError, match=f"the config has no {name}; add it"):
            foveal.Rope.from_config(config)
        config[name] = value
    rope = foveal.Rope.from_config(config)
    assert (rope.style, rope.table.shape) == ("gptj", (512, 32, 2))


@pytest.mark.parametrize("model_type", ["cohere2", "exaone4", "llama4_text", "muse_glimmer_text", "smollm3"])
def test_without_transformers_no_layer_that_skips_rope_by_default_gets_one(monkeypatch, model_type):
    monkeypatch.setattr(_model_config, "find_spec", lambda name: None)
    config = MODEL | {"model_type": model_type, "head_dim": 64, "rope_theta": 1e4, "no_rope_layers": []}
    assert foveal.Rope.from_config(config).table.shape == (512, 32, 2)
    with pytest.raises(ValueError, match="leave layer_type out"):
        foveal.Rope.from_config(config, layer_type="full_attention")


@pytest.mark.parametrize("model_type", [None, "llama"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": "256"}, "hidden_size is '256'; it must be a number"),
        ({"rope_theta": "1e4"}, "rope_theta is '1e4'"),
        ({"rope_scaling": "none"}, "rope_scaling is 'none'; it must be a dict, or null"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor is '2'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": ["1"]}}, "short_factor is .* a list of numbers"),
        ({"rope_interleave": "false"}, "rope_interleave is 'false'; it must be true or false"),
        ({"rope_theta": math.nan}, "rope_theta is nan"),
        ({"text_config": "llama"}, "text_config is 'llama'"),
    ],
)
def test_a_setting_in_quotes_is_named(model_type, change, message):
    with pytest.raises(ValueError, match=message):
        foveal.Rope.from_config(MODEL | {"model_type": model_type, "rope_theta": 1e4} | change)


@pytest.fixture(scope="module")
def long_rope():
    return foveal.Rope.from_config({"head_dim": 8, "rope_theta": 10.0}, positions=1_000_001)


def test_a_token_at_position_one_million_turns_by_the_right_angle(backend, long_rope):
    q, k, v = operands(backend, 1, 1, dim=8, dtype=torch.float32)
    k[..., :4], k[..., 4:] = 1, 0
    cache = foveal.KVCache(torch.zeros_like(k), torch.zeros_like(v), indices(backend, [0]))
    foveal.cached_attention(q, k, v, cache, rope=long_rope, position_offsets=indices(backend, [1_000_000]))
    angles = [1_000_000 * 10 ** (-pair / 4) for pair in range(4)]
    assert cache.k[0, 0, 0].tolist() == pytest.approx([*map(math.cos, angles), *map(math.sin, angles)], abs=1e-7)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}},
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    ],
)
def test_layer_types_have_their_own_tables(config):
    config = {"text_config": MODEL | config}
    for layer_type, theta in ("full_attention", 1e6), ("sliding_attention", 1e4):
        expected = foveal.Rope.from_config(MODEL | {"rope_theta": theta}).table
        assert torch.equal(foveal.Rope.from_config(config, layer_type=layer_type).table, expected)
    with pytest.raises(ValueError, match=r"layer_type is None; .* full_attention, sliding_attention"):
        foveal.Rope.from_config(config)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"rope_scaling": {"type": "spiral"}}, {}, "rope_type is 'spiral'; use one of default, .*longrope"),
        ({"rope_scaling": {"type": "longrope"}}, {}, "no short_factor"),
        ({"rope_scaling": {"type": "longrope", **FACTORS}, "head_dim": 32}, {}, "short_factors has 32 entries"),
        ({"rope_scaling": {"type": "linear", "factor": -1}}, {}, "factor is -1"),
        ({"rope_scaling": {"type": "mrope"}}, {}, "no mrope_section"),
        ({"rope_scaling": {"mrope_section": [8, 8, 8]}}, {}, r"mrope_section is \[8, 8, 8\].* 32 pairs"),
        ({"rope_scaling": {"mrope_section": [8, 12, 12]}, "model_type": "x"}, {"style": "neox"}, "mrope_interleaved"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 0.9}}, {}, "has attn_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 9}}, {}, "has alpha"),
        ({"rope_scaling": {"factor": 2}}, {}, "has factor"),
        ({"rope_ratio": 50}, {}, "has rope_ratio"),
        ({"alibi": True}, {}, "alibi is True"),
        ({"model_type": "falcon", "alibi": True}, {}, "alibi is True"),
        ({"model_type": "bloom"}, {}, "has no RoPE"),
        ({"model_type": "esm"}, {}, "position_embedding_type"),
        ({"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}, {}, "attn_config has rope_theta"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, {}, "llama rotates whole heads"),
        ({"model_type": "cohere2"}, {"layer_type": "full_attention"}, "layers have no RoPE"),
        ({}, {"length": 0}, "length is 0"),
        ({"rope_scaling": {"type": "linear"}}, {}, "no factor"),
        ({"rope_theta": None}, {}, "no rope_theta"),
        ({}, {"positions": 0}, "positions is 0"),
        ({}, {"style": "llama"}, "style is 'llama'"),
    ],
)
def test_what_a_table_cannot_hold_is_refused(config, options, message):
    with pytest.raises(ValueError, match=message):
        foveal.Rope.from_config(MODEL | {"rope_theta": 1e4} | config, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: foveal.Rope.from_config("config.json"), "config is a str; pass a model's config"),
        (lambda: foveal.Rope.from_config(MODEL, positions=torch.arange(3)), "positions is a Tensor; pass a whole"),
        (lambda: foveal.Alibi.for_heads(256 / 64), "heads is a float"),
        (lambda: foveal.logn_table(None, 8), "positions is a NoneType"),
    ],
)
def test_an_argument_of_another_type_is_named(make, message):
    with pytest.raises(TypeError, match=message):
        make()


@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_a_host_table_rotates_q_and_the_new_k_on_any_device(backend, style):
    rope = foveal.Rope.from_config(MODEL | {"rope_theta": 1e4, "rotary_pct": 0.5}, style=style)
    first, second = (slice(0, 16), slice(16, 32)) if style == "neox" else (slice(0, 32, 2), slice(1, 32, 2))

    def rotated(x):
        turn = torch.view_as_complex(rope.table[:3, None]).to(backend.device)
        pairs, result = torch.complex(x[..., first].float(), x[..., second].float()) * turn, x.clone()
        result[..., first], result[..., second] = pairs.real, pairs.imag
        return result

    q, k, v = operands(backend, 3, 3)
    cache = foveal.KVCache(torch.zeros_like(k), torch.zeros_like(v), indices(backend, [0]))
    out = foveal.cached_attention(q, k, v, cache, rope=rope)
    torch.testing.assert_close(cache.k, rotated(k))
    assert_accurate(out, rotated(q), rotated(k), v, causal=True)


def edited_tables():
    """A table, and a way to edit it that torch may not notice."""
    with torch.inference_mode():
        uncounted = torch.ones(4)
    array, shared, lent = np.ones(4, np.float32), np.ones(4, np.float32), torch.ones(4)
    yield (table := torch.ones(4096)), lambda: table[:4].mul_(2)
    yield (slopes := torch.ones(4)), lambda: slopes.data.mul_(2)
    yield uncounted, torch.inference_mode()(lambda: uncounted.mul_(2))
    yield array, lambda: array.fill(2)
    yield torch.from_numpy(shared), lambda: shared.fill(2)
    yield lent, lambda: lent.numpy().fill(2)


def test_a_kept_copy_follows_edits_of_its_table_and_keeps_its_address():
    q = SimpleNamespace(is_cuda=True, device=torch.device("cpu"))
    for table, edit in edited_tables():
        copies, first, second = {}, {"table": table}, {"table": table}
        _torch.move_to_device_of(q, first, ("table",), copies)
        edit()
        assert first["table"][:4].tolist() == [1] * 4
        _torch.move_to_device_of(q, second, ("table",), copies)
        assert second["table"] is first["table"]
        assert second["table"][:4].tolist() == [2] * 4


@on(GPU)
def test_host_tables_that_are_edited_after_a_call_are_not_stale(backend):
    q, k, v = operands(backend, 8, 8)
    rope, alibi = foveal.Rope.from_config(MODEL | {"rope_theta": 1e4}), foveal.Alibi.for_heads(q.shape[2])
    before = foveal.attention(q, k, v, rope=rope, alibi=alibi)
    rope.table.mul_(0.5), alibi.slopes.mul_(2)
    after = foveal.attention(q, k, v, rope=rope, alibi=alibi)
    assert not torch.equal(after, before)
    assert torch.equal(after, foveal.attention(q, k, v, rope=foveal.Rope(rope.table), alibi=foveal.Alibi(alibi.slopes)))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_duplicate_has_the_table_and_none_of_its_copies(duplicate):
    rope, alibi = foveal.Rope.from_config(MODEL | {"rope_theta": 1e4}, style="gptj"), foveal.Alibi.for_heads(4)
    rope._copies["gpu"] = alibi._copies["gpu"] = torch.ones(1)
    assert duplicate(rope)._copies == duplicate(alibi)._copies == {}
    assert duplicate(rope).style == "gptj"
    assert torch.equal(duplicate(rope).table, rope.table)
    assert torch.equal(duplicate(alibi).slopes, alibi.slopes)


def test_the_logn_table():
    assert foveal.logn_table(16, trained_length=4)[[0, 3, 7, 15]].tolist() == [1, 1, 1.5, 2]


def test_ranks_share_the_slopes_of_the_whole_model():
    shards = [foveal.Alibi.for_heads(3, rank=rank, ranks=4).slopes for rank in range(4)]
    assert torch.equal(torch.cat(shards), foveal.Alibi.for_heads(12).slopes)
    with pytest.raises(ValueError, match="rank is 4"):
        foveal.Alibi.for_heads(3, rank=4, ranks=4)

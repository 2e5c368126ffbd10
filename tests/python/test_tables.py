"""The tables of RoPE, ALiBi and logn, against transformers' own and against their formulas."""

import math

import pytest
import torch

import foveal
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
    table = foveal.Rope.from_config(config, positions=length).table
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
    assert torch.equal(foveal.Rope.from_config(old).table, foveal.Rope.from_config(new).table)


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
        ({"rope_scaling": {"mrope_section": [8, 12, 12]}, "model_type": "ernie4_5_vl"}, {}, "mrope_interleaved"),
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


def test_the_logn_table():
    assert foveal.logn_table(16, trained_length=4)[[0, 3, 7, 15]].tolist() == [1, 1, 1.5, 2]


def test_ranks_share_the_slopes_of_the_whole_model():
    shards = [foveal.Alibi.for_heads(3, rank=rank, ranks=4).slopes for rank in range(4)]
    assert torch.equal(torch.cat(shards), foveal.Alibi.for_heads(12).slopes)
    with pytest.raises(ValueError, match="rank is 4"):
        foveal.Alibi.for_heads(3, rank=4, ranks=4)

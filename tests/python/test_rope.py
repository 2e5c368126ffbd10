import math

import pytest
import torch

import foveal
from oracle import assert_accurate, indices, operands

MODEL = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 512}
TRAINED = {"original_max_position_embeddings": 128}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3, **TRAINED},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5, **TRAINED},
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: "-".join(map(str, scaling.values())))
def test_the_table_equals_that_of_transformers_in_both_spellings(scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(**MODEL, rope_parameters={**scaling, "rope_theta": 5e4})
    table = foveal.Rope.from_config(config).table
    for column, expected in enumerate(llama.LlamaRotaryEmbedding(config)(table, torch.arange(512)[None])):
        # transformers computes angles of up to 512 in float32.
        torch.testing.assert_close(table[..., column], expected[0].chunk(2, -1)[0], rtol=0, atol=512 * 2**-22)

    old = {"type" if name == "rope_type" else name: value for name, value in scaling.items()}
    assert torch.equal(foveal.Rope.from_config({**MODEL, "rope_theta": 5e4, "rope_scaling": old}).table, table)


def test_late_positions_are_exact():
    table = foveal.Rope.from_config({"head_dim": 6, "rope_theta": 10.0}, positions=1_000_000).table
    angle = 999_999 * 10 ** (-1 / 3)
    assert table[-1, 1].tolist() == pytest.approx([math.cos(angle), math.sin(angle)], abs=1e-7)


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
        ({"rope_scaling": {"type": "dynamic"}}, {}, "rope_type is 'dynamic'; use one of default, linear, llama3, yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, "rope_type is 'longrope'"),
        ({"rope_scaling": {"mrope_section": [8, 12, 12]}}, {}, "mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, {}, "no factor"),
        ({"rope_theta": None}, {}, "no rope_theta"),
        ({}, {"positions": 0}, "positions is 0"),
        ({}, {"style": "llama"}, "style is 'llama'"),
    ],
)
def test_what_a_table_cannot_hold_is_refused(config, options, message):
    with pytest.raises(ValueError, match=message):
        foveal.Rope.from_config(MODEL | {"rope_theta": 1e4} | config, **options)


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

"""One call of Foveal does all that a model's attention layer does between its projections, in float32."""

import dataclasses

import pytest
import torch
from torch.nn.functional import linear

import foveal
from backends import GPU, HOST, on
from oracle import indices, normal, paged
from tiny_models import TINY, assert_close, tiny_model, transformers

pytestmark = on(HOST + GPU[:1])  # float32 runs on the same kernels under both CUDA backends

BATCH, TOKENS = 2, 40
STEPS = slice(0, 25), slice(25, 38), slice(38, 39), slice(39, 40)  # a prompt in two chunks, and then single tokens


def record(model, layer, out_projection, **inputs):
    """Runs the model. Gives what entered the layer, and what its own attention made of that as [B, S, H Dv]."""
    seen = {}
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: seen.update(hidden=args[0] if args else kwargs["hidden_states"]), with_kwargs=True
    )
    out_projection.register_forward_pre_hook(lambda _, args: seen.update(attended=args[0]))
    tokens = torch.randint(1, TINY["vocab_size"], (BATCH, TOKENS), device=model.device)
    model(input_ids=tokens, use_cache=False, **inputs)
    return seen["hidden"], seen["attended"]


def project(hidden, projections, dim=16):
    """q, k and v with no bias, and their biases."""
    operands = [linear(hidden, each.weight).unflatten(-1, (-1, dim)) for each in projections]
    return *operands, [None if each.bias is None else each.bias.view(-1, dim) for each in projections]


def empty_cache(backend, k, v, window=None):
    if window is None:
        return paged(backend, torch.zeros_like(k), torch.zeros_like(v), [0] * BATCH, page_size=8)
    slots = (torch.zeros_like(x[:, :window]) for x in (k, v))
    return foveal.KVCache(*slots, indices(backend, [0] * BATCH), ring=foveal.Ring())


def attend_in_steps(q, k, v, cache, positions=None, **options):
    outs = []
    for step in STEPS:
        operands = (None if x is None else x[:, step] for x in (q, k, v))
        own = None if positions is None else positions[..., step]
        outs.append(foveal.cached_attention(*operands, cache, positions=own, **options))
        cache.lengths.fill_(step.stop)
    return torch.cat(outs, 1)


def assert_both_calls_give(expected, backend, q, k, v, **options):
    assert_close(foveal.attention(q, k, v, causal=True, **options).flatten(2), expected)
    cache = empty_cache(backend, k, v, options.get("window"))
    assert_close(attend_in_steps(q, k, v, cache, **options).flatten(2), expected)


def qk_norm_of(layer, config):
    if not hasattr(layer, "q_norm"):
        return None
    offset = 1 if config.model_type.startswith("gemma") else 0
    return foveal.QKNorm(layer.q_norm.weight + offset, layer.k_norm.weight + offset, epsilon=config.rms_norm_eps)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gpt_oss"])
def test_a_decoder(backend, kind):
    model = tiny_model(kind).to(backend.device)
    config = model.config
    for block, layer_type in zip(model.layers, getattr(config, "layer_types", None) or [None] * 2, strict=True):
        layer = block.self_attn
        hidden, expected = record(model, layer, layer.o_proj)
        q, k, v, biases = project(hidden, (layer.q_proj, layer.k_proj, layer.v_proj))
        options = {
            "qkv_bias": biases,
            "qk_norm": qk_norm_of(layer, config),
            "rope": foveal.Rope.from_config(config, layer_type=layer_type),
            "scale": layer.scaling,
            "softcap": getattr(config, "attn_logit_softcapping", None),
            "sinks": getattr(layer, "sinks", None),
            "window": None if layer_type == "full_attention" else getattr(config, "sliding_window", None),
        }
        assert_both_calls_give(expected, backend, q, k, v, **options)


def test_phi3_has_one_projection_and_longrope(backend):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
    scaling = {"rope_type": "longrope", "partial_rotary_factor": 0.5, **factors}
    model = tiny_model("phi3", rope_parameters=scaling, original_max_position_embeddings=16).to(backend.device)
    layer = model.layers[0].self_attn
    hidden, expected = record(model, layer, layer.o_proj)
    q, k, v = foveal.split_qkv(layer.qkv_proj(hidden), heads=4, kv_heads=2)
    assert_both_calls_give(expected, backend, q, k, v, rope=foveal.Rope.from_config(model.config, length=TOKENS))


def test_deepseek_attends_to_whole_heads_or_to_its_latent_cache(backend):
    model = tiny_model("deepseek_v3").to(backend.device)
    layer, rope = model.layers[0].self_attn, foveal.Rope.from_config(model.config)
    hidden, expected = record(model, layer, layer.o_proj)
    q = layer.q_proj(hidden).unflatten(-1, (4, 24))
    latent, k_rotary = layer.kv_a_proj_with_mqa(hidden)[:, :, None].split([32, 8], -1)
    latent = layer.kv_a_layernorm(latent)
    to_k, to_v = layer.kv_b_proj.weight.unflatten(0, (4, 32)).chunk(2, 1)  # [heads, channels, latent]

    k = torch.cat([torch.einsum("bsxr,hdr->bshd", latent, to_k), k_rotary.expand(-1, -1, 4, -1)], -1)
    v = torch.einsum("bsxr,hdr->bshd", latent, to_v)
    assert_both_calls_give(expected, backend, q, k, v, rope=rope, scale=layer.scaling)

    q = torch.cat([torch.einsum("bshd,hdr->bshr", q[..., :16], to_k), q[..., 16:]], -1)
    k = torch.cat([latent, k_rotary], -1)
    cache = empty_cache(backend, k, latent)
    cache.v = cache.k[..., :32]
    out = attend_in_steps(q, k, None, cache, rope=dataclasses.replace(rope, first_channel=32), scale=layer.scaling)
    assert_close(torch.einsum("bshr,hdr->bshd", out, to_v).flatten(2), expected)


@pytest.mark.parametrize("kind", ["qwen2_vl_text", "qwen3_vl_text"])  # sections in a row, and interleaved
def test_a_token_has_three_positions(backend, kind):
    model = tiny_model(kind, rope_parameters={"rope_theta": 1e2, "mrope_section": [4, 2, 2]}).to(backend.device)
    layer = model.layers[0].self_attn
    positions = torch.randint(64, (3, BATCH, TOKENS), device=backend.device)
    hidden, expected = record(model, layer, layer.o_proj, position_ids=positions)
    q, k, v, biases = project(hidden, (layer.q_proj, layer.k_proj, layer.v_proj))
    options = {"qkv_bias": biases, "qk_norm": qk_norm_of(layer, model.config), "positions": positions}
    assert_both_calls_give(expected, backend, q, k, v, rope=foveal.Rope.from_config(model.config), **options)


def test_an_image_patch_has_a_row_and_a_column(backend):
    qwen = transformers.models.qwen2_vl.modeling_qwen2_vl
    config = transformers.Qwen2VLVisionConfig(embed_dim=32, num_heads=2)
    q, k, v = normal(backend, 3, 1, 35, 2, 16, dtype=torch.float32)
    patches = torch.cartesian_prod(torch.arange(5), torch.arange(7)).to(backend.device)
    embedding = qwen.Qwen2VLVisionRotaryEmbedding(config).to(backend.device)
    rotated = qwen.apply_rotary_pos_emb_vision(q[0], k[0], *embedding(q, patches))

    half = foveal.Rope.from_config({"head_dim": 8, "rope_theta": 1e4}, positions=7, device=backend.device).table
    rope = foveal.Rope(half.repeat(1, 2, 1), axes=torch.arange(8, device=backend.device) // 4)
    out = foveal.attention(q, k, v, rope=rope, positions=patches.T[:, None])
    assert_close(out, foveal.attention(rotated[0][None], rotated[1][None], v))


@pytest.mark.parametrize("heads", [4, 6])
def test_bloom_has_alibi(backend, heads):
    config = transformers.BloomConfig(**TINY | {"hidden_size": 16 * heads, "num_attention_heads": heads})
    model = transformers.BloomModel(config).to(backend.device).eval().requires_grad_(False)
    layer = model.h[0].self_attention
    hidden, expected = record(model, layer, layer.dense)
    q, k, v = layer.query_key_value(hidden).unflatten(-1, (heads, 3, 16)).unbind(3)
    assert_both_calls_give(expected, backend, q, k, v, alibi=foveal.Alibi.for_heads(heads))


@pytest.mark.parametrize("form", ["buckets", "table"])
@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_t5_has_a_relative_bias(backend, half, form):
    sizes = {"d_ff": 64, "relative_attention_num_buckets": 16, "relative_attention_max_distance": 30}
    stack = getattr(tiny_model("t5", **sizes).to(backend.device), half)
    layer = stack.block[0].layer[0].SelfAttention
    layer.relative_attention_bias.weight.normal_()
    hidden, expected = record(stack, layer, layer.o)
    q, k, v, _ = project(hidden, (layer.q, layer.k, layer.v))
    if form == "table":
        bias = foveal.RelativeBias(layer.compute_bias(TOKENS, TOKENS)[0])
    else:
        bias = foveal.RelativeBias(
            layer.relative_attention_bias.weight.T, max_distance=30, bidirectional=half == "encoder"
        )
    if half == "decoder":
        assert_both_calls_give(expected, backend, q, k, v, scale=1, relative_bias=bias)
    else:
        assert_close(foveal.attention(q, k, v, scale=1, relative_bias=bias).flatten(2), expected)


def test_cross_attention_is_cached_once(backend):
    decoder = tiny_model("t5", d_ff=64).decoder.to(backend.device)
    layer = decoder.block[0].layer[1].EncDecAttention
    encoded, lengths = normal(backend, BATCH, 13, 64, dtype=torch.float32), indices(backend, [13, 6])
    real = torch.arange(13, device=backend.device) < lengths[:, None]
    hidden, expected = record(decoder, layer, layer.o, encoder_hidden_states=encoded, encoder_attention_mask=real)
    q, _ = project(hidden, [layer.q])
    k, v, _ = project(encoded, (layer.k, layer.v))

    cache = empty_cache(backend, k, v)
    first = foveal.cached_attention(q[:, :-1], k, v, cache, kv_lengths=lengths, causal=False, scale=1)
    cache.lengths = lengths
    last = foveal.cached_attention(q[:, -1:], None, None, cache, causal=False, scale=1)
    assert_close(torch.cat([first, last], 1).flatten(2), expected)

"""Models that select keys for each query give their eager logits, with far more keys than a query may select."""

import copy
import inspect
import itertools

import pytest
import torch

import foveal
from backends import CPU, GPU, on
from test_docs import run
from tiny_models import assert_close, prompts, tiny_model, transformers

adapter = pytest.importorskip("foveal.transformers")
selection = pytest.importorskip("foveal.transformers._selection")

pytestmark = on(CPU + GPU[:1])

_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
    "mlp_layer_types": ["dense"] * 2,
    "index_n_heads": 8,
    "index_head_dim": 16,
    "index_topk": 4,
}
_INDEXED = {"layer_types": ["indexed_attention"] * 2}
_ALL_INDEXED = {"layer_types": ["full_attention"] * 2}  # the config renames it, in each release to another name
_QWEN = _INDEXED | {"indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 8}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
MODELS = {
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": _LATENT,
    "qwen4_text": _QWEN,
    "minimax_m3_vl_text": {
        "sparse_attention_config": {"sparse_attention_freq": [1, 1]},
        "mlp_layer_types": ["dense"] * 2,
        "dense_intermediate_size": 64,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
}
# With those, one model of each folder of transformers that has an indexer.
OTHERS = {
    "axk2": _LATENT,
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention"] * 2,
        "sliding_window": 6,
        "index_topk": 3,
        "index_n_heads": 8,
        "index_head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
        "o_groups": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
    },
    "dots3_note_text": _LATENT | _INDEXED,
    "glm5_next_text": _LATENT | _ALL_INDEXED | {"index_kpool": 2, "qk_rope_head_dim": 0},
    "hy_v4": _LATENT,
    "hy_v4_vl_text": _LATENT | {"rope_parameters": {"rope_theta": 1e2, "mrope_section": [2, 1, 1]}},
    "kolibri1_1": _INDEXED
    | _EXPERTS
    | {"index_topk": 4, "index_pool_size": 16, "index_compression": 2, "index_num_heads": 2}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "mistral_large4_text": _LATENT,
    "qwen4_exp_text": _QWEN | _ALL_INDEXED | _EXPERTS | {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "qwen4_moe_text": _QWEN | _EXPERTS,
}


def model_of(backend, kind, implementation, auto=transformers.AutoModelForCausalLM):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no such model")
    return tiny_model(kind, implementation, auto, **copy.deepcopy((MODELS | OTHERS)[kind])).to(backend.device)


def scores_padding(model):
    """MiniMax M3's indexer gets no word of the padding in transformers 5.17."""
    if model.config.model_type != "minimax_m3_vl_text":
        return False
    return "attention_mask" not in inspect.signature(model.model.layers[0].self_attn.indexer.forward).parameters


@pytest.fixture
def lists(monkeypatch):
    """The key lists that the backend makes."""
    made = []
    monkeypatch.setattr(selection, "KeyList", lambda *a, **k: made.append(foveal.KeyList(*a, **k)) or made[-1])
    return made


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [[45], [45, 22]], ids=["plain", "padded"])
@pytest.mark.parametrize("kind", MODELS)
def test_they_generate_alike(backend, kind, lengths, cache, lists):
    inputs = prompts(backend, lengths) | {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    models = [model_of(backend, kind, name) for name in ("foveal", "eager")]
    if len(lengths) > 1 and scores_padding(models[0]):
        with pytest.raises(ValueError, match="indexer also scores padding"):
            models[0].generate(**inputs)
        return
    ours, eager = (model.generate(**inputs, output_logits=True, return_dict_in_generate=True) for model in models)
    assert_close(ours.logits, eager.logits)
    assert len(lists) >= 6  # each layer of each step that follows the prompt


@pytest.mark.skipif("qwen4_text" not in transformers.CONFIG_MAPPING, reason="in earlier releases some pass no indices")
@pytest.mark.parametrize("kind", OTHERS)
def test_their_kin_continue_a_padded_prompt_alike(backend, kind, lists):
    (tokens, real), results = prompts(backend, [45, 22]).values(), []
    for name in "foveal", "eager":
        model = model_of(backend, kind, name, transformers.AutoModel)
        cache = {adapter._reading.CACHE_KEYWORD: transformers.DynamicCache(config=model.config)}
        pieces = [
            model(input_ids=tokens[:, start:end], attention_mask=real[:, :end], use_cache=True, **cache)
            for start, end in itertools.pairwise([0, 41, 44, 45])
        ]
        results.append(torch.cat([x.last_hidden_state for x in pieces], 1)[real == 1])
    assert_close(*results)
    assert bool(lists) == (kind not in ("deepseek_v4", "kolibri1_1"))  # these two pass only a mask


@pytest.mark.parametrize("kind", MODELS | OTHERS)
def test_none_fuses(backend, kind):
    with pytest.raises(ValueError, match=r"cannot fuse \w+: its \w+Attention "):
        adapter.fuse(model_of(backend, kind, "eager", transformers.AutoModel))


@pytest.mark.parametrize("rows_per_read", [0, 10**6], ids=["as a list", "as a mask"])
@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen4_text"])
def test_a_prompt_is_the_same_either_way(backend, kind, rows_per_read, lists, monkeypatch):
    monkeypatch.setitem(selection._ROWS_PER_READ, backend.device, rows_per_read)
    inputs = prompts(backend, [40, 17])
    ours, eager = (model_of(backend, kind, name)(**inputs).logits for name in ("foveal", "eager"))
    real = inputs["attention_mask"] == 1
    assert_close(ours[real], eager[real])
    assert bool(lists) == (rows_per_read == 0)


def test_a_switch_of_backend_keeps_the_padding_and_can_be_undone(backend):
    model, inputs = model_of(backend, "minimax_m3_vl_text", "eager"), prompts(backend, [40, 17])
    if scores_padding(model):
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    expected, real = model(**inputs).logits, inputs["attention_mask"] == 1
    for name in "foveal", "eager", "foveal":
        model.set_attn_implementation(name)
        assert_close(model(**inputs).logits[real], expected[real])


def test_blocks_are_refused_where_the_padding_is_unknown(backend):
    model = model_of(backend, "minimax_m3_vl_text", "eager")
    model.config._attn_implementation_internal = "foveal"
    with pytest.raises(ValueError, match="with no word of its padding"):
        model(**prompts(backend, [9, 4]))


def test_the_manuals_recipe_gives_a_layer_of_deepseek_v4(backend, monkeypatch):
    model = model_of(backend, "deepseek_v4", "eager")
    modeling, layer, calls, selected = (
        transformers.models.deepseek_v4.modeling_deepseek_v4,
        model.model.layers[0],
        [],
        [],
    )
    eager = modeling.eager_attention_forward
    monkeypatch.setattr(
        modeling, "eager_attention_forward", lambda *a, **k: calls.append((a, eager(*a, **k))) or calls[-1][1]
    )
    layer.self_attn.compressor.indexer.register_forward_hook(lambda *given: selected.append(given[-1]))
    model(prompts(backend, [40])["input_ids"], use_cache=False)

    (_, q, kv, *_), (expected, _) = calls[0]
    q, kv = q.transpose(1, 2), kv.transpose(1, 2)
    with foveal.use_backend("cpu"):  # where the page's own tensors are
        recipe = run("docs/sparse.md")["deepseek_v4"]
    assert_close(recipe(q, kv[:, :40], kv[:, 40:], selected[0], layer.self_attn.sinks, window=6), expected)

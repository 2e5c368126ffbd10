"""Models give the same results with attn_implementation="foveal" as with "eager", in float32."""

import pytest
import torch

from backends import CPU, GPU, on
from oracle import indices
from tiny_models import DECODERS, assert_close, prompts, tiny_model, transformers

adapter = pytest.importorskip("foveal.transformers")

pytestmark = on(CPU + GPU[:1])  # float32 runs on the same kernels under both CUDA backends


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def twins(backend, kind, auto=transformers.AutoModelForCausalLM, **settings):
    """One random model, on Foveal and on eager attention."""
    return [tiny_model(kind, name, auto, **settings).to(backend.device) for name in ("foveal", "eager")]


def generate(model, inputs, **options):
    return model.generate(
        **inputs, do_sample=False, output_logits=True, return_dict_in_generate=True, disable_compile=True, **options
    )


@pytest.mark.parametrize(
    ("lengths", "cache"), [([3], "static"), ([6], "dynamic"), ([6, 2], "dynamic"), ([6, 2], "static")], ids=str
)
@pytest.mark.parametrize("kind", DECODERS)
def test_tiny_models_generate_alike(backend, kind, lengths, cache):
    inputs = prompts(backend, lengths)
    ours, eager = (
        generate(model, inputs, max_new_tokens=5, cache_implementation=cache) for model in twins(backend, kind)
    )
    assert_close(ours.logits, eager.logits)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("lengths", [[12], [12, 9]], ids=["plain", "padded"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_prompt_in_chunks_builds_no_dense_mask(backend, kind, lengths, static, monkeypatch):
    ours, eager = twins(backend, kind)
    tokens, real = prompts(backend, lengths).values()
    expected = eager(tokens, attention_mask=real).logits

    monkeypatch.delattr(transformers.masking_utils, "sdpa_mask")
    monkeypatch.delattr(adapter._causal_mask.Band, "dense")
    cache = transformers.StaticCache(ours.config, 20) if static else transformers.DynamicCache(config=ours.config)
    chunks = [
        ours(tokens[:, start:end], real[:, :end], None, cache, use_cache=True).logits
        for start, end in ((0, 2), (2, 7), (7, 12))
    ]
    assert_close(torch.cat(chunks, 1)[real == 1], expected[real == 1])


def test_padding_is_finite_and_changes_nothing(backend):
    ours, _ = twins(backend, "gemma2")
    tokens, real = prompts(backend, [6, 2]).values()
    logits = ours(tokens, attention_mask=real).logits
    assert logits.isfinite().all()
    assert_close(logits[1, 4:], ours(tokens[1:, 4:]).logits[0])
    assert torch.equal(ours(tokens * real, attention_mask=real).logits[real == 1], logits[real == 1])


def test_padding_may_have_gaps(backend):
    tokens, real = prompts(backend, [6])["input_ids"], indices(backend, [[1, 0, 0, 1, 1, 1]])
    assert_close(*(model(tokens, attention_mask=real).logits for model in twins(backend, "llama")))


@pytest.mark.parametrize(("positions", "starts"), [([0, 1, 2, 0, 1], [0, 3]), ([7, 8, 9], [0])])
@pytest.mark.parametrize("told_by", ["positions", "offsets", "both"])
def test_packed_sequences_stay_apart(backend, positions, starts, told_by):
    ours, eager = twins(backend, "llama")
    tokens = prompts(backend, [len(positions)])["input_ids"]
    expected = torch.cat([eager(part).logits for part in tokens.tensor_split(starts[1:], 1)], 1)

    offsets = indices(backend, [*starts, len(positions)])
    keywords = {} if told_by == "positions" else {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    # With a cache, transformers does not look for packing in the positions.
    logits = ours(tokens, position_ids=indices(backend, [positions]), use_cache=told_by == "offsets", **keywords).logits
    assert_close(logits, expected)


def test_positions_with_three_axes_are_one_sequence(backend):
    q, k, v = torch.randn(3, 1, 2, 16, 16, device=backend.device)
    positions = (torch.arange(16, device=backend.device) % 4).expand(3, 1, 16)
    out, _ = adapter._interface._attend(torch.nn.Module(), q, k, v, None, is_causal=True, position_ids=positions)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_a_users_own_mask_is_all_that_counts(backend):
    tokens = prompts(backend, [6])["input_ids"]
    mask = torch.randn(1, 1, 6, 6, device=backend.device)
    assert_close(*(model(tokens, attention_mask=mask).logits for model in twins(backend, "llama")))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_a_users_integer_mask_is_refused(backend, dtype):
    mask = torch.ones(1, 1, 6, 6, dtype=dtype, device=backend.device).tril()
    with pytest.raises(TypeError, match="pass a bool mask"):
        twins(backend, "llama")[0](prompts(backend, [6])["input_ids"], attention_mask=mask)


@pytest.mark.parametrize("static", [False, True])
def test_to_other_code_a_causal_mask_is_sdpas(backend, static):
    tokens, real = prompts(backend, [9, 8]).values()
    masks = []
    for name in "foveal", "sdpa":
        model = tiny_model("mistral", name, sliding_window=6).to(backend.device)
        cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
        model.layers[0].register_forward_pre_hook(lambda _, __, k: masks.append(k["attention_mask"]), with_kwargs=True)
        for start, end in (0, 3), (3, 9):
            model(tokens[:, start:end], real[:, :end], None, cache, use_cache=True)
    for ours, theirs in zip(masks[:2], masks[2:], strict=True):
        assert torch.equal(ours.to(backend.device)[:, :, -2:, :], theirs[:, :, -2:, :])
        assert torch.equal(ours, theirs)


def test_an_edit_of_a_causal_mask_counts(backend):
    def hide_a_key(_, __, keywords):
        mask = keywords["attention_mask"]
        mask[:, :, 2:, 1].fill_(False if mask.dtype == torch.bool else -torch.inf)

    models, inputs = twins(backend, "llama"), prompts(backend, [6])
    for model in models:
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_close(*(model(**inputs).logits for model in models))


def test_an_encoder_with_padding(backend):
    inputs = prompts(backend, [6, 2])
    assert_close(*(model(**inputs).last_hidden_state for model in twins(backend, "bert", transformers.AutoModel)))


def test_an_encoder_and_decoder_with_a_position_bias(backend):
    models = twins(backend, "t5", transformers.AutoModelForSeq2SeqLM, d_ff=64, num_decoder_layers=2)
    inputs = prompts(backend, [6, 2]) | {f"decoder_{name}": x for name, x in prompts(backend, [3, 5]).items()}
    assert_close(*(model(**inputs).logits[inputs["decoder_attention_mask"] == 1] for model in models))


SEQ2SEQ = {
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "init_std": 0.2,
}


@pytest.mark.parametrize("lengths", [[6, 6], [6, 4]], ids=["plain", "padded"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("splinter", {}), ("nllb-moe", SEQ2SEQ), ("pegasus_x", SEQ2SEQ | {"block_size": 4, "num_global_tokens": 2})],
    ids=["no-is_causal", "wrong-is_causal", "adds-the-mask"],
)
def test_models_that_were_written_for_eager_alone(backend, kind, settings, lengths):
    inputs = prompts(backend, lengths)
    if settings:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    models = twins(backend, kind, transformers.AutoModel, **settings)
    assert_close(*(model(**inputs).last_hidden_state for model in models))


@pytest.mark.parametrize(
    ("kind", "settings"), [("gemma", {}), ("llama4_text", {"attention_chunk_size": 8, "intermediate_size_mlp": 8})]
)
def test_a_causal_mask_counts_whatever_a_layer_says(backend, kind, settings):
    ours, eager = twins(backend, kind, **settings)
    for layer in ours.model.layers:
        layer.self_attn.is_causal = False
    inputs = prompts(backend, [6])
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.parametrize("lengths", [[9], [9, 6]], ids=["plain", "padded"])
def test_a_model_may_drop_its_first_queries(backend, lengths, kept):
    """Gemma 4 does in the layers that share earlier keys, and it slices the mask to match."""
    shared = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 4, "global_head_dim": 16}
    settings = shared | {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
    inputs = prompts(backend, lengths)
    assert_close(*(model(**inputs, logits_to_keep=kept).logits for model in twins(backend, "gemma4_text", **settings)))


INKLING = {
    "unpadded_vocab_size": 97,
    "layer_types": ["hybrid_sliding", "hybrid"],
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "sliding_window_size": 4,
    "rel_extent": 8,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "n_layers_per_attn_res_block": 1,
}
LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_num_passes": 2}


def inklings(backend, kind="inkling2_text", **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no such model")
    return twins(backend, kind, **INKLING | settings)


@pytest.mark.parametrize(("lengths", "cache"), [([9], "dynamic"), ([9, 4], "dynamic"), ([9, 4], "static")], ids=str)
@pytest.mark.parametrize(
    ("kind", "settings"), [("inkling2_text", {}), ("inkling2_loop_text", LOOP)], ids=["plain", "loop"]
)
def test_each_token_may_have_its_own_sink(backend, kind, settings, lengths, cache):
    inputs, models = prompts(backend, lengths), inklings(backend, kind, **settings)
    assert_close(*(generate(x, inputs, max_new_tokens=4, cache_implementation=cache).logits for x in models))


def test_sinks_of_tokens_compile(backend):
    torch.compiler.reset()
    (ours, eager), inputs = inklings(backend), prompts(backend, [9, 4]) | {"use_cache": False}
    for layer in ours.model.layers:
        layer.self_attn.compile(fullgraph=True, backend="aot_eager")
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sinks_of_packed_tokens(backend, dtype):
    q, k, v = torch.randn(3, 1, 2, 7, 16, device=backend.device).to(dtype)
    sinks, offsets = 3 * torch.randn_like(q[..., :1]), torch.tensor([0, 3, 7], device=backend.device).int()
    out, _ = adapter._interface._attend(torch.nn.Module(), q, k, v, sinks=sinks, cu_seq_lens_q=offsets)
    first = torch.arange(7, device=backend.device) < 3
    scores = (q.double() @ k.double().mT / 4).masked_fill(first[:, None] != first, -torch.inf)
    expected = (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v.double()).transpose(1, 2)
    assert out.dtype == dtype
    assert (out - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_model_compiles_into_one_graph(backend, kind):
    torch.compiler.reset()
    ours, eager = twins(backend, kind)
    inputs = prompts(backend, [6, 2])
    logits = torch.compile(ours, fullgraph=True, backend="aot_eager")(**inputs, use_cache=False).logits
    real = inputs["attention_mask"] == 1
    assert_close(logits[real], eager(**inputs).logits[real])


def test_layers_compiled_one_by_one_build_no_dense_mask(backend, monkeypatch):
    torch.compiler.reset()
    monkeypatch.delattr(adapter._causal_mask.Band, "dense")
    ours, eager = twins(backend, "mistral")
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    inputs = prompts(backend, [6])
    assert_close(*(model(**inputs, use_cache=False).logits for model in (ours, eager)))


def test_a_model_exports(backend):
    ours, eager = twins(backend, "mistral")
    inputs = prompts(backend, [6, 5]) | {"use_cache": False}
    real = inputs["attention_mask"] == 1
    assert_close(torch.export.export(ours, (), inputs).module()(**inputs).logits[real], eager(**inputs).logits[real])


def test_generate_compiles_the_steps_of_a_static_cache(backend):
    torch.compiler.reset()
    ours, eager = twins(backend, "llama")
    inputs = prompts(backend, [6, 2])
    compiler = {} if backend.device == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **compiler)
    config._compile_all_devices = True
    options = {"max_new_tokens": 6, "cache_implementation": "static"}
    tokens = ours.generate(**inputs, **options, do_sample=False, compile_config=config)
    assert torch.equal(tokens, generate(eager, inputs, **options).sequences)


@pytest.mark.parametrize(
    "keyword",
    [{"dropout": 0.1}, {"decay": 0.5}, {"output_attentions": True}, {"sinks": torch.zeros(1, 4, 2, 1)}],
    ids=lambda keyword: next(iter(keyword)),
)
def test_what_cannot_be_honoured_is_refused(backend, keyword):
    x = torch.zeros(1, 2, 4, 16, device=backend.device)
    with pytest.raises(ValueError, match=next(iter(keyword))):
        adapter._interface._attend(torch.nn.Module(), x, x, x, None, **keyword)


def test_continuous_batching_refuses_sinks_of_tokens(backend):
    x = torch.zeros(1, 2, 4, 16, device=backend.device)
    with pytest.raises(ValueError, match="a sink for each token"):
        adapter._interface._attend(torch.nn.Module(), x, x, x, sinks=x[..., :1], write_index=None)


def test_a_keyword_is_refused_if_the_layer_names_it(backend):
    ours, eager = twins(backend, "llama")
    inputs = prompts(backend, [4]) | {"decay": 0.5}
    assert_close(ours(**inputs).logits, eager(**inputs).logits)

    class Decaying(type(ours.model.layers[0].self_attn)):
        def forward(self, **keywords):
            return super().forward(**keywords | {"decay": 0.5})

    ours.model.layers[1].self_attn.__class__ = Decaying
    with pytest.raises(ValueError, match="this model passes decay"):
        ours(**inputs)


@pytest.mark.parametrize("kind", ["bloom", "mpnet"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_backend_that_is_written_into_a_config_is_still_refused(backend, kind, compiles):
    model = tiny_model(kind).to(backend.device)
    model.config._attn_implementation = "foveal"
    with pytest.raises(ValueError, match=f"{kind} models call no attention backend"):
        torch.compile(model, backend="eager", disable=not compiles)(**prompts(backend, [4]))


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def pretrained(request):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(request.param, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{request.param} is not on this machine, and could not be downloaded")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, model


@pytest.mark.parametrize(("sentences", "cache"), [(1, "dynamic"), (2, "dynamic"), (2, "static")])
def test_a_pretrained_model_gives_the_same_greedy_tokens(backend, pretrained, sentences, cache):
    tokenizer, model = pretrained
    texts = ["The part of the retina that sees most sharply is called the", "Once upon a"][:sentences]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(backend.device)
    tokens = {}
    for name in "foveal", "eager":
        model.to(backend.device).set_attn_implementation(name)
        assert model.config._attn_implementation == name
        tokens[name] = generate(model, inputs, max_new_tokens=12, cache_implementation=cache).sequences.tolist()
    assert tokens["foveal"] == tokens["eager"]


def test_pretrained_whisper_hears_the_same(backend):
    try:
        processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", dtype=torch.float32)
    except OSError:
        pytest.skip("openai/whisper-tiny is not on this machine, and could not be downloaded")
    seconds = torch.arange(48_000) / 16_000
    sound = torch.sin(1500 * seconds**2) * torch.sin(9 * seconds)  # a rising tone in bursts
    inputs = processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").to(backend.device)
    results = []
    for name in "foveal", "eager":
        model.to(backend.device).set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(generate(model, inputs, max_new_tokens=8, min_new_tokens=8, language="en"))
    ours, eager = results
    assert ours.sequences.tolist() == eager.sequences.tolist()
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-3, atol=1e-3)

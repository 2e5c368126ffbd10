"""Whole engines, on vLLM's CPU platform."""

import os

import engines
import pytest
import torch

pytest.importorskip("vllm.envs")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif("FOVEAL_VLLM_OPS" not in os.environ, reason="needs the CPU ops of `make vllm`")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a green book. " * 5
PROMPTS = ["The capital of France is", STORY + "One night", "def add(a, b):", STORY + "His daughter"]
CHUNKED = {"max_model_len": 256, "max_num_batched_tokens": 48, "max_num_seqs": 4, "block_size": 32}


def run(task, model, prompts, *, backend="CUSTOM", spawns=False, **settings):
    variables = engines.CPU_VARIABLES | ({} if spawns else engines.ONE_PROCESS)
    if not settings.get("enforce_eager", True):
        del variables["TORCHDYNAMO_DISABLE"]
    found, log = engines.run(task, model, prompts, variables, attention_backend=backend, **engines.ON_CPU | settings)
    assert ("Using Foveal" in log) == (backend == "CUSTOM")
    return found


@pytest.fixture(scope="module")
def own_tokens():
    """Those of vLLM's own backend, which it still chooses with the plugin installed."""
    return [tokens for tokens, _ in run(engines.generate, SMOL, PROMPTS, backend=None, **CHUNKED)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_smollm2_gives_the_tokens_of_vllms_own_backend(own_tokens, ranks):
    """Its nine heads do not divide by two, so the ranks form a pipeline."""
    found = run(engines.generate, SMOL, PROMPTS, spawns=True, pipeline_parallel_size=ranks, **CHUNKED)
    assert [tokens for tokens, _ in found] == own_tokens
    assert found[-1][1] >= 64  # from the prefix cache


@pytest.mark.parametrize(
    "way", [{"spawns": True, "tensor_parallel_size": 2}, {"enforce_eager": False}], ids=["two ranks", "Dynamo"]
)
def test_a_model_with_a_window_agrees_with_transformers(tmp_path, way):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    model = engines.save_random_model(tmp_path, sliding_window=24, **sizes)
    prompts = engines.random_prompts(3, 130, 20, 70)
    settings = CHUNKED | {"block_size": 16, "skip_tokenizer_init": True, "max_logprobs": -1}
    found = run(engines.score, tmp_path, prompts, **settings | way)
    for prompt, (tokens, scores) in zip(prompts, found, strict=True):
        torch.testing.assert_close(scores, engines.expected_scores(model, prompt, tokens), atol=1e-4, rtol=0)


def test_an_nvfp4_cache_agrees_with_transformers_on_the_values_as_stored(tmp_path, monkeypatch):
    """A value at a tie may round the other way, so the error is held against that of not rounding at all."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    model = engines.save_random_model(tmp_path, sliding_window=24, **sizes)
    prompts = engines.random_prompts(3, 130, 20, 70)
    settings = CHUNKED | {"block_size": 16, "skip_tokenizer_init": True, "max_logprobs": -1}
    found = run(engines.score, tmp_path, prompts, kv_cache_dtype="nvfp4", **settings)

    def error():
        pairs = zip(prompts, found, strict=True)
        return torch.cat(
            [got - engines.expected_scores(model, prompt, tokens) for prompt, (tokens, got) in pairs]
        ).norm()

    unrounded, update = error(), transformers.DynamicCache.update

    def round_and_update(cache, k, v, *more, **named):
        return update(cache, nvfp4(k), nvfp4(v), *more, **named)

    monkeypatch.setattr(transformers.DynamicCache, "update", round_and_update)
    assert error() < 0.05 * unrounded


def nvfp4(x):
    blocks, levels = x.unflatten(-1, (-1, 16)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    nearest = levels[((blocks / scales).abs()[..., None] - levels).abs().argmin(-1)]
    return (nearest * scales * blocks.sign()).flatten(-2)


def test_an_mla_model_agrees_with_transformers(tmp_path):
    sizes = {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 48}
    model = engines.save_random_mla_model(tmp_path, num_attention_heads=4, **sizes)
    prompts = engines.random_prompts(3, 130, 20, 70)
    settings = CHUNKED | {"block_size": 16, "skip_tokenizer_init": True, "max_logprobs": -1}
    found = run(engines.score, tmp_path, prompts, spawns=True, tensor_parallel_size=2, **settings)
    for prompt, (tokens, scores) in zip(prompts, found, strict=True):
        torch.testing.assert_close(scores, engines.expected_scores(model, prompt, tokens), atol=1e-4, rtol=0)


def test_a_sparse_mla_model_agrees_with_transformers(tmp_path):
    """DeepSeek V3.2 with a stand-in for the indexer. The second layer takes the lists of the first."""
    sizes = {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 48}
    model = engines.save_random_mla_model(tmp_path, num_attention_heads=4, **sizes)
    sparse = {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 16, "index_topk_pattern": "FS"}
    prompts = engines.random_prompts(3, 130, 20, 70)
    settings = CHUNKED | {"block_size": 16, "skip_tokenizer_init": True, "max_logprobs": -1}
    found = run(engines.score, tmp_path, prompts, hf_overrides=sparse, fixed_indexer=True, **settings)
    for prompt, (tokens, scores) in zip(prompts, found, strict=True):
        torch.testing.assert_close(scores, engines.expected_scores(model, prompt, tokens, 16), atol=1e-4, rtol=0)


def test_an_encoder_agrees_with_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    found = run(engines.embed, name, PROMPTS, runner="pooling")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in PROMPTS]
    torch.testing.assert_close(found, torch.nn.functional.normalize(torch.cat(means)), atol=1e-5, rtol=0)


def test_whisper_agrees_with_transformers():
    name, rate = "openai/whisper-tiny", 16000
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    times = torch.arange(2 * rate) / rate
    sounds = [(0.3 * torch.sin(pitch * times * (1 + times))).numpy() for pitch in (900, 4000)]
    prompts = [{"prompt": start, "multi_modal_data": {"audio": (sound, rate)}} for sound in sounds]
    found = run(engines.score, name, prompts, max_num_seqs=2, max_num_batched_tokens=3072, max_logprobs=-1)
    for sound, (tokens, scores) in zip(sounds, found, strict=True):
        ids = processor.tokenizer.encode(start, add_special_tokens=False) + tokens[:-1]
        features = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
        with torch.no_grad():
            logits = model(features, decoder_input_ids=torch.tensor([ids])).logits[0, -len(tokens) :]
        torch.testing.assert_close(scores, logits.log_softmax(-1), atol=2e-3, rtol=0)

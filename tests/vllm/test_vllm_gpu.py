"""Whole engines on a GPU, under CUDA graphs. They start side by side, since starting is most of their time."""

from concurrent.futures import ThreadPoolExecutor

import engines
import pytest
import torch

pytest.importorskip("vllm.envs")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CACHES = "auto", "fp8"
PROMPTS = engines.random_prompts(3, 700, 40, 200, 17, 129)
PROMPTS.append({"prompt_token_ids": [*PROMPTS[1]["prompt_token_ids"][:600], 1, 2, 3]})  # from the prefix cache
VARIABLES = engines.ONE_PROCESS | {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
SETTINGS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_logprobs": -1,
    "max_model_len": 1024,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 4, 8]},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The model in float32 on the host, and the engines' future results."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    model = engines.save_random_model(folder, sliding_window=96, **sizes)
    with ThreadPoolExecutor(5) as pool:

        def start(task, backend, cache, **variables):
            chosen = {"attention_backend": backend, "kv_cache_dtype": cache}
            return pool.submit(engines.run, task, folder, PROMPTS, VARIABLES | variables, **SETTINGS | chosen)

        futures = {"fault": start(engines.score_after_a_fault, "CUSTOM", "auto")}
        for cache in CACHES:
            kernels = str(tmp_path_factory.mktemp("kernels"))
            futures["CUSTOM", cache] = start(engines.score_and_list_compiles, "CUSTOM", cache, FOVEAL_CACHE_DIR=kernels)
            futures["FLASH_ATTN", cache] = start(engines.score, "FLASH_ATTN", cache)
        yield model, futures


def distance(a, b):
    """Relative, in L2, between the logits that two rows of log-probabilities stand for."""
    a, b = (each - each.mean(-1, keepdim=True) for each in (a, b))
    return float((a - b).norm() / b.norm())


def error_of(model, results):
    expected = [engines.expected_scores(model, prompt, each[0]) for prompt, each in zip(PROMPTS, results, strict=True)]
    return distance(torch.cat([scores for _, scores in results]), torch.cat(expected))


@pytest.mark.parametrize("cache", CACHES)
def test_logits_agree_with_flash_attentions(runs, cache):
    """A near tie may part the two texts, so each is also held to transformers on its own tokens."""
    model, futures = runs
    (ours, _), log = futures["CUSTOM", cache].result()
    our_error = error_of(model, ours)
    print(*(line for line in log.splitlines() if "Foveal" in line and "it/s" not in line), sep="\n")
    print(f"cache {cache}: Foveal is {our_error:.4f} from float32")
    assert "Using Foveal" in log
    assert "Graph capturing finished" in log

    theirs, _ = futures["FLASH_ATTN", cache].result()
    their_error = error_of(model, theirs)
    pairs = [
        (a[step], b[step])
        for (our_tokens, a), (their_tokens, b) in zip(ours, theirs, strict=True)
        for step in range(len(a))
        if our_tokens[:step] == their_tokens[:step]
    ]
    apart = distance(*map(torch.stack, zip(*pairs, strict=True)))
    print(f"FLASH_ATTN is {their_error:.4f} from float32; over {len(pairs)} tokens the two are {apart:.4f} apart")
    assert their_error < 0.2  # or the comparison would show nothing
    assert our_error <= 1.5 * their_error
    assert apart <= 2.5 * their_error
    assert len(pairs) > 2 * len(PROMPTS)


def test_mla_is_as_near_to_float32_as_flash_attentions(tmp_path):
    model = engines.save_random_mla_model(tmp_path, num_attention_heads=16)

    def run(task, backend, **variables):
        return engines.run(task, tmp_path, PROMPTS, VARIABLES | variables, attention_backend=backend, **SETTINGS)

    with ThreadPoolExecutor(2) as pool:
        theirs = pool.submit(run, engines.score, "FLASH_ATTN_MLA")
        (ours, compiled), log = run(engines.score_and_list_compiles, "CUSTOM", FOVEAL_CACHE_DIR=str(tmp_path / "cache"))
    their_error = error_of(model, theirs.result()[0])
    assert "Using Foveal" in log
    assert compiled == set()
    assert their_error < 0.2
    assert error_of(model, ours) <= 1.5 * their_error


@pytest.mark.parametrize("cache", CACHES)
def test_nothing_compiles_while_serving(runs, cache):
    (_, compiled), log = runs[1]["CUSTOM", cache].result()
    assert "Foveal compiled" in log
    assert compiled == set()


def test_a_fault_stops_the_engine(runs):
    with pytest.raises(RuntimeError, match="Setting the status") as stopped:
        runs[1]["fault"].result()
    assert "device-side assert" in str(stopped.value).partition("Setting the status")[2]

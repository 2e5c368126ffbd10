"""Runs a vLLM engine in a process of its own, since an engine leaves much behind."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# The CPU ops that the tests build include neither the layers' nor those of sampling at random.
ON_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {
        "enable_jit_warmup": False,
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    },
    "kv_cache_memory_bytes": 2**28,
}
CPU_VARIABLES = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_CI_ENV": "1",  # no warm-up, and Dynamo without Inductor
    "TORCHDYNAMO_DISABLE": "1",  # even an eager engine would compile some helpers
}
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def run(task, model, prompts, variables, **settings):
    """Returns what the task found, and the engine's log."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job")
        file.write_bytes(pickle.dumps((task.__name__, str(model), prompts, settings)))
        done = subprocess.run(
            [sys.executable, __file__, file],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(done.stdout)
        return pickle.loads(file.read_bytes()), done.stdout


def generate(llm, prompts):
    """For each prompt: its greedy tokens, and how many of its own came from the prefix cache."""
    from vllm import SamplingParams

    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False)
    return [(list(each.outputs[0].token_ids), each.num_cached_tokens) for each in results]


def score(llm, prompts):
    """For each prompt: its greedy tokens, and the log-probabilities [tokens, vocabulary] that chose them."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=-1, detokenize=False)
    outputs = [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]
    return [
        (
            list(each.token_ids),
            torch.tensor([[step[token].logprob for token in sorted(step)] for step in each.logprobs]),
        )
        for each in outputs
    ]


def score_and_list_compiles(llm, prompts):
    """Also the files that serving added to the kernel cache."""
    folder = Path(os.environ["FOVEAL_CACHE_DIR"])
    before = set(folder.rglob("*"))
    return score(llm, prompts), set(folder.rglob("*")) - before


def score_after_a_fault(llm, prompts):
    """The fault comes between two steps of decode, so that a replayed graph meets it."""
    from vllm import SamplingParams

    import foveal

    engine = llm.llm_engine
    engine.add_request("0", prompts[0], SamplingParams(temperature=0, max_tokens=50, ignore_eos=True, detokenize=False))
    for step in range(10):
        if step == 4:
            print("Setting the status", flush=True)
            with torch.inference_mode():
                foveal.status().fill_(2)
        engine.step()


def embed(llm, prompts):
    return torch.tensor([each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False)])


def save_random_model(folder, **sizes):
    """A Llama whose first layer has a window. Its attention is sharp, so that errors show in the logits."""
    import transformers

    sizes |= {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.07}
    sizes |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    model = transformers.MinistralForCausalLM(transformers.MinistralConfig(**sizes)).eval()  # its Llama has no window
    model.save_pretrained(folder)
    file = Path(folder, "config.json")
    as_llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    file.write_text(json.dumps(json.loads(file.read_text()) | as_llama))
    return model


def save_random_mla_model(folder, **sizes):
    """A DeepSeek V3 with no experts. vLLM takes a latent with RoPE's channels only if they make 320, 512 or 576."""
    import transformers

    sizes |= {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.07}
    sizes |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "q_lora_rank": 64, "max_position_embeddings": 8192}
    config = transformers.DeepseekV3Config(num_key_value_heads=sizes["num_attention_heads"], **sizes)
    torch.manual_seed(0)
    model = transformers.DeepseekV3ForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def is_listed(query, key, most):
    """A rule for sparse attention that needs only positions: of the keys up to its own, a query has at most `most`."""
    return (key <= query) & ((query - key) % (query // most + 1) == 0)


class FixedIndexer(torch.nn.Module):
    """Takes the place of vLLM's indexer, which needs a GPU."""

    def __init__(self, vllm_config, config, hidden_size, q_lora_rank, quant_config, cache_config, buffer, *_, **__):
        super().__init__()
        self.topk_indices_buffer, self.topk_tokens = buffer, config.index_topk

    def forward(self, hidden_states, q, positions, rope):
        steps = positions[:, None] // self.topk_tokens + 1
        self.topk_indices_buffer[: len(positions)] = (
            positions[:, None] - steps * torch.arange(self.topk_tokens)
        ).clamp(-1)


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [{"prompt_token_ids": torch.randint(256, (length,), generator=generator).tolist()} for length in lengths]


@torch.no_grad()
def expected_scores(model, prompt, tokens, most_keys=None):
    ids = torch.tensor([prompt["prompt_token_ids"] + tokens[:-1]], device=model.device)
    keys = torch.arange(ids.shape[1])
    mask = most_keys and is_listed(keys[:, None], keys, most_keys)[None, None]
    return model(ids, attention_mask=mask).logits[0, -len(tokens) :].log_softmax(-1).cpu()


if __name__ == "__main__":
    from vllm import LLM

    file = Path(sys.argv[1])
    task, model, prompts, settings = pickle.loads(file.read_bytes())
    if settings.pop("fixed_indexer", False):
        from vllm.model_executor.models import deepseek_v2

        deepseek_v2.Indexer = FixedIndexer
    file.write_bytes(pickle.dumps(globals()[task](LLM(model, **settings), prompts)))

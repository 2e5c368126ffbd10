"""Tiny models for tests. Importing this skips a test module if transformers is missing."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXTENDED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e3}
_ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

DECODERS = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_EXTENDED}},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "gemma3_text": {**_ALTERNATING, "query_pre_attn_scalar": 8},
    "gpt_oss": {
        **_ALTERNATING,
        "rope_parameters": {"rope_type": "yarn", "truncate": False, **_EXTENDED},
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    },
    "deepseek_v3": {
        "rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **_EXTENDED},
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 2,
    },
}


class Function(torch.nn.Module):
    """A function as a module, which is what torch.export takes."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def tiny_model(kind, implementation="eager", auto=transformers.AutoModel, **settings):
    """The same arguments give the same weights."""
    config = transformers.AutoConfig.for_model(kind, **TINY | DECODERS.get(kind, {}) | settings)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(1)
        model = auto.from_config(config, attn_implementation=implementation)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases and norms start as all 0 or all 1, which would hide a mix-up
                parameter += 0.3 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def prompts(backend, lengths):
    """Random tokens, padded on the left."""
    longest = max(lengths)
    real = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, TINY["vocab_size"], real.shape)
    return {"input_ids": tokens.to(backend.device), "attention_mask": real.long().to(backend.device)}


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)

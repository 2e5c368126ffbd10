"""The pass finds every layer of models that were loaded with eager attention."""

import pytest
import torch

import foveal.compile
from tiny_models import assert_close, tiny_model

# Settings, and the modules that attend. Tracing with dynamic shapes is slow, so each stack has one layer.
MODELS = {
    "gpt2": ({}, ["h.0.attn"]),
    "bert": ({}, ["encoder.layer.0.attention.self"]),
    "vit": ({"image_size": 8, "patch_size": 2}, ["layers.0.attention"]),
    "llama": ({}, ["layers.0.self_attn"]),
    "t5": (
        {"num_layers": 1, "num_decoder_layers": 1, "d_kv": 16, "d_ff": 64},
        [
            "encoder.block.0.layer.0.SelfAttention",
            "decoder.block.0.layer.0.SelfAttention",
            "decoder.block.0.layer.1.EncDecAttention",
        ],
    ),
}


def inputs(kind, batch, length):
    if kind == "vit":
        return {"pixel_values": torch.randn(batch, 3, 8, 8)}
    given = {"input_ids": torch.randint(1, 97, (batch, length)), "attention_mask": torch.ones(batch, length).long()}
    given["attention_mask"][0, :2] = 0  # under a causal mask, these rows see no key
    if kind == "t5":
        given["decoder_input_ids"] = torch.randint(1, 97, (batch, length + 4))
    return given if kind == "bert" else given | {"use_cache": False}


@pytest.mark.parametrize("kind", MODELS)
def test_one_dynamic_graph_has_every_layer_replaced(kind, monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda module, inputs, options: module)
    torch.compiler.reset()
    settings, layers = MODELS[kind]
    model = tiny_model(kind, num_hidden_layers=1, **settings)
    compiled = torch.compile(model, backend="foveal", fullgraph=True)
    with foveal.compile.report() as findings:
        for given in inputs(kind, 5, 7), inputs(kind, 6, 13):
            for tensor in filter(torch.is_tensor, given.values()):
                torch._dynamo.mark_dynamic(tensor, [0] if kind == "vit" else [0, 1])
            assert_close(compiled(**given).last_hidden_state, model(**given).last_hidden_state)
    assert [(finding.where, finding.replaced) for finding in findings] == [(layer, True) for layer in layers]

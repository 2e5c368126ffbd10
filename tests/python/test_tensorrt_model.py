"""A rewritten model, and its exported program, generate what transformers does."""

import io
import operator

import pytest
import torch
from torch.export import Dim

from backends import CPU, GPU, on
from changes import CHANGES
from foveal.tensorrt import rewrite
from foveal.tensorrt._op import OP
from tiny_models import TINY, assert_close, tiny_model, transformers

everywhere = on(CPU + GPU[:1])  # float32 runs on the same kernels under both CUDA backends
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}
CAPACITY = 16


def causal_model(kind="qwen3", **settings):
    return tiny_model(kind, "eager", transformers.AutoModelForCausalLM, **settings)


def random_tokens(device, *shape):
    return torch.randint(1, TINY["vocab_size"], shape).to(device)


def assert_generates_alike(step, caches, model, prompt_lengths, steps=3):
    """The prompts are padded on the right, and each is compared with transformers' run of it alone."""
    prompts = random_tokens(model.device, len(prompt_lengths), max(prompt_lengths))
    lengths = torch.tensor(prompt_lengths, dtype=torch.int32, device=model.device)
    logits, caches = step(prompts, torch.zeros_like(lengths), caches)
    ours = [logits[torch.arange(len(lengths)), lengths - 1]]
    for done in range(steps):
        logits, caches = step(ours[-1].argmax(1, keepdim=True), lengths + done, caches)
        ours.append(logits[:, 0])
    for prompt, length, logits in zip(prompts, prompt_lengths, torch.stack(ours, 1), strict=True):
        options = {"max_new_tokens": steps + 1, "output_logits": True, "return_dict_in_generate": True}
        eager = model.generate(prompt[None, :length], **options)
        assert logits.argmax(1).tolist() == eager.sequences[0, length:].tolist()
        assert_close(logits, torch.cat(eager.logits))
    return caches


@everywhere
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_one_exported_program_generates_for_every_batch_and_length(backend, kind):
    model = causal_model(kind).to(backend.device)
    decoder = rewrite(model, capacity=CAPACITY)
    batch, tokens = Dim("batch", min=1, max=8), Dim("tokens", min=1, max=CAPACITY)
    lengths = torch.zeros(2, dtype=torch.int32, device=backend.device)
    program = torch.export.export(
        decoder,
        (random_tokens(backend.device, 2, 3), lengths, decoder.new_caches(2)),
        dynamic_shapes=({0: batch, 1: tokens}, {0: batch}, [{0: batch}] * 2),
    )
    assert len(program.graph.find_nodes(op="call_function", target=OP)) == 2
    if kind == "qwen3":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    step = program.module()
    for prompt_lengths in [6, 2, 1], [1]:
        assert_generates_alike(step, decoder.new_caches(len(prompt_lengths)), model, prompt_lengths)


@everywhere
@pytest.mark.parametrize(
    ("kind", "settings"), [("qwen3", YARN), ("mistral", {"sliding_window": CAPACITY})], ids=["yarn", "wide-window"]
)
def test_a_prompt_may_come_in_chunks_that_fill_the_cache(backend, kind, settings):
    model = causal_model(kind, **settings).to(backend.device)
    decoder, prompt = rewrite(model, capacity=CAPACITY), random_tokens(backend.device, 2, CAPACITY)
    caches, lengths, ours = decoder.new_caches(2), prompt.new_zeros(2), []
    for chunk in prompt.split([5, 1, 10], 1):
        logits, caches = decoder(chunk, lengths, caches)
        lengths += chunk.shape[1]
        ours.append(logits)
    assert_close(torch.cat(ours, 1), model(prompt).logits)


@everywhere
@pytest.mark.parametrize("fp8", [False, True])
def test_paged_caches_are_updated_in_place(backend, fp8):
    model, prompt = causal_model().to(backend.device), random_tokens(backend.device, 2, 9)
    scales = torch.tensor([[0.02, 0.01], [0.03, 0.05]])
    decoder = rewrite(model, capacity=CAPACITY, cache_scales=scales if fp8 else None)
    caches, table = decoder.new_caches(2, page_size=6), prompt.new_tensor([[4, 0, 3], [1, 5, 2]])
    assert (len(caches[0]), caches[0].dtype) == (6, torch.float8_e4m3fn if fp8 else torch.float32)
    first, returned = decoder(prompt[:, :8], prompt.new_zeros(2), caches, table)
    last, _ = decoder(prompt[:, 8:], prompt.new_full([2], 8), caches, table)
    assert all(map(operator.is_, returned, caches))

    class Rounded(transformers.DynamicCache):
        def update(self, keys, values, layer, *rest, **options):
            codes = (x.div(scale).clamp(-448, 448) for x, scale in zip((keys, values), scales[layer], strict=True))
            keys, values = (
                x.to(torch.float8_e4m3fn).float() * scale for x, scale in zip(codes, scales[layer], strict=True)
            )
            return super().update(keys, values, layer, *rest, **options)

    assert_close(torch.cat([first, last], 1), model(prompt, past_key_values=Rounded() if fp8 else None).logits)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: causal_model("gemma2"), "model_type is 'gemma2'"),
        (lambda: causal_model("mistral"), "capacity of at most 4"),
        (lambda: causal_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rope_type is 'dynamic'"),
        (lambda: causal_model(is_causal=False), "is_causal=False"),
        (lambda: tiny_model("llama"), "no lm_head"),
    ],
)
def test_a_model_that_the_op_would_change_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        rewrite(make(), capacity=CAPACITY)


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", sorted(CHANGES.keys() - {"window", "layer_types"}))
@torch.no_grad()
def test_a_change_counts_or_is_refused(name, is_before, monkeypatch):
    model, prompt = causal_model(), random_tokens("cpu", 2, 6)
    decoder = None if is_before else rewrite(model, capacity=CAPACITY)
    CHANGES[name](model, monkeypatch)
    refusal = None
    try:
        decoder = decoder or rewrite(model, capacity=CAPACITY)
        logits, _ = decoder(prompt, prompt.new_zeros(2), decoder.new_caches(2))
    except ValueError as error:
        refusal = str(error)
    if refusal:
        assert "rewrit" in refusal
        assert not name.endswith(("_norm", "_proj", "layernorm", "mlp")) or name.startswith("global")
    else:
        assert_close(logits, model(prompt, use_cache=False).logits)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_notices_a_change(strict):
    model = causal_model()
    decoder, prompt = rewrite(model, capacity=CAPACITY), random_tokens("cpu", 2, 3)
    inputs = prompt, prompt.new_zeros(2), decoder.new_caches(2)
    program = torch.export.export(decoder, inputs, strict=strict)
    assert not program.constants
    assert_close(program.module()(*inputs)[0], model(prompt).logits)
    model.model.rotary_emb.inv_freq.data /= 2
    with pytest.raises(Exception, match="call rewrite again"):
        torch.export.export(decoder, inputs, strict=strict)


def test_bad_inputs_are_named():
    model = causal_model(attention_dropout=0.1)
    with pytest.raises(ValueError, match="capacity is 0"):
        rewrite(model, capacity=0)
    for scales in torch.ones(3, 2), torch.zeros(2, 2):
        with pytest.raises(ValueError, match="cache_scales"):
            rewrite(model, capacity=CAPACITY, cache_scales=scales)
    decoder = rewrite(model, capacity=CAPACITY)
    prompt, lengths, caches = random_tokens("cpu", 2, 3), torch.zeros(2, dtype=torch.int32), decoder.new_caches(2)
    with pytest.raises(ValueError, match=r"shapes \[2, 3\] and \[1\]"):
        decoder(prompt, lengths[:1], caches)
    with pytest.raises(ValueError, match="caches has 1 tensors"):
        decoder(prompt, lengths, caches[:1])
    with pytest.raises(ValueError, match="attention_dropout"):
        decoder.train()(prompt, lengths, caches)

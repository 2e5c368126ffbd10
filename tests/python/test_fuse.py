"""A fused model gives the results of its eager twin, in float32."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from backends import CPU, GPU, on
from tiny_models import assert_close, prompts, tiny_model, transformers

fuse = pytest.importorskip("foveal.transformers").fuse
CACHE = pytest.importorskip("foveal.transformers._reading").CACHE_KEYWORD
Step = pytest.importorskip("foveal.transformers._step").Step

FP8 = torch.float8_e4m3fn
everywhere = on(CPU + GPU[:1])  # float32 runs on the same kernels under both CUDA backends
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def causal_model(kind="qwen3", device="cpu", **settings):
    return tiny_model(kind, "eager", transformers.AutoModelForCausalLM, **settings).to(device)


def twins(backend, kind="qwen3", cache_dtype=None, **settings):
    """Fused and eager. On a GPU the steps of one token are graphs."""
    eager = causal_model(kind, backend.device, **settings)
    return fuse(copy.deepcopy(eager), cache_dtype=cache_dtype, cuda_graph=backend.device == "cuda"), eager


def generate(model, inputs, **options):
    torch.manual_seed(2)
    return model.generate(**inputs, **{"max_new_tokens": 5} | options, output_logits=True, return_dict_in_generate=True)


def assert_alike(ours, eager):
    assert ours.sequences.tolist() == eager.sequences.tolist()
    assert_close(ours.logits, eager.logits)


@everywhere
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("mistral", {}), ("qwen2", {}), ("qwen2", SLIDING), ("qwen3", {}), ("qwen3", YARN)],
    ids=["llama", "mistral", "qwen2", "qwen2-sliding", "qwen3", "qwen3-yarn"],
)
def test_each_family_generates_alike_call_after_call(backend, kind, settings):
    ours, eager = twins(backend, kind, **settings)
    for lengths in [6], [6, 2], [1]:
        inputs = prompts(backend, lengths)
        assert_alike(generate(ours, inputs), generate(eager, inputs))


@everywhere
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_way_to_generate(backend, options):
    inputs = prompts(backend, [6, 3])
    ours, eager = (generate(model, inputs, **options) for model in twins(backend))
    assert_alike(ours, eager)
    if options.get("output_hidden_states"):
        assert_close(ours.hidden_states[1:], eager.hidden_states[1:])  # padding differs in the prompt's


@everywhere
def test_a_static_cache(backend):
    ours, eager = twins(backend, "mistral")
    inputs = prompts(backend, [6, 3])
    expected = generate(eager, inputs)
    assert_alike(generate(ours, inputs, cache_implementation="static"), expected)
    cache = transformers.StaticCache(ours.config, 16)
    generate(ours, prompts(backend, [4]), **{CACHE: cache})
    cache.reset()
    assert_alike(generate(ours, inputs, **{CACHE: cache}), expected)


@everywhere
def test_rejected_drafts_leave_the_cache(backend):
    ours, eager = twins(backend)
    inputs = prompts(backend, [5])
    draft = fuse(causal_model("llama", backend.device))
    assert_alike(generate(ours, inputs, assistant_model=draft), generate(eager, inputs))


@everywhere
def test_streaming(backend):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    inputs, streamer = prompts(backend, [4]), Streamer()
    ours, eager = twins(backend)
    ours.generate(**inputs, max_new_tokens=3, streamer=streamer)
    expected = eager.generate(**inputs, max_new_tokens=3)[0].tolist()
    assert torch.cat([part.flatten() for part in streamer]).tolist() == [*expected, -1]


@everywhere
def test_a_callers_cache_is_copied_and_continued(backend):
    ours, eager = twins(backend)
    cache = transformers.DynamicCache(config=ours.config)
    with torch.inference_mode():
        start = generate(ours, prompts(backend, [4]), **{CACHE: cache}).sequences
    assert cache.get_seq_length() == start.shape[1] - 1
    for continued in copy.deepcopy(cache), cache:
        tokens = torch.cat([start, prompts(backend, [3])["input_ids"]], 1)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        assert_alike(generate(ours, inputs, **{CACHE: continued}), generate(eager, inputs))


@everywhere
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["plain", "fp8"])
def test_a_cache_grows_and_changes_its_batch(backend, cache_dtype):
    ours, _ = twins(backend, cache_dtype=cache_dtype)
    tokens = prompts(backend, [6, 6])["input_ids"]
    results = []
    for capacity in 3, 8:
        cache = transformers.StaticCache(ours.config, capacity)
        ours(tokens[:, :2], **{CACHE: cache})
        ours(tokens[:, 2:3], **{CACHE: cache})
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 1]))
        results.append(torch.cat([ours(tokens[[1, 0, 0], i, None], **{CACHE: cache}).logits for i in (3, 4, 5)], 1))
    assert_close(*results)
    if cache_dtype is None:
        assert_close(results[0], ours(tokens[[1, 0, 0]], use_cache=False).logits[:, 3:])


@everywhere
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"attention_mask": torch.tensor([[1, 0, 0, 1, 1, 0]])},
        {"attention_mask": torch.arange(36.0).sin().view(1, 1, 6, 6)},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])},
        {"position_ids": torch.tensor([[-2, -1, 0, 1, 2, 3]]) + 0.5},
    ],
    ids=["plain", "gaps", "own-mask", "packed", "shifted"],
)
def test_a_forward_pass(backend, given, use_cache):
    given = {name: tensor.to(backend.device) for name, tensor in given.items()}
    tokens = prompts(backend, [6])["input_ids"]
    ours, eager = (model(tokens, use_cache=use_cache, **given) for model in twins(backend, "qwen3", **SLIDING))
    assert_close(ours.logits, eager.logits)
    assert (CACHE in ours) == use_cache


@on(CPU)
def test_under_autocast_the_cache_has_the_projections_dtype(backend):
    inputs = prompts(backend, [5])
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = (model(**inputs).logits.float() for model in twins(backend))
    exact = twins(backend)[1](**inputs).logits
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


@on(CPU)
@pytest.mark.parametrize("compiles", [False, True])
def test_positions_may_be_far_beyond_the_cache(backend, compiles):
    torch.compiler.reset()
    ours, eager = twins(backend)
    tokens, far = prompts(backend, [5])["input_ids"], torch.arange(5)[None] + 50_000
    cache = ours(tokens[:, :4], position_ids=far[:, :4])[CACHE]
    step = torch.compile(ours, fullgraph=True, backend="aot_eager", disable=not compiles)
    assert_close(step(tokens[:, 4:], None, far[:, 4:], cache).logits, eager(tokens, position_ids=far).logits[:, 4:])


@on(CPU)
@pytest.mark.parametrize("settings", [{"partial_rotary_factor": 0.5}, {"rope_interleave": True}], ids=str)
def test_settings_that_the_model_ignores_change_nothing(backend, settings):
    inputs = prompts(backend, [5])
    assert_close(*(model(**inputs).logits for model in twins(backend, **settings)))


@on(CPU)
def test_a_fused_model_is_still_a_module(backend, tmp_path):
    ours, eager = twins(backend)
    tokens = prompts(backend, [5])["input_ids"]
    ours(tokens)
    for weight in eager.parameters():
        weight *= 0.9
    clone = copy.deepcopy(ours)
    clone.load_state_dict(eager.state_dict())
    with torch.enable_grad():
        assert_close(clone.requires_grad_()(tokens).logits, eager(tokens).logits)
    clone.save_pretrained(tmp_path)
    assert_close(type(eager).from_pretrained(tmp_path)(tokens).logits, eager(tokens).logits)


@on(CPU)
def test_a_pruned_model_is_fused_twice(backend):
    eager = causal_model(num_hidden_layers=3)
    del eager.model.layers[1]
    tokens = prompts(backend, [5])["input_ids"]
    ours = fuse(fuse(copy.deepcopy(eager), cache_dtype=FP8))
    assert_close(ours(tokens).logits, eager(tokens, use_cache=False).logits)


@everywhere
def test_a_step_compiles_as_one_graph(backend):
    ours, eager = twins(backend)
    tokens = prompts(backend, [6])["input_ids"]
    cache = ours(tokens[:, :4])[CACHE]
    step = torch.compile(ours, fullgraph=True, backend="aot_eager")
    logits = [step(tokens[:, i, None], **{CACHE: cache}).logits for i in (4, 5)]
    assert_close(torch.cat(logits, 1), eager(tokens).logits[:, 4:])


@everywhere
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
@pytest.mark.parametrize("gain", [1e-4, 1e4])
def test_an_fp8_cache_suits_values_of_any_size(backend, kind, gain):
    eager = causal_model(kind, backend.device, initializer_range=0.05)
    for attention in (layer.self_attn for layer in eager.model.layers):
        for parameter in attention.v_proj.parameters():
            parameter *= gain
        attention.o_proj.weight /= gain
    tokens = prompts(backend, [12, 12])["input_ids"]
    ours = fuse(copy.deepcopy(eager), cache_dtype=FP8)(tokens)
    expected = eager(tokens).logits
    assert ours[CACHE].layers[0].store.layers[0].k.dtype == FP8
    assert (ours.logits - expected).norm() / expected.norm() < torch.finfo(FP8).eps / 2  # one rounding's worst


@on(CPU + GPU)
@pytest.mark.parametrize("lengths", [[20], [20, 17]], ids=["plain", "padded"])
def test_bfloat16_steps_are_as_accurate_as_eager(backend, lengths):
    exact, eager = (causal_model(device=backend.device, initializer_range=0.1) for _ in range(2))
    ours = fuse(copy.deepcopy(eager.bfloat16()), cuda_graph=backend.device == "cuda")
    tokens, real = prompts(backend, lengths).values()
    cache = ours(tokens[:, :4], real[:, :4])[CACHE]
    steps = [ours(tokens[:, i, None], real[:, : i + 1], None, cache).logits for i in range(4, 20)]
    expected, rounded = (model(tokens, real).logits[:, 4:] for model in (exact, eager))
    assert (torch.cat(steps, 1) - expected).norm() < 2 * (rounded - expected).norm()


@on(GPU[:1])
def test_a_graph_runs_the_layers_only_to_capture_them(backend, monkeypatch):
    ours, _ = twins(backend)
    calls, run = [], Step.run
    monkeypatch.setattr(Step, "run", lambda *arguments: calls.append(None) or run(*arguments))
    generate(ours, prompts(backend, [6, 2]), max_new_tokens=20)
    assert len(calls) == 3  # the prompt, a watched run and the capture


@on(GPU[:1])
def test_by_default_each_call_captures_once_into_the_same_memory(backend, monkeypatch):
    eager, inputs = causal_model(device=backend.device), prompts(backend, [6, 2])
    ours, expected = fuse(copy.deepcopy(eager)), generate(eager, inputs)
    calls, reserved, run = [], [], Step.run
    monkeypatch.setattr(Step, "run", lambda *arguments: calls.append(None) or run(*arguments))
    for _ in range(6):
        assert_alike(generate(ours, inputs), expected)
        reserved.append(torch.cuda.memory_reserved())
    assert (len(calls), reserved[-1]) == (3 + 5 * 2, reserved[2])


@on(GPU[:1])
def test_a_graph_outlives_other_graphs_and_the_workspaces_of_cublas(backend):
    eager = causal_model(device=backend.device, intermediate_size=8192)  # a product that cuBLAS splits
    ours, tokens = fuse(copy.deepcopy(eager), cuda_graph=True), prompts(backend, [12])["input_ids"]
    cache = transformers.StaticCache(ours.config, 12)
    ours(tokens[:, :8], None, None, cache)
    for index in range(8, 12):
        logits = ours(tokens[:, index, None], None, None, cache).logits
        assert_close(logits, eager(tokens[:, : index + 1]).logits[:, -1:])
        generate(ours, prompts(backend, [6]))
        torch._C._cuda_clearCublasWorkspaces()  # as Inductor does before a capture
        torch.cuda.empty_cache()


@on(GPU[:1])
def test_another_thread_samples_during_a_capture(backend, monkeypatch):
    ours, drawn, run = fuse(causal_model(device=backend.device)), [], Step.run

    def run_beside_a_draw(*arguments):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                drawn.append(pool.submit(torch.rand, 4, device=backend.device).result())
        return run(*arguments)

    monkeypatch.setattr(Step, "run", run_beside_a_draw)
    generate(ours, prompts(backend, [6]))
    drawn.append(torch.rand(4, device=backend.device))
    torch.manual_seed(2)  # as `generate` did
    assert [x.tolist() for x in drawn] == [torch.rand(4, device=backend.device).tolist() for _ in range(2)]


@on(GPU[:1])
def test_a_graph_in_the_garbage_does_not_spoil_a_capture(backend, monkeypatch):
    (ours, eager), inputs, run = twins(backend), prompts(backend, [6]), Step.run
    graphs = [torch.cuda.CUDAGraph()]
    with torch.cuda.graph(graphs[0]):
        torch.ones(1, device=backend.device)

    def run_after_littering(*arguments):
        if torch.cuda.is_current_stream_capturing():
            cycle = [graphs.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(20 * gc.get_threshold()[0])]  # enough to start a collection
        return run(*arguments)

    monkeypatch.setattr(Step, "run", run_after_littering)
    assert_alike(generate(ours, inputs), generate(eager, inputs))
    assert not graphs
    gc.collect()


@on(GPU[:1])
def test_a_failed_capture_leaves_torch_as_it_was(backend, monkeypatch):
    eager, inputs, run = causal_model(device=backend.device), prompts(backend, [6]), Step.run
    expected = generate(eager, inputs, do_sample=True)

    def run_and_wait(*arguments):
        torch.cuda.current_stream().synchronize()  # which is no op, so a rehearsal misses it
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Step, "run", run_and_wait)
        with pytest.warns(UserWarning, match="a capture of the fused model failed"):
            assert_alike(generate(fuse(copy.deepcopy(eager)), inputs, do_sample=True), expected)
    assert_alike(generate(fuse(copy.deepcopy(eager)), inputs, do_sample=True), expected)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, dtype=torch.uint8, device=backend.device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


@everywhere
def test_a_pretrained_model_gives_the_same_greedy_text(backend):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="eager")
    except OSError:
        pytest.skip(f"{name} is not on this machine, and could not be downloaded")
    texts = ["The part of the retina that sees most sharply is called the", "Once upon a"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(backend.device)
    expected = generate(model.to(backend.device), inputs, max_new_tokens=12).sequences
    fuse(model, cuda_graph=backend.device == "cuda")
    assert generate(model, inputs, max_new_tokens=12).sequences.tolist() == expected.tolist()


def _with_patched_attention():
    model = causal_model()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    return model


def _with_wrapped_projection():
    model = causal_model()
    attention = model.model.layers[1].self_attn
    attention.v_proj = torch.nn.Sequential(attention.v_proj, torch.nn.SiLU())
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: causal_model("bloom"), {}, "cannot fuse BloomForCausalLM: its layers compute their own attention"),
        (lambda: causal_model("diffllama"), {}, "makes 2 attention calls"),
        (lambda: causal_model("doge"), {}, "gets a mask that the model has built or edited itself"),
        (lambda: tiny_model("bert"), {}, "its BertSelfAttention is not causal"),
        (lambda: tiny_model("t5", d_ff=8), {}, "it has an encoder and a decoder"),
        (lambda: causal_model("deepseek_v3"), {"cache_dtype": FP8}, "its cache holds latents"),
        (lambda: causal_model("olmo2"), {"cache_dtype": FP8}, "do not come straight from an RMS norm"),
        (_with_patched_attention, {}, "its Qwen3Attention has a forward pass that has been replaced"),
        (_with_wrapped_projection, {"cache_dtype": FP8}, "the values of its Qwen3Attention do not come straight"),
        (lambda: causal_model(device="meta"), {}, "weights are on meta"),
        (lambda: torch.nn.Linear(1, 1), {}, "cannot fuse Linear"),
        (causal_model, {"cache_dtype": torch.int8}, "cache_dtype is torch.int8"),
        (causal_model, {"cuda_graph": True}, "the model is on cpu"),
        (causal_model, {"cuda_graph": "auto"}, "cuda_graph is 'auto'"),
    ],
)
def test_a_refused_model_is_left_as_it_was(build, options, message):
    model = build()

    def attributes():
        return [(set(vars(x)), dict(vars(getattr(x, "config", None) or x))) for x in model.modules()]

    before = attributes()
    with pytest.raises(ValueError, match=message):
        fuse(model, **options)
    assert attributes() == before


@on(CPU)
def test_bad_calls_are_refused_and_leave_the_cache(backend):
    ours, eager = twins(backend)
    tokens = prompts(backend, [3])["input_ids"]
    cache = ours(tokens)[CACHE]
    for keywords, message in [
        ({"output_attentions": True}, "output_attentions is True"),
        ({"is_causal": False}, "is_causal is False"),
        ({"cu_seq_lens_q": torch.tensor([0, 3])}, "cu_seq_lens_q"),
        ({"attention_mask": torch.ones(1, 3)}, r"attention_mask has shape \[1, 3\]"),
        ({"attention_mask": torch.ones(1, 1, 3, 6, dtype=torch.int8)}, "mask has dtype int8"),
        ({"position_ids": torch.tensor([[0]])}, r"position_ids has shape \[1, 1\]"),
        ({"input_ids": tokens.repeat(2, 1)}, "the batch has 2 sequences"),
        ({CACHE: eager(tokens)[CACHE]}, "not fused"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            ours(**{"input_ids": tokens, CACHE: cache} | keywords)
    with pytest.raises(ValueError, match="belongs to a fused model"):
        eager(tokens, **{CACHE: cache})
    assert_close(ours(tokens, **{CACHE: cache}).logits, eager(tokens.repeat(1, 2)).logits[:, 3:])

"""transformers' continuous batching on Foveal gives the tokens of eager attention, or raises in the caller's thread."""

import contextlib
import contextvars
import gc
import re
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveal
from backends import CPU, EMULATED, GPU, on
from foveal._runtime._releases import major_minor
from tiny_models import DECODERS, assert_close, tiny_model, transformers

adapter = pytest.importorskip("foveal.transformers")
batching = transformers.generation.continuous_batching

pytestmark = pytest.mark.skipif(major_minor(transformers.__version__) < (5, 27), reason="needs transformers 5.27")

_RANDOM = torch.randint(1, 97, (50,), generator=torch.Generator().manual_seed(0)).tolist()
# With 3 requests and 8 tokens to a step, prompts come in chunks beside decoding requests, and late ones find a prefix.
PROMPTS = [_RANDOM[:21], _RANDOM[21:22], _RANDOM[:13] + _RANDOM[22:25], _RANDOM[25:31], _RANDOM[:8], _RANDOM[31:]]
SETTINGS = {"page_size": 4, "num_blocks": 48, "max_batch_tokens": 8, "max_requests_per_batch": 3}
NEW_TOKENS = 6


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """A manager collects garbage as it stops, which takes longer than a tiny model's whole run."""
    gc.freeze()
    yield
    gc.unfreeze()


def model_of(kind, implementation="foveal", **settings):
    return tiny_model(kind, implementation, transformers.AutoModelForCausalLM, **settings)


def configs(sequences=1, **settings):
    sampling = {"do_sample": True, "top_k": 1, "num_return_sequences": sequences} if sequences > 1 else {}
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1, **sampling),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            **SETTINGS | settings, return_logprobs=True
        ),
    }


def generate_batch(model, prompts=PROMPTS, **settings):
    results = list(model.generate_batch(prompts, **configs(**settings)).values())
    assert [result.error for result in results] == [None] * len(prompts) * settings.get("sequences", 1)
    return results


def assert_as_eager(results, kind, prompts=PROMPTS, **settings):
    """Against one pass over each whole sequence, with no cache."""
    eager = model_of(kind, "eager", **settings)
    for prompt, result in zip(prompts, results, strict=True):
        logits = eager(torch.tensor([prompt + result.generated_tokens[:-1]]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
        assert len(result.generated_tokens) == NEW_TOKENS
        assert result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs), best.values)


def tokens_of(results):
    return [result.generated_tokens for result in results]


def spy(monkeypatch, owner, name, note):
    """Lists `note(result, *arguments)` for each call of a method."""
    notes, method = [], getattr(owner, name)

    def spying(self, *arguments):
        result = method(self, *arguments)
        notes.append(note(result, *arguments))
        return result

    monkeypatch.setattr(owner, name, spying)
    return notes


@on(CPU + GPU[:1])  # a GPU adds CUDA graphs and asynchronous batching
@pytest.mark.parametrize("kind", [*DECODERS, "diffllama"])
def test_tiny_models_generate_as_eager(backend, kind):
    """Among them are windows, softcap (Gemma 2), sinks (gpt-oss), MLA, and a v that changes after the cache."""
    assert_as_eager(generate_batch(model_of(kind).to(backend.device)), kind)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gemma2", {"layer_types": ["full_attention"] * 2}), ("gpt_oss", {"layer_types": ["full_attention"] * 2})],
    ids=["softcap", "sinks"],
)
def test_the_block_table_path_keeps_a_layers_scores(kind, settings, monkeypatch):
    tables = spy(monkeypatch, batching.PagedAttentionCache, "fill_block_table", lambda *_: True)
    assert_as_eager(generate_batch(model_of(kind, **settings)), kind, **settings)
    assert tables


@pytest.mark.parametrize("width", [None, 3, 0], ids=["table", "outgrown-table", "no-table"])
def test_shared_prefixes_and_chunks_are_read_in_place(width, monkeypatch):
    expected = tokens_of(generate_batch(model_of("llama", "sdpa")))
    cache, full = batching.PagedAttentionCache, batching.cache_allocators.FullAttentionCacheAllocator
    gathered = spy(monkeypatch, full, "update", lambda _, k, v, layer, read, write: len(read))
    shared = spy(monkeypatch, cache, "search_prefix_match", lambda tokens, *_: tokens)
    tables = spy(monkeypatch, cache, "fill_block_table", lambda *_: True)
    chunks = spy(monkeypatch, cache, "extend_read_and_write_indices", lambda _, __, past, new, *___: past and new > 1)

    results = generate_batch(model_of("llama"), max_blocks_per_request=width)
    assert tokens_of(results) == expected
    assert_as_eager(results, "llama")
    assert (any(gathered), any(shared), any(chunks), any(tables)) == (False, True, True, width != 0)


@pytest.mark.parametrize("width", [None, 0], ids=["table", "no-table"])
def test_many_requests_read_a_shared_run_once(width, monkeypatch):
    system, long_enough = (_RANDOM * 3)[:144], {"max_position_embeddings": 256}
    prompts = [system + _RANDOM[i : i + 1 + i % 5] for i in range(20)]
    # The first prompt fills the first step, so the others find its pages.
    settings = {"page_size": 16, "num_blocks": 256, "max_batch_tokens": 145, "max_requests_per_batch": 20}
    attend, members, plans = adapter._paged.attend, [], set()

    def attend_and_note(q, k, v, cache, options):
        if (prefixes := options.get("prefixes")) is not None:
            members.append(int((prefixes[:, 0, 1] == len(system)).sum()))
            plans.add(foveal.explain(q, k, v, cache, **options).splitlines()[1].partition(":")[0])
        return attend(q, k, v, cache, options)

    monkeypatch.setattr(adapter._paged, "attend", attend_and_note)
    results = generate_batch(model_of("llama", **long_enough), prompts, max_blocks_per_request=width, **settings)
    assert_as_eager(results, "llama", prompts, **long_enough)
    assert max(members) >= 16
    assert plans == {"prefixes"}


@pytest.mark.parametrize(
    "settings", [{"sequences": 2}, {"num_blocks": 9}, {"page_size": 5, "max_batch_tokens": 64}], ids=str
)
def test_forks_evictions_and_whole_prompts(settings):
    ours, sdpa = (generate_batch(model_of("llama", name), **settings) for name in ("foveal", "sdpa"))
    assert tokens_of(ours) == tokens_of(sdpa)


class Graph(TorchDispatchMode):
    """A CUDA graph for the CPU. A replay repeats the ops on the same memory, with the host's values of the capture."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} would wait for the device"
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.ops.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        Graph.replays += 1
        for op, args, kwargs, result in self.ops:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not new:
                    old.copy_(new)

    def reset(self):
        self.ops.clear()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_padded_steps_replay_as_graphs(kind, monkeypatch):
    runner = batching.model_runner
    monkeypatch.setattr(batching.initialization, "get_accelerator_graph_name", lambda: "cuda")
    monkeypatch.setattr(runner, "get_memory_pools", lambda: (None, None))
    monkeypatch.setattr(runner, "memory_pool_context", contextlib.nullcontext)
    monkeypatch.setattr(runner, "create_accelerator_graph", Graph)
    monkeypatch.setattr(Graph, "replays", 0)

    @contextlib.contextmanager
    def capture(graph, **_):
        """A real capture runs nothing, and a second write to a window's ring would change the step's result."""
        with graph:
            yield
        for tensor, before in kept:
            tensor.copy_(before)

    def keep_results(self, forward, stream, *arguments):
        def forward_and_keep(*arguments):
            forward(*arguments)
            if not kept:
                kept.extend((x, x.clone()) for x in (self.cache.cache_tensor, arguments[-1]))

        kept.clear()
        capture_graph(self, forward_and_keep, stream, *arguments)

    kept, capture_graph = [], runner.ModelRunner._capture_graph
    monkeypatch.setattr(runner.ModelRunner, "_capture_graph", keep_results)
    monkeypatch.setattr(runner, "accelerator_graph_capture_context", capture)

    assert_as_eager(generate_batch(model_of(kind), use_async_batching=False), kind)  # graphs are the default
    assert Graph.replays > 10


def test_a_chunk_may_see_more_keys_than_the_cache_holds(monkeypatch):
    """Padding caps the bound on a sequence's keys at the cache's size."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    settings = {"num_blocks": 2, "max_batch_tokens": 32, "varlen_compile_config": transformers.CompileConfig()}
    assert_as_eager(generate_batch(model_of("mistral"), **settings), "mistral")


@pytest.mark.slow
def test_decode_steps_compile():
    torch.compiler.reset()
    config = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    results = generate_batch(model_of("llama", num_hidden_layers=1), decode_compile_config=config)
    assert_as_eager(results, "llama", num_hidden_layers=1)


@pytest.mark.slow
@on(EMULATED[1:])
def test_the_gpu_kernels_take_transformers_pages(backend, monkeypatch):
    model = model_of("llama", head_dim=64, num_hidden_layers=1).bfloat16()
    with foveal.cross_check():  # raises on a call that differs from the reference
        context, run = contextvars.copy_context(), threading.Thread.run
        monkeypatch.setattr(threading.Thread, "run", lambda thread: context.copy().run(run, thread))
        results = generate_batch(model, PROMPTS[:2], page_size=16, max_batch_tokens=20)
    assert [len(result.generated_tokens) for result in results] == [NEW_TOKENS] * 2


@pytest.mark.slow
def test_a_pretrained_model_gives_sdpas_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} is not on this machine, and could not be downloaded")
    texts = [f"Here is a short lesson in geography. The capital of {x} is" for x in ("France", "Japan", "Peru")]
    prompts, tokens = tokenizer([*texts, "Once upon a"]).input_ids, {}
    for implementation in "foveal", "sdpa":
        model.set_attn_implementation(implementation)
        tokens[implementation] = tokens_of(generate_batch(model, prompts, max_batch_tokens=12))
    assert tokens["foveal"] == tokens["sdpa"]
    assert "Paris" in tokenizer.decode(tokens["foveal"][0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: model_of("llama").double(), "float64"),
        (lambda: model_of("llama", head_dim=640), "576"),
        (lambda: model_of("doge"), "a mask or a position bias of its own"),
        (lambda: model_of("stablelm"), "not every layer stores its keys"),
        (lambda: model_of("gpt_neox"), "keys that it did not store"),
        (lambda: model_of("opt", ffn_dim=8, word_embed_proj_dim=64), "paged cache has no get_seq_length"),
        (lambda: adapter.fuse(model_of("llama")), "fused"),
    ],
    ids=["dtype", "head-size", "own-mask", "drops-keywords", "other-cache", "asks-the-length", "fused"],
)
def test_a_model_is_refused_before_the_managers_thread_starts(build, message):
    model = build()
    with pytest.raises((ValueError, TypeError), match=message):
        model.init_continuous_batching(**configs())


def test_a_refusal_in_the_managers_thread_reaches_the_caller():
    def drop_out_in_steps(layer, _):
        layer.training = threading.current_thread() is not threading.main_thread()

    model = model_of("llama", attention_dropout=0.5)
    model.model.layers[1].self_attn.register_forward_pre_hook(drop_out_in_steps)
    with pytest.raises(ValueError, match="dropout"):
        model.generate_batch(PROMPTS, **configs())


def test_a_persistent_manager_serves_foveal_alone():
    model = model_of("llama")
    for _ in range(2):
        assert_as_eager(list(model.generate_batch(PROMPTS, **configs(), persistent_manager=True).values()), "llama")
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="manager was made for Foveal"):
        generate_batch(model)
    model.destroy_cached_continuous_batching_manager()
    assert_as_eager(generate_batch(model), "llama")


def test_a_running_manager_refuses_another_backend():
    model = model_of("llama")
    manager = model.init_continuous_batching(**configs())
    manager.warmup()
    model.set_attn_implementation("sdpa")
    manager.add_request(PROMPTS[0])
    manager.start()
    with pytest.raises(ValueError, match="manager was made for Foveal"):
        manager.stop()


def test_other_backends_keep_transformers_manager():
    assert type(model_of("llama", "sdpa").init_continuous_batching(**configs())) is batching.ContinuousBatchingManager


def test_an_earlier_release_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(adapter._batching.transformers, "__version__", "5.26.0")
    with pytest.raises(RuntimeError, match=re.escape("needs transformers 5.27 or later, and this is 5.26.0")):
        model_of("llama").generate_batch(PROMPTS, **configs())

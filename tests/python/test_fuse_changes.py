"""Whatever a user does to a model, before or after `fuse`, it gives the unfused model's logits or is refused."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from backends import CPU, GPU, on
from changes import CHANGES
from test_fuse import CACHE, FP8, SLIDING, Step, causal_model, everywhere, fuse, twins
from tiny_models import assert_close, prompts, transformers

pytestmark = pytest.mark.filterwarnings("ignore:the fused model runs without CUDA graphs")

REFUSED = {"new_forward-self_attn", "new_forward-model", "accelerate_hook", "own_backend", "not_causal"}
# One token needs no mask, but a prompt does.
ALSO_REFUSED = {"before": {"no_mask_by_a_hook"}, "after": {"no_mask_by_a_hook", "new_attention"}}
ALSO_REFUSED["midway"] = {"new_attention", "fewer_layers", "reversed_layers", "a_layer_twice"}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def steps(model, tokens, cache, start, end):
    return torch.cat([model(tokens[:, i, None], **{CACHE: cache}).logits for i in range(start, end)], 1)


def changed_logits(model, tokens, name, when, prepare):
    """Of the last 3 tokens. Midway, a cache and its graph have met the model before it changes."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if when == "before" and name:
            CHANGES[name](model, monkeypatch)
        prepare(model)
        cache = transformers.DynamicCache()
        if prepare is not unfused or when == "midway":
            model(tokens[:, :5], **{CACHE: cache})
            steps(model, tokens, cache, 5, 6)
        if when != "before" and name:
            CHANGES[name](model, monkeypatch)
        if when == "midway":
            return steps(model, tokens, cache, 6, 9)
        if prepare is unfused:
            return model(tokens, use_cache=False).logits[:, 6:]
        cache = transformers.DynamicCache()
        model(tokens[:, :6], **{CACHE: cache})
        return steps(model, tokens, cache, 6, 9)


def unfused(model):
    return model


@everywhere
@pytest.mark.sweep
@pytest.mark.parametrize("when", ["before", "after", "midway"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts_or_is_refused(backend, name, when):
    def fused(model):
        fuse(model, cuda_graph=backend.device == "cuda")

    tokens = prompts(backend, [9, 9])["input_ids"]

    def logits(name, prepare):
        return changed_logits(
            causal_model(device=backend.device, **copy.deepcopy(SLIDING)), tokens, name, when, prepare
        )

    # A wrapper around the fused decoder bypasses nothing.
    if name in REFUSED | ALSO_REFUSED[when] and (name != "new_forward-model" or when == "before"):
        with pytest.raises(ValueError, match=r"fuse|pass an empty cache"):
            logits(name, fused)
    else:
        expected = logits(name, unfused)
        assert_close(logits(name, fused), expected)
        assert when == "midway" or not torch.allclose(expected, logits(None, unfused), atol=1e-3)


@on(CPU)
def test_norms_that_the_layer_never_calls_are_not_applied(backend):
    ours, eager = twins(backend, "llama")
    attention, inputs = ours.model.layers[1].self_attn, prompts(backend, [6])
    attention.q_norm = attention.k_norm = type(ours.model.norm)(attention.head_dim)
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


@everywhere
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
@pytest.mark.parametrize("compiles", [False, True])
def test_fp8_scales_follow_the_weights(backend, kind, compiles):
    if compiles and backend.device == "cuda":
        pytest.skip("there the refusal is a device-side assertion, which ends the CUDA context")
    torch.compiler.reset()
    ours, eager = twins(backend, kind, FP8, initializer_range=0.05)
    tokens = prompts(backend, [12, 12])["input_ids"]
    cache = ours(tokens[:, :8])[CACHE]
    step = torch.compile(ours, fullgraph=True, backend="aot_eager", disable=not compiles)
    steps(step, tokens, cache, 8, 9)
    for attention in (model.model.layers[1].self_attn for model in (ours, eager)):
        attention.v_proj.weight.data *= 1e3
        attention.o_proj.weight.data /= 1e3
    with pytest.raises(RuntimeError if compiles else ValueError, match="scales have changed; pass an empty cache"):
        steps(step, tokens, cache, 9, 10)
    expected = eager(tokens).logits
    assert (ours(tokens).logits - expected).norm() / expected.norm() < torch.finfo(FP8).eps / 2


@on(CPU)
@pytest.mark.parametrize("name", ["hook-v_proj", "hook-k_norm", "pre_hook-input_layernorm", "hook-rotary_emb", "lora"])
def test_an_fp8_cache_refuses_what_its_weights_do_not_bound(backend, name, monkeypatch):
    ours, _ = twins(backend, cache_dtype=FP8)
    ours(**prompts(backend, [3]))
    CHANGES[name](ours, monkeypatch)
    with pytest.raises(ValueError, match="takes its scales from plain weights"):
        ours(**prompts(backend, [3]))


@everywhere
def test_a_model_may_change_its_dtype_but_a_cache_may_not(backend):
    ours, eager = twins(backend)
    tokens = prompts(backend, [6])["input_ids"]
    cache = ours(tokens[:, :4])[CACHE]
    steps(ours, tokens, cache, 4, 5)
    with pytest.raises(ValueError, match="pass an empty cache"):
        steps(ours.bfloat16(), tokens, cache, 5, 6)
    assert ours(tokens).logits.dtype == torch.bfloat16
    cache = ours.float()(tokens[:, :4])[CACHE]
    assert_close(steps(ours, tokens, cache, 4, 6), eager.bfloat16().float()(tokens).logits[:, 4:])


@everywhere
def test_a_norm_of_16_bits_is_read_anew_at_each_step(backend):
    ours, _ = twins(backend)
    tokens, results = prompts(backend, [6])["input_ids"], []
    for model in ours.bfloat16(), fuse(copy.deepcopy(ours)):
        cache = model(tokens[:, :4])[CACHE]
        steps(model, tokens, cache, 4, 5)
        stale = steps(model, tokens, copy.deepcopy(cache), 5, 6)
        model.model.layers[1].self_attn.q_norm.weight.data.neg_()
        results.append(steps(model, tokens, cache, 5, 6))
        assert not torch.allclose(results[-1], stale, atol=0.1)
    assert torch.equal(*results)


@everywhere
def test_lora_is_scaled_switched_off_and_merged(backend):
    peft = pytest.importorskip("peft")
    tokens, results = prompts(backend, [12])["input_ids"], []
    for model in twins(backend):
        torch.manual_seed(3)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)).eval()
        cache = model(tokens[:, :8])[CACHE]
        logits = [steps(model, tokens, cache, 8, 9)]
        model.get_base_model().model.layers[1].self_attn.k_proj.scaling["default"] = 3.0
        logits.append(steps(model, tokens, cache, 9, 10))
        with model.disable_adapter():
            logits.append(steps(model, tokens, cache, 10, 11))
        results.append([*logits, steps(model.merge_and_unload(), tokens, cache, 11, 12)])
    assert_close(*results)


@on(CPU)
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        *("window", "new_weight-q_norm", "frequencies_through_data", "scaling"),
        *("hook-q_norm", "patched_rope_function", "no_q_norm"),
    ],
)
def test_a_compiled_step_follows_a_change(backend, name, monkeypatch):
    torch.compiler.reset()
    tokens, results = prompts(backend, [7])["input_ids"], []
    for model, disable in zip(twins(backend, **copy.deepcopy(SLIDING)), (False, True), strict=True):
        cache, step = (
            transformers.DynamicCache(),
            torch.compile(model, fullgraph=True, backend="eager", disable=disable),
        )
        model(tokens[:, :6], **{CACHE: cache})
        step(tokens[:, 6:], **{CACHE: copy.deepcopy(cache)})
        CHANGES[name](model, monkeypatch)
        results.append(step(tokens[:, 6:], **{CACHE: cache}).logits)
        monkeypatch.undo()  # a global patch would reach the twin's prompt
    assert_close(*results)


@on(CPU)
@pytest.mark.parametrize("name", CHANGES)
def test_a_graph_is_dropped_unless_only_values_change(backend, name, monkeypatch):
    """A replay reads values where they lie, and the decoder's own hooks and the head run outside it."""
    from foveal.transformers._snapshot import Snapshot

    model = twins(backend, **copy.deepcopy(SLIDING))[0]
    snapshot = Snapshot([model.model], [model.config])
    model(**prompts(backend, [3]))
    assert snapshot.holds()
    CHANGES[name](model, monkeypatch)
    assert snapshot.holds() == ("in_place" in name or "through_data" in name or name == "new_head")


@on(GPU[:1])
def test_a_hook_runs_at_every_step_and_graphs_return_without_it(backend, monkeypatch):
    ours, _ = twins(backend)
    tokens = prompts(backend, [14])["input_ids"]
    cache, hooked, passes, run = ours(tokens[:, :8])[CACHE], [], [], Step.run
    monkeypatch.setattr(Step, "run", lambda *arguments: passes.append(None) or run(*arguments))
    hook = ours.model.layers[0].mlp.register_forward_hook(lambda *_: hooked.append(None))
    with pytest.warns(UserWarning, match="without CUDA graphs while its Qwen3MLP has a hook"):
        steps(ours, tokens, cache, 8, 11)
    hook.remove()
    steps(ours, tokens, cache, 11, 14)
    assert (len(hooked), len(passes)) == (3, 3 + 2)  # a watched run and the capture


@on(GPU[:1])
def test_the_replays_of_a_callers_graph_count(backend):
    eager = causal_model(device=backend.device)
    ours, tokens = fuse(copy.deepcopy(eager)), prompts(backend, [12])["input_ids"]
    cache, token = transformers.StaticCache(ours.config, 9), tokens[:, :1].clone()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        ours(tokens[:, :4], **{CACHE: cache})
        steps(ours, tokens, cache, 4, 5)
    with torch.cuda.graph(graph, stream=stream):
        ours(token, **{CACHE: cache})
    for index in range(5, 8):
        token.copy_(tokens[:, index, None])
        graph.replay()
    assert cache.get_seq_length() == 8
    assert_close(steps(ours, tokens, cache, 8, 12), eager(tokens).logits[:, 8:])


@on(GPU[:1])
def test_two_caches_step_on_two_streams_at_once(backend):
    ours, eager = twins(backend)
    texts = [prompts(backend, [40] * 4)["input_ids"] for _ in range(2)]
    sides = [(text, ours(text[:, :24])[CACHE], torch.cuda.Stream(), []) for text in texts]
    torch.cuda.synchronize()
    for index, (text, cache, stream, logits) in itertools.product(range(24, 40), sides):
        with torch.cuda.stream(stream):
            logits.append(steps(ours, text, cache, index, index + 1))
    torch.cuda.synchronize()
    for text, _, _, logits in sides:
        assert_close(torch.cat(logits, 1), eager(text).logits[:, 24:])


# The cache.


def held_bytes(cache):
    return sum(x.untyped_storage().nbytes() for layer in cache.layers[0].store.layers for x in (layer.k, layer.v))


class OutOfMemory(TorchDispatchMode):
    """Fails the allocation with this index, and with `for_good` all later ones."""

    def __init__(self, index, for_good):
        super().__init__()
        self.left, self.for_good = index, for_good

    def __torch_dispatch__(self, op, _, args=(), keywords=None):
        if any(result.alias_info is None and "Tensor" in str(result.type) for result in op._schema.returns):
            self.left -= 1
            if self.left == -1 or (self.left < 0 and self.for_good):
                raise torch.OutOfMemoryError
        return op(*args, **keywords or {})


@on(CPU)
@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["plain", "fp8"])
@pytest.mark.parametrize("call", ["first", "grows", "reorders", "selects"])
def test_a_failed_allocation_leaves_the_cache(backend, call, cache_dtype, for_good):
    ours, _ = twins(backend, cache_dtype=cache_dtype)
    tokens, swap = prompts(backend, [20, 20])["input_ids"], torch.tensor([1, 0])
    start = transformers.DynamicCache() if call == "first" else ours(tokens[:, :4])[CACHE]
    expected = ours(tokens[:, 4:6], **{CACHE: copy.deepcopy(start)}).logits
    for index in itertools.count():
        cache = copy.deepcopy(start)
        try:
            with OutOfMemory(index, for_good):
                if call in ("first", "grows"):
                    ours(tokens, **{CACHE: cache})
                else:
                    (cache.reorder_cache if call == "reorders" else cache.batch_select_indices)(swap)
            break
        except torch.OutOfMemoryError:
            assert cache.get_seq_length() == start.get_seq_length()
            assert cache.layers == [] if call == "first" else for_good or held_bytes(cache) == held_bytes(start)
            assert torch.equal(ours(tokens[:, 4:6], **{CACHE: cache}).logits, expected)
    assert index > 0


def through_torch_save(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@everywhere
@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["plain", "fp8"])
@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_saved_model_continues_a_saved_cache(backend, clone, cache_dtype):
    ours, _ = twins(backend, cache_dtype=cache_dtype)
    tokens = prompts(backend, [8, 8])["input_ids"]
    cache = ours(tokens[:, :5])[CACHE]
    steps(ours, tokens, cache, 5, 6)
    assert_close(steps(clone(ours), tokens, clone(cache), 6, 8), steps(ours, tokens, cache, 6, 8))


@everywhere
def test_a_pickle_holds_only_the_tokens(backend):
    ours, eager = twins(backend)
    tokens, cache = prompts(backend, [6])["input_ids"], transformers.StaticCache(ours.config, 1000)
    ours(tokens, **{CACHE: cache})
    for layer in cache.layers[0].store.layers:
        layer.k[:, 6:].view(torch.uint8).fill_(ord("S"))
    saved = pickle.dumps(cache)
    assert b"SSSS" not in saved
    assert len(saved) < 1.5 * len(pickle.dumps(eager(tokens)[CACHE]))


@on(CPU)
def test_a_cache_is_not_rebuilt_without_its_tokens(backend):
    cache = twins(backend)[0](**prompts(backend, [6]))[CACHE]
    with pytest.raises(ValueError, match=r"copy\.deepcopy"):
        transformers.DynamicCache(list(cache))


@on(CPU)
@pytest.mark.parametrize("length", [1, 16])
def test_a_cache_takes_at_most_twice_the_memory_of_its_tokens(backend, length):
    inputs = prompts(backend, [length] * 64)
    for call in (
        lambda model: model(**inputs),
        lambda model: model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True),
    ):
        ours, eager = (call(model)[CACHE] for model in twins(backend))
        assert held_bytes(ours) <= 2 * sum(layer.keys.nbytes + layer.values.nbytes for layer in eager.layers)

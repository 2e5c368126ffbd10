"""The logic of fuse's CUDA graphs, on the CPU. A list of recorded ops stands in for the graph: it too runs no Python of
the model, and keeps the addresses and the host's numbers of its capture.
"""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import foveal
from backends import CPU, on
from test_fuse import FP8, Step, assert_alike, causal_model, fuse, generate
from test_fuse_models import model_of, with_an_image
from tiny_models import assert_close, prompts, transformers

graph = pytest.importorskip("foveal.transformers._graph")
pytestmark = [on(CPU), pytest.mark.filterwarnings("error:the fused model runs without CUDA graphs")]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, _, args=(), keywords=None):
        self.ops.append((op, args, keywords or {}, op(*args, **keywords or {})))
        return self.ops[-1][3]

    def replay(self, outputs):
        fresh = {}
        for op, args, keywords, recorded in self.ops:
            args, keywords = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), (args, keywords))
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **keywords)), strict=True):
                if isinstance(old, torch.Tensor):
                    fresh[id(old)] = new
        for x in tree_leaves(outputs):
            if isinstance(x, torch.Tensor):
                x.copy_(fresh[id(x)])


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """A list with an entry for each replay, which names its capture."""
    replays = []

    def capture(step):
        with Recording() as recording:
            outputs = step()
        return lambda: replays.append(recording) or recording.replay(outputs), outputs

    monkeypatch.setattr(graph, "has_graphs", lambda _: True)
    monkeypatch.setattr(graph, "_on", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(graph, "capture", capture)
    with torch.no_grad():
        yield replays


@pytest.mark.parametrize(
    "kind", ["qwen3", "gemma4_text", "llama4_text", "gpt_oss", "deepseek_v3", "glm4", "gpt2", "afmoe", "lfm3"]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_capture_serves_every_step(backend, kind, mode, replays):
    eager, inputs = model_of(kind), prompts(backend, [14, 11])
    ours = fuse(copy.deepcopy(eager))
    with mode():
        assert_alike(generate(ours, inputs, max_new_tokens=9), generate(eager, inputs, max_new_tokens=9))
    assert (len(replays), len(set(replays))) == (8, 1)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_the_steps_of_a_vision_language_model(backend, kind, replays):
    eager, inputs = with_an_image(kind, "cpu")
    assert_alike(generate(fuse(copy.deepcopy(eager), cuda_graph=True), inputs), generate(eager, inputs))
    assert (len(replays), len(set(replays))) == (4, 1)


@pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["plain", "fp8"])
def test_positions_follow_the_cache_as_it_grows_and_wraps(backend, cache_dtype, replays):
    tokens, results = prompts(backend, [24])["input_ids"], []
    for cuda_graph in True, False:
        ours = fuse(causal_model("gemma2"), cache_dtype=cache_dtype, cuda_graph=cuda_graph)
        cache = ours(tokens[:, :6])[1]
        outputs = [ours.model(tokens[:, i, None], None, None, cache, output_hidden_states=True) for i in range(6, 24)]
        assert outputs[-1][1] is cache
        results.append([(x.last_hidden_state, x.hidden_states) for x in outputs])
    assert_close(*results)
    assert len(replays) == 18


def test_a_replay_runs_no_layer_and_no_rotary_module(backend, monkeypatch):
    calls, run = [], Step.run
    monkeypatch.setattr(Step, "run", lambda *arguments: calls.append(None) or run(*arguments))
    ours = fuse(causal_model())
    generate(ours, prompts(backend, [8]), max_new_tokens=6)
    assert len(calls) == 3  # the prompt, a watched run and the capture
    inputs = prompts(backend, [11])
    assert_alike(generate(ours, inputs, max_new_tokens=9), generate(causal_model(), inputs, max_new_tokens=9))
    assert len(calls) == 5  # another cache needs no watched run


@pytest.mark.parametrize(("cuda_graph", "count"), [(None, 3), (True, 5), (False, 0)])
def test_by_default_a_capture_waits_for_the_third_step(backend, cuda_graph, count, replays):
    ours, tokens = fuse(causal_model(), cuda_graph=cuda_graph), prompts(backend, [15])["input_ids"]
    cache = ours(tokens[:, :10])[1]
    logits = [ours(tokens[:, i, None], None, None, cache).logits for i in range(10, 15)]
    assert_close(torch.cat(logits, 1), causal_model()(tokens).logits[:, 10:])
    assert len(replays) == count


@pytest.mark.parametrize(
    ("context", "count"),
    [
        (lambda: foveal.use_backend("reference"), 0),
        (foveal.cross_check, 0),
        (lambda: FlopCounterMode(display=False), 0),
        (torch.overrides.BaseTorchFunctionMode, 0),
        (lambda: torch.device("cpu"), 4),
    ],
    ids=["reference", "cross-check", "dispatch-mode", "function-mode", "default-device"],
)
def test_by_default_no_replay_hides_an_op_from_an_observer(backend, context, count, replays):
    ours, inputs = fuse(causal_model()), prompts(backend, [6])
    with context():
        generate(ours, inputs)
    assert len(replays) == count


def test_by_default_a_step_keeps_the_gradient_of_any_weight(backend, replays):
    ours, tokens = fuse(causal_model().requires_grad_(False)), prompts(backend, [15])["input_ids"]
    ours.model.norm.requires_grad_()
    with torch.enable_grad():
        cache = ours(tokens[:, :10])[1]
        assert all(ours(tokens[:, i, None], None, None, cache).logits.requires_grad for i in range(10, 15))


def test_dropout_in_training_mode_is_not_replayed(backend, replays):
    ours = fuse(causal_model(), cuda_graph=True)
    ours.model.layers[0].mlp.act_fn = dropout = torch.nn.Dropout(0.5).eval()
    with torch.inference_mode():
        generate(ours, prompts(backend, [6]))
    assert len(replays) == 4
    dropout.train()
    with pytest.warns(UserWarning, match="draws random numbers"):
        generate(ours, prompts(backend, [6]))
    assert len(replays) == 4


def test_an_adapter_is_captured_and_a_change_to_it_is_noticed(backend, replays):
    peft = pytest.importorskip("peft")
    eager = peft.get_peft_model(causal_model(), peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    tokens, results = prompts(backend, [12])["input_ids"], []
    for model in fuse(copy.deepcopy(eager).eval(), cuda_graph=True), eager.eval():
        cache = model(tokens[:, :9])[1]
        logits = [model(tokens[:, 9:10], None, None, cache).logits]
        with model.disable_adapter():
            logits += [model(tokens[:, i, None], None, None, cache).logits for i in (10, 11)]
        results.append(logits)
    assert_close(*results)
    assert (len(replays), len(set(replays))) == (3, 2)


def _with_looped_experts():
    model = model_of("mixtral")
    model.set_experts_implementation("eager")
    return model


def _hooked():
    model = causal_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out / 2)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (_hooked, "its Qwen3MLP has a hook"),
        (_with_looped_experts, "which may wait for the device"),
        (lambda: model_of("qwen3_next"), "keep states of their own"),
        (lambda: model_of("llama"), "which may wait for the device"),  # dynamic RoPE
        (lambda: causal_model("opt", ffn_dim=16, word_embed_proj_dim=64), "needs the cache's length on the host"),
    ],
    ids=["hook", "experts", "linear-attention", "synchronisation", "host-length"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_that_no_graph_can_serve_runs_without_one(backend, build, reason, mode, replays):
    inputs, model = prompts(backend, [6, 3]), build()
    with pytest.warns(UserWarning, match=f"without CUDA graphs while .*{reason}"), mode():
        ours = generate(fuse(model, cuda_graph=True), inputs)
    assert_alike(ours, expected := generate(build(), inputs))
    assert_alike(generate(fuse(build()), inputs), expected)  # by default with no warning
    assert not replays


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "step",
    [
        lambda x: bool(x.sum() > 0),
        lambda x: torch.where(x > 0),
        lambda x: x.to("meta"),
        lambda x: x.new_ones(3, device="meta")[x.long()],
    ],
    ids=["branch", "where", "to", "host-index"],
)
def test_a_rehearsal_sees_a_wait_inside_another_op(backend, step, mode):
    with mode():
        assert "may wait for the device" in graph._obstacle_in(lambda: step(torch.ones(2)))


def test_a_failed_capture_warns_and_is_not_tried_again(backend, monkeypatch):
    def fail(step):
        attempts.append(step())
        raise graph.CaptureError("no such call is allowed")

    monkeypatch.setattr(graph, "capture", fail)
    ours, inputs, attempts = fuse(causal_model()), prompts(backend, [6, 3]), []
    expected = generate(causal_model(), inputs)
    with pytest.warns(UserWarning, match="a capture of the fused model failed.*no such call is allowed"):
        assert_alike(generate(ours, inputs), expected)
    assert_alike(generate(ours, inputs), expected)
    assert len(attempts) == 1


@pytest.mark.parametrize("kind", ["gemma2", "deepseek_v3", "afmoe"])
def test_a_caller_captures_a_step(backend, kind, monkeypatch):
    eager, tokens = model_of(kind), prompts(backend, [20])["input_ids"]
    ours, cache, token = (
        fuse(copy.deepcopy(eager)),
        transformers.StaticCache(eager.config, 20),
        tokens[:, 14:15].clone(),
    )
    ours(tokens[:, :14], None, None, cache)
    with monkeypatch.context() as patch, Recording() as recording:
        patch.setattr(transformers.utils.import_utils, "is_cuda_stream_capturing", lambda: True)
        logits = ours(token, None, None, cache).logits
    for index in range(15, 20):
        token.copy_(tokens[:, index, None])
        recording.replay(logits)
    assert cache.get_seq_length() == 20
    assert_close(logits, eager(tokens).logits[:, 19:])

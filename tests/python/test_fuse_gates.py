"""`fuse` gives the kernel a layer's output gate, but only where that is all that the layer does with the two."""

import copy

import pytest
import torch

from backends import CPU, EMULATED, GPU, on
from test_fuse import CACHE, assert_alike, causal_model, fuse, generate
from test_fuse_models import model_of, taken_over
from tiny_models import assert_close, prompts

step = pytest.importorskip("foveal.transformers._step")
qwen = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def _forward(self, hidden_states, attention_mask, **keywords):
    """Attention with no norm or RoPE. A function of the test's gets the result and the gate as [B, S, H, D]."""
    cache = keywords[self.cache_keyword]
    projections = self.q_proj, self.k_proj, self.v_proj
    q, k, v = (x(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in projections)
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)  # noqa: F821
    out, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling)
    gate = hidden_states.unflatten(-1, (-1, self.head_dim)) * 2
    return self.o_proj(self.combine(out, torch.sigmoid, gate, q).flatten(2)), None


def variant(monkeypatch, combine):
    """A model whose attention passes for transformers' own, as that of a future release would."""
    monkeypatch.setattr(qwen.Qwen3Attention, "forward", type(_forward)(_forward.__code__, vars(qwen)))
    monkeypatch.setattr(qwen.Qwen3Attention, "cache_keyword", CACHE, raising=False)
    monkeypatch.setattr(qwen.Qwen3Attention, "combine", combine, raising=False)
    model = causal_model()
    for layer in model.model.layers:
        layer.self_attn.between = torch.nn.Identity()
    return model


TAKEN = {
    "plain": lambda _, out, sigmoid, gate, q: out * sigmoid(gate),
    "reversed": lambda _, out, sigmoid, gate, q: sigmoid(gate) * out,
    "for each head": lambda _, out, sigmoid, gate, q: out * sigmoid(gate[..., 0]).unsqueeze(-1),
    "reshaped": lambda _, out, sigmoid, gate, q: (out.reshape(-1, 8) * sigmoid(gate.reshape(-1, 8))).view_as(gate),
}
# No probe's values would show the clamps.
LEFT = {
    "a method": lambda _, out, sigmoid, gate, q: out * gate.sigmoid(),
    "for each token": lambda _, out, sigmoid, gate, q: out * sigmoid(gate[:, :, :1]),
    "for half a head": lambda _, out, sigmoid, gate, q: (
        out.reshape(-1, 8) * sigmoid(gate.reshape(-1, 8)[:, :1])
    ).view_as(gate),
    "edited result": lambda _, out, sigmoid, gate, q: out.clamp(max=1e9) * sigmoid(gate),
    "edited sigmoid": lambda _, out, sigmoid, gate, q: out * sigmoid(gate).clamp(min=1e-30),
    "edited gate": lambda _, out, sigmoid, gate, q: (sigmoid(gate), gate.clamp_(max=1e9))[0] * out,
    "edited query": lambda _, out, sigmoid, gate, q: (q.clamp_(max=1e9), out * sigmoid(gate))[1],
    "result twice": lambda _, out, sigmoid, gate, q: out * sigmoid(gate) + out * sigmoid(-gate) / 2,
    "sigmoid twice": lambda _, out, sigmoid, gate, q: out * sigmoid(gate) + gate * sigmoid(gate),
    "a module between": lambda self, out, sigmoid, gate, q: self.between(out) * sigmoid(gate),
}


@on(CPU)
@pytest.mark.parametrize("name", TAKEN | LEFT)
def test_only_a_plain_product_is_taken_over(backend, name, monkeypatch):
    eager, inputs = variant(monkeypatch, (TAKEN | LEFT)[name]), prompts(backend, [6, 3])
    ours = fuse(copy.deepcopy(eager))
    assert taken_over(ours) == ["gate" if name in TAKEN else ""] * 2
    assert_alike(generate(ours, inputs), generate(eager, inputs))


@on(CPU)
def test_a_use_that_no_probe_saw_raises_and_leaves_the_cache(backend, monkeypatch):
    def combine(_, out, sigmoid, gate, q):
        return out * (sigmoid(gate) if q.shape[2] < 9 else gate)

    ours, tokens = fuse(variant(monkeypatch, combine)), prompts(backend, [13])["input_ids"]
    cache = ours(tokens[:, :4])[CACHE]
    with pytest.raises(TypeError, match="by something other than its gate"):
        ours(tokens[:, 4:], **{CACHE: cache})
    assert cache.get_seq_length() == 4


@on(CPU)
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm3"])
def test_hooks_see_the_gate_and_the_gated_result(backend, kind):
    eager, inputs = model_of(kind), prompts(backend, [7, 4])
    ours = fuse(copy.deepcopy(eager))
    for model in ours, eager:
        layer = model.model.layers[1].self_attn
        getattr(layer, "g_proj", layer.q_proj).register_forward_hook(lambda _, __, out: out - 1)
        layer.o_proj.register_forward_pre_hook(lambda _, args: args[0].tanh())
    assert_alike(generate(ours, inputs), generate(eager, inputs))
    assert taken_over(ours)[-1].endswith("gate")


@on(CPU)
def test_a_compiled_model_gives_the_kernel_its_gates_at_any_length(backend):
    torch.compiler.reset()
    eager, graphs = model_of("afmoe"), []
    ours = torch.compile(
        fuse(copy.deepcopy(eager)), fullgraph=True, dynamic=True, backend=lambda x, _: graphs.append(x) or x
    )
    for length in 7, 10:
        tokens = prompts(backend, [length] * 2)["input_ids"]
        assert_close(ours(tokens, use_cache=False).logits, eager(tokens).logits)
    assert len(graphs) == 1
    assert "sigmoid" not in graphs[0].code


@on(CPU)
def test_under_autocast_a_wider_gate_gives_a_wider_product(backend, monkeypatch):
    eager, inputs, seen = variant(monkeypatch, TAKEN["plain"]), prompts(backend, [6]), []
    for model in fuse(copy.deepcopy(eager)), eager:
        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        with torch.autocast("cpu", torch.bfloat16):
            model(**inputs)
    assert seen[0].dtype == seen[1].dtype == torch.float32
    assert (seen[0] - seen[1]).norm() < 4 * torch.finfo(torch.bfloat16).eps * seen[1].norm()


@on(CPU + GPU + EMULATED[1:])
@pytest.mark.parametrize("kind", ["afmoe", "lfm3"])
def test_bfloat16_is_as_accurate_as_eager(backend, kind, monkeypatch):
    gates, attend = [], step.attend
    monkeypatch.setattr(step, "attend", lambda *given: gates.append(given[-1]["gate"]) or attend(*given))
    exact, eager = (model_of(kind, backend.device) for _ in range(2))
    ours, tokens = fuse(copy.deepcopy(eager.bfloat16())), prompts(backend, [22] * 2)["input_ids"]
    first = ours(tokens[:, :20])
    logits = [first.logits, *(ours(tokens[:, i, None], None, None, first[CACHE]).logits for i in (20, 21))]
    expected, rounded = (model(tokens).logits for model in (exact, eager))
    assert (torch.cat(logits, 1) - expected).norm() < 2 * (rounded - expected).norm()
    assert [x.dtype for x in gates] == [torch.bfloat16] * 6

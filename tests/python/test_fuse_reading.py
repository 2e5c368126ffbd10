"""`fuse` reads a layer from what it does: a step stays in the layer, or the model is refused, unless that is safe."""

import copy
import sys

import pytest
import torch

from backends import CPU, on
from test_fuse import CACHE, assert_alike, causal_model, fuse, generate, twins
from test_fuse_models import taken_over
from tiny_models import assert_close, prompts, transformers

unfuse = pytest.importorskip("foveal.transformers").unfuse
qwen = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def _forward(self, hidden_states, position_embeddings, attention_mask, **keywords):
    """Qwen 3's attention, with a function of the test's at each stage."""
    cache = keywords.pop(self.cache_keyword)
    q, k, v = (x(hidden_states).unflatten(-1, (-1, self.head_dim)) for x in (self.q_proj, self.k_proj, self.v_proj))
    q, k, v = (x.transpose(1, 2) for x in (self.stage("norm", self.q_norm(q)), self.k_norm(k), v))
    q, k = apply_rotary_pos_emb(q, k, *position_embeddings)  # noqa: F821
    q, extra = self.stage("rope", q), self.stage("beside", q)
    if cache is not None:
        k, v = cache.update(k, v, self.layer_idx)
    k = self.stage("cache", k)
    scale = self.stage("scale", k)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)  # noqa: F821
    out, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling if scale is k else scale)
    return self.o_proj((out + extra.transpose(1, 2) if extra.shape[-1] == 1 else out).flatten(2)), None


def variant(monkeypatch, **stages):
    """A model whose attention passes for transformers' own, as that of a future release would."""
    monkeypatch.setattr(qwen.Qwen3Attention, "forward", type(_forward)(_forward.__code__, vars(qwen)))
    monkeypatch.setattr(qwen.Qwen3Attention, "cache_keyword", CACHE, raising=False)
    monkeypatch.setattr(qwen.Qwen3Attention, "stage", lambda _, name, x: stages.get(name, lambda x: x)(x), False)
    return causal_model()


@on(CPU)
@pytest.mark.parametrize(
    ("stages", "steps"),
    [
        ({}, "norm rope"),
        ({"norm": lambda q: q.clamp(max=1e9)}, "rope"),  # no probe's values would show these
        ({"rope": lambda q: q.clamp(max=1e9)}, ""),
        ({"rope": lambda q: q.mul_(1.0)}, ""),
        ({"beside": lambda q: q.sum(-1, keepdim=True)}, ""),
    ],
    ids=["plain", "after-norm", "after-rope", "in-place", "second-use"],
)
def test_only_the_last_steps_of_q_and_k_are_taken_over(backend, stages, steps, monkeypatch):
    eager, inputs = variant(monkeypatch, **stages), prompts(backend, [6, 3])
    ours = fuse(copy.deepcopy(eager))
    assert taken_over(ours) == [steps] * 2
    assert_alike(generate(ours, inputs), generate(eager, inputs))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"cache": lambda k: k * 1.0}, "changes its keys or values between the cache and attention"),
        ({"scale": lambda k: 1 / k.shape[2]}, "uses its cached keys or values outside its attention call"),
    ],
    ids=["edited", "measured"],
)
def test_a_layer_that_needs_its_cached_keys_is_refused(stages, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        fuse(variant(monkeypatch, **stages))


def _with_a_softcap(module, query, key, value, attention_mask, scaling, **_):
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    scores = 50 * (query @ key.mT * scaling / 50).tanh() + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


@pytest.mark.parametrize(
    ("is_stock", "message"), [(True, "something other than Foveal"), (False, "not transformers' own")]
)
def test_eager_attention_must_be_what_its_keywords_say(is_stock, message, monkeypatch):
    scope = vars(qwen if is_stock else sys.modules[__name__])
    monkeypatch.setattr(qwen, "eager_attention_forward", type(_forward)(_with_a_softcap.__code__, scope))
    with pytest.raises(ValueError, match=message):
        fuse(causal_model())


@on(CPU)
def test_a_norm_is_recognised_whatever_its_weights_are(backend):
    """Gemma's start as zeros, at which 1 + weight is no weight at all."""
    eager, inputs = causal_model("gemma3_text"), prompts(backend, [6])
    ours = copy.deepcopy(eager)
    for weight in ours.parameters():
        weight.zero_()
    fuse(ours).load_state_dict(eager.state_dict())
    assert_close(ours(**inputs).logits, eager(**inputs).logits)
    assert taken_over(ours) == ["norm rope"] * 2


@on(CPU)
def test_a_hook_sees_the_callers_calls_and_no_probe(backend):
    inputs, seen = prompts(backend, [6]), []
    for prepare in fuse, lambda model: model:
        model, outputs = causal_model(), []
        hook = model.model.layers[1].self_attn.k_norm.register_forward_hook(lambda *x, to=outputs: to.append(x[2]))
        state = torch.get_rng_state()
        prepare(model)
        assert torch.equal(state, torch.get_rng_state())
        generate(model, inputs)
        seen.append(outputs)
        if prepare is fuse:
            assert taken_over(model) == ["norm rope", "rope"]
            hook.remove()
            model(**inputs)
            assert taken_over(model) == ["norm rope"] * 2
    assert_close(*seen)


@on(CPU)
def test_the_backend_that_the_user_chose_returns(backend):
    ours, eager = twins(backend)
    sibling = type(eager)(ours.config).eval()  # it shares the fused model's config
    sibling.load_state_dict(eager.state_dict())
    inputs = prompts(backend, [6, 3])
    expected = generate(eager, inputs)
    assert_alike(generate(sibling, inputs), expected)
    ours.set_attn_implementation("sdpa")
    assert_alike(generate(ours, inputs), expected)
    assert unfuse(ours).config._attn_implementation == "sdpa"


@on(CPU)
def test_a_switch_to_a_backend_of_ones_own_is_refused(backend, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "capped", _with_a_softcap)
    ours = fuse(causal_model())
    ours.set_attn_implementation("capped")
    with pytest.raises(ValueError, match="its attn_implementation is 'capped'"):
        ours(**prompts(backend, [3]))


@on(CPU)
def test_a_change_outside_attention_needs_no_probe(backend):
    ours = fuse(causal_model("mixtral", num_local_experts=2))
    plan = ours.model._foveal_fusion.state.plan
    ours.set_experts_implementation("batched_mm")
    ours.model.layers[0].mlp.note = 1
    ours(**prompts(backend, [3]))
    assert ours.model._foveal_fusion.state.plan is plan


@on(CPU)
def test_what_a_probe_cannot_see_is_refused_when_it_comes(backend):
    ours, tokens = fuse(causal_model()), prompts(backend, [4])["input_ids"]
    cache, layer = ours(tokens)[CACHE], ours.model.layers[1]
    layer.forward = lambda hidden_states, **_: hidden_states
    with pytest.raises(ValueError, match="does not use its cache and attention as it did"):
        ours(tokens, **{CACHE: cache})
    assert cache.get_seq_length() == 4
    with pytest.raises(ValueError, match="takes a DynamicCache or a StaticCache"):
        ours(tokens, **{CACHE: transformers.EncoderDecoderCache(cache, transformers.DynamicCache())})

"""After `unfuse` a model is its eager twin again."""

import copy
import pickle

import pytest
import torch

from backends import CPU, on
from test_fuse import CACHE, FP8, causal_model, everywhere, fuse, generate, twins
from tiny_models import prompts

unfuse = pytest.importorskip("foveal.transformers").unfuse


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_same(ours, eager, inputs):
    """Bit for bit, which a fused model is not. It also refuses `output_attentions`."""
    assert torch.equal(*(torch.stack(generate(model, inputs).logits) for model in (ours, eager)))
    assert torch.equal(*(model(**inputs, output_attentions=True).attentions[1] for model in (ours, eager)))


@everywhere
@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_nothing_of_fuse_is_left(backend, clone):
    ours, eager = twins(backend)
    inputs = prompts(backend, [5, 3])
    cache = fuse(ours, cache_dtype=FP8)(**inputs)[CACHE]
    ours = clone(ours)
    assert unfuse(ours) is ours
    for module, twin in zip(ours.modules(), eager.modules(), strict=True):
        assert vars(module).keys() == vars(twin).keys()
    assert_same(ours, eager, inputs)
    with pytest.raises(ValueError, match="belongs to a fused model"):
        ours(inputs["input_ids"], **{CACHE: cache})


@on(CPU)
@pytest.mark.parametrize("path", ["", "model", "model.layers.1.self_attn"])
def test_a_wrapper_that_was_added_after_fuse_stays(backend, path):
    models = twins(backend)
    for module in (model.get_submodule(path) for model in models):
        module.forward = torch.no_grad()(module.forward)
    wrapper = models[0].get_submodule(path).forward
    assert_same(unfuse(models[0]), models[1], prompts(backend, [5, 3]))
    assert models[0].get_submodule(path).forward is wrapper


def test_a_wrapper_that_was_added_before_fuse_returns():
    model = causal_model()
    model.forward = wrapper = torch.no_grad()(model.forward)
    assert unfuse(fuse(fuse(model))).forward is wrapper


@on(CPU)
@pytest.mark.parametrize("part", [lambda model: model.model, torch.nn.Sequential], ids=["decoder", "container"])
def test_it_takes_the_decoder_or_a_module_around_the_model(backend, part):
    ours, eager = twins(backend)
    unfuse(part(ours))
    assert_same(ours, eager, prompts(backend, [5, 3]))


@on(CPU)
def test_a_model_is_fused_again(backend):
    ours, eager = twins(backend)
    inputs = prompts(backend, [5, 3])
    expected = ours(**inputs).logits
    assert torch.equal(fuse(unfuse(ours))(**inputs).logits, expected)
    assert torch.equal(fuse(unfuse(eager))(**inputs).logits, expected)


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model is a str"):
        unfuse("Qwen/Qwen3-0.6B")

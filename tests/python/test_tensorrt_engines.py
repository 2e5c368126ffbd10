"""Real engines, built by Torch-TensorRT. These need it, TensorRT, a GPU and Foveal's plugin library."""

import runpy

import pytest
import torch

pytest.importorskip("torch_tensorrt")  # it imports tensorrt, a name that this repository's own folders would answer to

import torch_tensorrt

from backends import Backend
from conformance.test_sdpa_classes import CLASSES
from foveal.tensorrt import _plugins, register, rewrite, xqa_attn
from test_tensorrt_converters import EXAMPLE, sdpa_case
from test_tensorrt_model import CAPACITY, causal_model, random_tokens
from test_tensorrt_op import MODES, arguments, assert_right
from tiny_models import Function

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.fixture(autouse=True)
def layers(monkeypatch):
    """The plugins that were added to networks, since Torch-TensorRT's own layers would give right results too."""
    added, add_layer = [], _plugins.add_layer

    def record(network, plugin_name, *rest):
        added.append(plugin_name)
        return add_layer(network, plugin_name, *rest)

    monkeypatch.setattr(_plugins, "add_layer", record)
    register()
    with torch.no_grad():
        yield added


def build(program):
    settings = {"min_block_size": 1, "pass_through_build_failures": True, "attn_bias_is_causal": False}
    return torch_tensorrt.dynamo.compile(program, arg_inputs=program.example_inputs[0], **settings)


def run(function, *inputs):
    return build(torch.export.export(Function(function), inputs))(*inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", CLASSES.values(), ids=CLASSES)
def test_each_class_of_sdpa(layers, call, dtype):
    function, inputs, expected = sdpa_case(call, dtype, "cuda")
    out = run(lambda q, k, v, mask=None: function(q, k, v, mask), *(x for x in inputs if x is not None))
    assert layers == ["FovealAttention"]
    torch.testing.assert_close(out.double(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_of_xqa_attn(layers, mode):
    given = arguments(Backend("auto", "cuda"), mode)
    tensors, sizes = list(given.values())[:5], list(given.values())[5:]
    results = run(lambda *tensors: xqa_attn(*tensors, *sizes), *tensors)
    assert layers == ["FovealCachedAttention"]
    assert_right(given, mode, *results)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_saved_engine_gives_the_logits_of_eager(layers, kind, tmp_path):
    model, prompt = causal_model(kind).cuda(), random_tokens("cuda", 2, CAPACITY)
    exact = model(prompt).logits
    plain_error = (model.half()(prompt).logits - exact).norm()
    decoder = rewrite(model, capacity=CAPACITY)
    program = runpy.run_path(str(EXAMPLE))["export"](decoder, 2)
    torch_tensorrt.save(build(program), path := str(tmp_path / "model.ep"), retrace=False)
    assert layers == ["FovealCachedAttention"] * 2

    step, caches = torch.export.load(path).module(), decoder.new_caches(2)
    lengths, ours = prompt.new_zeros(2, dtype=torch.int32), []
    for chunk in prompt.split([9, 1, 1, 5], 1):
        logits, caches = step(chunk.contiguous(), lengths, caches)
        lengths = lengths + chunk.shape[1]
        ours.append(logits)
    assert (torch.cat(ours, 1) - exact).norm() <= 2 * plain_error + torch.finfo(torch.float16).eps * exact.norm()

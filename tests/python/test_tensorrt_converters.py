"""The converters, against a network that hands what they record to the plugins' logic."""

import logging
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import foveal
from backends import Backend
from conformance.test_sdpa_classes import CLASSES, expected_of, mask_of
from foveal.tensorrt import _plugins, register, xqa_attn
from recording_tensorrt import TorchTensorRT
from test_tensorrt_op import MODES, UNUSUAL, arguments, assert_right

aten = torch.ops.aten
sdpa = aten.scaled_dot_product_attention.default
flash = aten._scaled_dot_product_flash_attention.default
efficient = aten._scaled_dot_product_efficient_attention.default
cudnn = aten._scaled_dot_product_cudnn_attention.default

HOST = Backend("cpu", "cpu")
EXAMPLE = Path(__file__).parents[2] / "examples" / "tensorrt_generate.py"


@pytest.fixture
def trt(monkeypatch):
    stand_in = TorchTensorRT(monkeypatch)
    register()
    return stand_in


def traced(function, *inputs):
    """With the attention ops whole, as Torch-TensorRT's lowering leaves them."""
    return make_fx(function, tracing_mode="fake", pre_dispatch=True)(*inputs)


def sdpa_case(call, dtype, device="cpu"):
    """A function that calls the class's op, its inputs, and the right result."""
    shapes = (call.heads[0], call.q_len), (call.heads[1], call.kv_len), (call.heads[1], call.kv_len)
    inputs = [torch.randn(call.batch, *shape, call.dim).to(device, dtype) for shape in shapes]
    inputs.append(mask_of(call, dtype).to(device) if call.mask else None)

    def function(q, k, v, mask):
        if call.operator == "standard":
            return sdpa(q, k, v, mask, 0.0, call.causal, scale=call.scale, enable_gqa=call.heads[0] != call.heads[1])
        if call.operator == "flash":
            return flash(q, k, v, 0.0, call.causal, scale=call.scale)[0]
        op = efficient if call.operator == "efficient" else cudnn
        return op(q, k, v, mask, False, 0.0, call.causal, scale=call.scale)[0]

    return function, inputs, expected_of(call, *inputs)[0]


def assert_converted(trt, call, dtype):
    function, inputs, expected = sdpa_case(call, dtype)
    engine = trt.engine(traced(function, *inputs))
    out = engine(*inputs)
    assert len(engine.network.layers) == 1
    assert out.dtype == dtype
    tolerance = 1e-4 if dtype == torch.float32 else 0.01
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("call", CLASSES.values(), ids=CLASSES)
def test_each_class_of_sdpa_becomes_one_layer(trt, call):
    assert_converted(trt, call, torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["bool-cross", "float", "flash-causal-unequal", "efficient-bias-causal"])
def test_the_other_dtypes_convert_too(trt, name, dtype):
    assert_converted(trt, CLASSES[name], dtype)


@pytest.mark.parametrize("operator", ["efficient", "cudnn"])
def test_a_bias_combines_with_top_left_causality(trt, operator):
    assert_converted(trt, replace(CLASSES["efficient-bias"], operator=operator, causal=True), torch.float16)


def test_a_padding_mask_on_a_square_efficient_call_holds(trt):
    assert_converted(trt, replace(CLASSES["efficient-bias"], kv_len=128, mask_axes="bk"), torch.float16)


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([True, False, True, True, False]))

    def forward(self, q, k, v):
        return sdpa(q, k, v, self.mask[None], scale=0.0 if q.shape[3] == 1 else 0.3, enable_gqa=True)


@pytest.mark.parametrize("dim", [1, 16], ids=["scale-0", "scale-0.3"])
def test_a_dynamic_program_with_a_constant_mask_and_its_own_v_size(trt, dim):
    def inputs(batch, tokens):
        return torch.randn(batch, 4, tokens, dim), torch.randn(batch, 2, 5, dim), torch.randn(batch, 2, 5, 24)

    batch = {0: Dim("batch")}
    program = torch.export.export(Masked(), inputs(2, 3), dynamic_shapes=(batch | {2: Dim("tokens")}, batch, batch))
    engine = trt.compile(program)
    for given in inputs(1, 1), inputs(3, 7):
        torch.testing.assert_close(engine(*given), Masked()(*given))
        assert len(engine.network.layers) == 1


@pytest.mark.parametrize(("precision", "number"), [("8bit", 1), ("fp8", 2)])
def test_the_last_precision_reaches_the_plugin(trt, precision, number):
    function, inputs, _ = sdpa_case(CLASSES["flash-plain"], torch.bfloat16)
    register(precision=precision)
    engine = trt.engine(traced(function, *inputs))
    expected = foveal.attention(*(x.transpose(1, 2) for x in inputs[:3]), precision=precision).transpose(1, 2)
    torch.testing.assert_close(engine(*inputs), expected)
    assert engine.network.layers[0].plugin.fields["precision"] == number

    register()
    engine = trt.engine(traced(function, *inputs))
    engine(*inputs)
    assert "precision" not in engine.network.layers[0].plugin.fields


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: sdpa(x, x, x, None, 0.5), "dropout_p is 0.5"),
        (lambda x: flash(x, x, x)[:2], "a result other than the output"),
        (lambda x: efficient(x, x, x, None, True)[1], "a result other than the output"),
        (lambda x: sdpa(x[0], x[0], x[0]), "query has 3 axes"),
        (lambda x: sdpa(*[x.double()] * 3), "query has dtype torch.float64"),
        (lambda x: sdpa(x, x[:1], x[:1]), "may broadcast"),
        (lambda x: sdpa(x, x, x[:, :1]), "may broadcast"),
        (lambda x: sdpa(x[:, :1], x, x), "1 query heads are not a multiple of its 4"),
        (lambda x: sdpa(x, x, x.repeat(1, 1, 1, 40)), "640 channels"),
    ],
)
def test_a_node_that_the_plugin_cannot_take_is_left_with_a_reason(trt, caplog, function, reason):
    with caplog.at_level(logging.INFO, "foveal.tensorrt"):
        assert not trt.engine(traced(function, torch.randn(2, 4, 8, 16))).converters
    assert reason in caplog.text


def test_dynamic_heads_are_left(trt, caplog):
    module = make_fx(lambda x: sdpa(x, x, x), tracing_mode="symbolic", pre_dispatch=True)(torch.randn(2, 4, 8, 16))
    with caplog.at_level(logging.INFO, "foveal.tensorrt"):
        assert not trt.engine(module).converters
    assert "heads is dynamic" in caplog.text


def xqa_engine(trt, given):
    tensors, sizes = list(given.values())[:5], list(given.values())[5:]
    engine = trt.engine(traced(lambda *tensors: xqa_attn.default(*tensors, *sizes), *tensors))
    return engine, engine(*tensors)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("settings", "index_dtype"), [({}, torch.int32), (UNUSUAL, torch.int64)], ids=["usual", "unusual"]
)
def test_each_mode_of_xqa_attn_gives_the_whole_cache(trt, mode, settings, index_dtype):
    given = arguments(HOST, mode, **settings)
    given |= {name: given[name].to(index_dtype) for name in ("ctx_len", "kv_cache_start_idx")}
    engine, results = xqa_engine(trt, given)
    assert len(engine.network.layers) == 1
    assert_right(given, mode, *results)


def test_xqa_attn_in_float32_stays_in_torch(trt):
    given = arguments(HOST, "decode", torch.float32)
    engine, results = xqa_engine(trt, given)
    assert not engine.network.layers
    assert_right(given, "decode", *results)


def test_the_example_generates_alike_with_the_plugin_and_without(monkeypatch):
    from test_tensorrt_model import causal_model, random_tokens

    trt, model, prompts = TorchTensorRT(monkeypatch), causal_model().half(), random_tokens("cpu", 2, 5)
    results = runpy.run_path(str(EXAMPLE))["race"](model, prompts, 4, rounds=1)
    expected = model.generate(prompts, max_new_tokens=4)[:, 5:].tolist()
    assert {name: tokens for name, (tokens, _) in results.items()} == {"default": expected, "foveal": expected}
    assert [len(engine.network.layers) for engine in trt.engines] == [0, 2]


def test_register_says_what_is_wrong(trt, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="precision is 'int4'"):
        register(precision="int4")
    del trt.creators["FovealAttention", "1", ""]
    with pytest.raises(RuntimeError, match="another library has registered AttentionPlugin"):
        register()
    trt.creators.clear()
    monkeypatch.setattr(_plugins, "_LIBRARY", tmp_path / "absent.so")
    with pytest.raises(RuntimeError, match="FOVEAL_TENSORRT_INCLUDE_DIR"):
        register()
    trt.__version__ = "2.10.0"
    with pytest.raises(RuntimeError, match=r"2\.11 or later"):
        register()

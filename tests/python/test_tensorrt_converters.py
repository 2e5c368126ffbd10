"""The converters, against a network that hands what they record to the plugins' logic."""

import logging
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import foveal
from backends import Backend
from conformance.test_sdpa_classes import CLASSES, expected_of, mask_of
from foveal._tools.check import engines
from foveal.tensorrt import _plugins, cached_attention, register, rewrite, xqa_attn
from recording_tensorrt import Builder, TorchTensorRT
from test_tensorrt_op import MODES, UNUSUAL, arguments, assert_right, paged_arguments
from tiny_models import Function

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


@pytest.mark.parametrize(("precision", "number"), [("8bit", 1), ("fp8", 2), ("int8", 3)])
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


def test_attention_that_is_quantised_for_tensorrt_is_left(trt, caplog):
    module = traced(lambda x: sdpa(x, x, x), torch.randn(2, 4, 8, 16))
    module.graph.find_nodes(op="call_function", target=sdpa)[0].meta["_fp8_softmax_scale"] = 1 / 448
    with caplog.at_level(logging.INFO, "foveal.tensorrt"):
        assert not trt.engine(module).converters
    assert "ModelOpt" in caplog.text


def test_the_engine_cache_tells_precisions_apart(trt):
    keys = []
    for precision in None, "8bit", None:
        register(precision=precision)
        keys.append(trt.engine_cache().get_hash(None, None, None))
    assert keys[0] == keys[2]
    assert len({"key", *keys}) == 3


def test_dynamic_heads_are_left(trt, caplog):
    module = make_fx(lambda x: sdpa(x, x, x), tracing_mode="symbolic", pre_dispatch=True)(torch.randn(2, 4, 8, 16))
    with caplog.at_level(logging.INFO, "foveal.tensorrt"):
        assert not trt.engine(module).converters
    assert "heads is dynamic" in caplog.text


def xqa_engine(trt, given):
    tensors, sizes = list(given.values())[:5], list(given.values())[5:]
    engine = trt.engine(traced(lambda *tensors: xqa_attn(*tensors, *sizes), *tensors))
    return engine, engine(*tensors)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("settings", "index_dtype"), [({}, torch.int32), (UNUSUAL, torch.int64)], ids=["usual", "unusual"]
)
def test_each_mode_of_xqa_attn_gives_the_whole_cache(trt, mode, settings, index_dtype):
    given = arguments(HOST, mode, **settings)
    given |= {name: given[name].to(index_dtype) for name in ("ctx_len", "kv_cache_start_idx")}
    before = given["kv"].clone()
    engine, results = xqa_engine(trt, given)
    assert [layer.plugin.kind for layer in engine.network.layers] == ["FovealCachedAttention"]
    torch.testing.assert_close(given["kv"], before, rtol=0, atol=0, equal_nan=True)
    assert_right(given, mode, *results)


def cached_engine(trt, given, function=cached_attention, **options):
    names = list(given)
    module = Function(lambda *tensors: function(**dict(zip(names, tensors, strict=True)), **options))
    return trt.compile(torch.export.export(module, tuple(given.values())))


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
def test_an_engine_appends_to_a_cache_in_place_if_it_is_donated(trt, fp8, donate):
    given = paged_arguments(HOST, fp8)
    expected, before = cached_attention(**given, scale=0.3), given["cache"].float()
    engine = cached_engine(trt, given, scale=0.3, donate=donate)
    out, cache = engine(*given.values())
    assert len(engine.network.layers) == 1
    torch.testing.assert_close((out, cache), expected, rtol=0, atol=0)
    assert (cache is given["cache"]) == donate
    assert torch.equal(given["cache"].float(), before) != donate


def test_a_donated_cache_that_another_node_reads_is_left(trt, caplog):
    def function(**given):
        return given["cache"].sum(), cached_attention(**given, donate=True)

    with caplog.at_level(logging.INFO, "foveal.tensorrt"):
        assert not cached_engine(trt, paged_arguments(HOST), function).converters
    assert "another node reads it" in caplog.text


@pytest.mark.parametrize(("version", "factor", "words"), [("2.14.0", None, "use 2.15"), ("2.15.0", 1, "is no input")])
def test_a_donated_cache_that_must_be_copied_is_named(trt, version, factor, words):
    def function(cache, **given):
        return cached_attention(cache=cache * factor if factor else cache, **given, donate=True)

    given, trt.__version__ = paged_arguments(HOST), version
    with pytest.warns(UserWarning, match=words):
        results = cached_engine(trt, given, function)(*given.values())
    torch.testing.assert_close(results, cached_attention(**given), rtol=0, atol=0)


def test_a_converted_model_copies_no_cache(trt):
    from test_tensorrt_model import CAPACITY, assert_generates_alike, causal_model

    model = causal_model()
    decoder = rewrite(model, capacity=CAPACITY)
    engine, caches = trt.compile(runpy.run_path(str(EXAMPLE))["export"](decoder, 2)), decoder.new_caches(2)
    returned = assert_generates_alike(engine, caches, model, [5, 2])
    assert [x.data_ptr() for x in returned] == [x.data_ptr() for x in caches]
    assert len(engine.network.layers) == 2


def test_the_example_generates_alike_with_the_plugin_and_without(monkeypatch):
    from test_tensorrt_model import causal_model, random_tokens

    trt, model, prompts = TorchTensorRT(monkeypatch), causal_model().half(), random_tokens("cpu", 2, 5)
    results = runpy.run_path(str(EXAMPLE))["race"](model, prompts, 4, capacities=(9, 32), rounds=1)
    expected = model.generate(prompts, max_new_tokens=4)[:, 5:].tolist()
    assert [tokens for tokens, _ in results.values()] == [expected] * 5
    assert [len(engine.network.layers) for engine in trt.engines] == [0, 0, 2, 2]


def test_register_works_beside_edge_llm(trt):
    trt.creators.add(("AttentionPlugin", "1", ""))
    register()
    assert not hasattr(torch.ops.tensorrt_edge_llm, "xqa_attn")


def test_register_says_what_is_wrong(trt, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="precision is 'int4'"):
        register(precision="int4")
    trt.__version__ = "2.16.0.dev1"
    with pytest.warns(UserWarning, match=r"serves Torch-TensorRT 2\.11 to 2\.15, and this is 2\.16"):
        register()
    trt.__version__ = "2.10.0"
    with pytest.raises(RuntimeError, match=r"serves Torch-TensorRT 2\.11 to 2\.15, and this is 2\.10"):
        register()

    trt.__version__ = "2.11.0"
    trt.creators.clear()
    monkeypatch.setattr(_plugins, "_LIBRARY", tmp_path / "absent.so")
    with pytest.raises(RuntimeError, match="FOVEAL_TENSORRT_INCLUDE_DIR"):
        register()
    monkeypatch.setattr(_plugins, "_LIBRARY", Path(foveal._core.__file__))  # a library with no plugins
    with pytest.raises(
        RuntimeError, match=r"did not register its plugins; build it with the headers of TensorRT 11\.4"
    ):
        register()
    sys.modules["tensorrt"]._package_name = "tensorrt_rtx"
    with pytest.raises(RuntimeError, match="TensorRT-RTX, which takes no plugins"):
        register()


def test_the_check_reports_each_plugin_and_stage(trt, monkeypatch, capsys):
    with pytest.raises(OSError, match="without NVIDIA's names"):
        engines.run("cpu")
    trt.creators |= {("AttentionPlugin", "1", ""), ("GPTAttention", "1", "tensorrt_llm")}
    assert engines.run("cpu") == 0
    assert capsys.readouterr().out.count(" ok") == 20

    monkeypatch.setattr(Builder, "execute_async_v3", lambda *_: True)  # it computes nothing
    monkeypatch.setattr(Builder, "build_serialized_network", lambda self, *_: self if self.inputs[5:] else None)
    assert engines.run("cpu") == 1
    rows = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()[3:5]]
    assert rows == [["FAILED", "-", "-", "-"], ["ok", "ok", "FAILED", "-"]]

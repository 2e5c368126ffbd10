"""Torch-TensorRT's own lowering, registry, partitioner and engine cache, from its wheel. `make tensorrt` runs this.

TensorRT's builder is in no wheel. So `tensorrt` is the lean runtime with mocks for the builder's names, and in place of
each engine stands one that runs Foveal's converters on the plugins' logic, and the other nodes in torch.
"""

import importlib.machinery
import importlib.util
import runpy
import sys
import types
from functools import partial
from unittest import mock

import pytest
import torch
import torch._dynamo  # its import searches for tensorrt, and must not find the mocks

import recording_tensorrt
from conformance.test_sdpa_classes import CLASSES
from foveal.tensorrt import register, rewrite
from test_tensorrt_converters import EXAMPLE, sdpa_case
from test_tensorrt_model import CAPACITY, assert_generates_alike, causal_model
from tiny_models import Function

lean = pytest.importorskip("tensorrt_lean")
if importlib.util.find_spec("tensorrt_bindings"):
    pytest.skip("with all of TensorRT, test_tensorrt_engines.py builds real engines", allow_module_level=True)


class BuilderName(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(cls.members, name)


class LeanTensorRT(types.ModuleType):
    __path__, __file__, __version__ = [], lean.__file__, lean.__version__
    ITensor = recording_tensorrt.ITensor
    PluginFieldCollection = staticmethod(lambda fields: {each.name: each.data.copy() for each in fields})
    TensorRTPhase = recording_tensorrt.Phase
    init_libnvinfer_plugins = mock.Mock()

    def get_plugin_registry(self):
        return types.SimpleNamespace(get_creator=lambda name, version, space: recording_tensorrt.creator(name))

    def __getattr__(self, name):
        if not (hasattr(lean, name) or name[0].isupper()):  # the classes of the builder are mocked
            raise AttributeError(name)
        setattr(self, name, getattr(lean, name, None) or BuilderName(name, (), {"members": mock.MagicMock()}))
        return getattr(self, name)


@pytest.fixture(scope="module")
def torch_tensorrt():
    module = LeanTensorRT("tensorrt")
    module.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None)
    sys.modules["tensorrt"] = module.tensorrt = module
    with mock.patch("torch.cuda.current_device", return_value=0):
        yield importlib.import_module("torch_tensorrt")


class EngineModule(torch.nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.engine = engine

    def forward(self, *inputs):
        return self.engine(*inputs)

    def set_output_tensors_as_unowned(self, enabled):
        pass


@pytest.fixture
def build(torch_tensorrt, monkeypatch):
    """Compiles a program that must become a single engine. Returns the module and that engine."""
    from torch_tensorrt.dynamo import _compiler
    from torch_tensorrt.dynamo.conversion import DYNAMO_CONVERTERS, ConversionContext, converter_utils

    def converter_of(node):
        convert = DYNAMO_CONVERTERS[node][0] if node.op == "call_function" else None
        return convert if _is_foveals(convert) else None

    def convert_module(module, *_, settings, **__):
        new_context = partial(ConversionContext, compilation_settings=settings)
        engines.append(recording_tensorrt.Engine(module, converter_of, new_context))
        return EngineModule(engines[-1])

    def build(program, **settings):
        engines.clear()
        inputs, _ = program.example_inputs
        module = torch_tensorrt.dynamo.compile(program, arg_inputs=inputs, min_block_size=1, **settings)
        assert len(engines) == 1
        return module, engines[0]

    engines = []
    monkeypatch.setattr(_compiler, "convert_module", convert_module)
    monkeypatch.setattr(torch_tensorrt.Device, "to", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 1))
    for name, stand_in in recording_tensorrt.CONVERTER_UTILS.items():  # these add layers; their signatures are kept
        monkeypatch.setattr(
            converter_utils, name, mock.create_autospec(getattr(converter_utils, name), side_effect=stand_in)
        )
    register()
    with torch.no_grad():
        yield build


def _is_foveals(convert):
    return getattr(getattr(convert, "func", convert), "__module__", "").startswith("foveal")


def export_sdpa(call, dtype):
    function, inputs, expected = sdpa_case(call, dtype)
    inputs = tuple(x for x in inputs if x is not None)
    return torch.export.export(Function(lambda q, k, v, mask=None: function(q, k, v, mask)), inputs), inputs, expected


@pytest.mark.parametrize("name", ["bool-cross", "float", "flash-causal-unequal", "efficient-bias"])
def test_attention_becomes_one_plugin_layer(build, name):
    program, inputs, expected = export_sdpa(CLASSES[name], torch.float16)
    module, engine = build(program)
    torch.testing.assert_close(module(*inputs).double(), expected, rtol=0.01, atol=0.01)
    assert [layer.plugin.kind for layer in engine.network.layers] == ["FovealAttention"]


def test_masked_float32_is_taken_apart_before_a_converter_sees_it(build):
    program, inputs, expected = export_sdpa(CLASSES["bool-cross"], torch.float32)
    module, engine = build(program)
    torch.testing.assert_close(module(*inputs).double(), expected, rtol=1e-4, atol=1e-4)
    assert not engine.network.layers


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_rewritten_model_is_one_engine_that_copies_no_cache(build, kind):
    model = causal_model(kind)
    decoder = rewrite(model, capacity=CAPACITY)
    module, engine = build(runpy.run_path(str(EXAMPLE))["export"](decoder, 2))
    caches = decoder.new_caches(2)
    returned = assert_generates_alike(module, caches, model, [5, 2])
    assert [x.data_ptr() for x in returned] == [x.data_ptr() for x in caches]
    assert [layer.plugin.kind for layer in engine.network.layers] == ["FovealCachedAttention"] * 2


def test_a_model_with_paged_fp8_caches_is_one_engine(build):
    decoder = rewrite(causal_model(), capacity=CAPACITY, cache_scales=torch.full((2, 2), 0.02))

    def inputs():
        table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
        return table + 5, table[:, 0] + 4, decoder.new_caches(2, page_size=8), table

    module, engine = build(torch.export.export(decoder, inputs()))
    logits, caches = module(*(given := inputs()))
    torch.testing.assert_close(logits, decoder(*inputs())[0])
    assert [x.data_ptr() for x in caches] == [x.data_ptr() for x in given[2]]
    assert len(engine.network.layers) == 2


def test_the_engine_cache_tells_precisions_apart(torch_tensorrt, tmp_path):
    from torch_tensorrt.dynamo._engine_cache import DiskEngineCache

    cache, keys = DiskEngineCache(str(tmp_path), 1 << 20), []
    module = export_sdpa(CLASSES["float"], torch.float16)[0].graph_module
    for precision in None, "8bit", None:
        register(precision=precision)
        keys.append(cache.get_hash(module, [], torch_tensorrt.dynamo.CompilationSettings()))
    assert keys[0] == keys[2] != keys[1]

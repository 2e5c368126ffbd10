"""The plugin library in a real TensorRT. Its lean runtime has a registry, and needs no GPU; engines need the whole."""

import ctypes
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import foveal
from plugin_logic import TYPES, run_plugin

LIBRARY = Path(foveal.__file__).with_name("libfoveal_tensorrt.so")
NAMESPACES = {"FovealAttention": "", "AttentionPlugin": "", "GPTAttention": "tensorrt_llm"}


def installed(name):
    """This repository's folders of that name are no packages."""
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None


RUNTIME = next(filter(installed, ["tensorrt", "tensorrt_lean"]), None)
pytestmark = pytest.mark.skipif(
    not (RUNTIME and LIBRARY.exists()), reason="needs TensorRT, and a build with its headers"
)

OPENINGS = {
    "dlopen": "ctypes.CDLL(path)",
    "load_library": "assert registry.load_library(path)",
    "both": "ctypes.CDLL(path); assert registry.load_library(path)",
}


@pytest.mark.parametrize("opening", OPENINGS.values(), ids=OPENINGS)
def test_each_way_of_loading_registers_every_plugin(opening):
    script = (
        f"import ctypes, {RUNTIME} as trt; path, registry = {str(LIBRARY)!r}, trt.get_plugin_registry(); {opening}; "
        f"print([registry.get_creator(name, '1', space).plugin_namespace for name, space in {NAMESPACES}.items()])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == (f"{list(NAMESPACES.values())}\n", "")


@pytest.fixture(scope="module")
def trt():
    module = importlib.import_module(RUNTIME)
    ctypes.CDLL(str(LIBRARY))
    return module


def creator_of(trt, name):
    return trt.get_plugin_registry().get_creator(name, "1", NAMESPACES[name])


def create(trt, name, fields):
    listed = [trt.PluginField(key, x, getattr(trt.PluginFieldType, x.dtype.name.upper())) for key, x in fields.items()]
    phase = [trt.TensorRTPhase.BUILD] if name == "FovealAttention" else []
    return creator_of(trt, name).create_plugin("layer", trt.PluginFieldCollection(listed), *phase)


def integers(**fields):
    return {key: np.int32([value]) for key, value in fields.items()}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def halves(*shape):
    return torch.randn(shape, dtype=torch.float16)


# Each gives fields, inputs, and the indices of those that stay on the host.
def sdpa_case(_, tokens):
    inputs = [halves(2, 4, tokens, 64), halves(2, 2, 90, 64), halves(2, 2, 90, 64), torch.rand(2, 1, 1, 90) < 0.8]
    return integers(causal=1, has_mask=1), inputs, ()


def edge_llm_case(_, tokens):
    fields = integers(num_q_heads=4, num_kv_heads=2, head_size=64, enable_tree_attention=0)
    lengths = ints(tokens, 5) if tokens > 1 else ints(8, 30)
    return fields, [halves(2, tokens, 512), halves(2, 2, 2, 99, 64), lengths, torch.rand(1, 99, 64), ints(7, 29)], ()


def gpt_case(trt, tokens):
    types = {trt.PluginFieldType.FLOAT32: np.float32, trt.PluginFieldType.INT8: np.int8}
    fields = {x.name: np.zeros(1, types.get(x.type, np.int32)) for x in creator_of(trt, "GPTAttention").field_names}
    fields |= integers(num_heads=4, num_kv_heads=2, head_size=64, unidirectional=1, tp_size=1, cp_size=1, mask_type=1)
    fields |= integers(vision_start=-1, vision_length=-1, type_id=1, context_fmha_type=1) | {
        "q_scaling": np.float32([1])
    }
    knobs, progress = torch.zeros(16, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    inputs = [halves(2, tokens, 512), ints(99), ints(0), ints(tokens, 1), ints(0, 0), knobs, progress]
    return fields, inputs, (1, 2, 4, 5, 6)


CASES = {"FovealAttention": sdpa_case, "AttentionPlugin": edge_llm_case, "GPTAttention": gpt_case}


@pytest.mark.parametrize("name", CASES)
def test_a_creator_takes_good_fields_and_refuses_bad_ones(trt, name):
    fields, inputs, _ = CASES[name](trt, 40)
    plugin = create(trt, name, fields)
    assert plugin is not None
    assert create(trt, name, fields | integers(unheard_of=1)) is None
    if name != "FovealAttention":
        restored = creator_of(trt, name).deserialize_plugin("layer", plugin.serialize()).clone()
        assert restored.num_outputs == len(run_plugin(name, fields, inputs))


def build_engine(trt, name, fields, least, most):
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config, profile, tensors = builder.create_builder_config(), builder.create_optimization_profile(), []
    for index, (small, large) in enumerate(zip(least, most, strict=True)):
        shape = [a if a == b else -1 for a, b in zip(small.shape, large.shape, strict=True)]
        tensors.append(network.add_input(f"in{index}", trt.DataType(TYPES.index(small.dtype)), shape))
        profile.set_shape(f"in{index}", tuple(small.shape), tuple(large.shape), tuple(large.shape))
    config.add_optimization_profile(profile)
    plugin = create(trt, name, fields)
    is_v3 = name == "FovealAttention"
    layer = network.add_plugin_v3(tensors, [], plugin) if is_v3 else network.add_plugin_v2(tensors, plugin)
    for index in range(layer.num_outputs):
        layer.get_output(index).name = f"out{index}"
        network.mark_output(layer.get_output(index))
    stored = builder.build_serialized_network(network, config)
    assert stored is not None
    runtime = trt.Runtime(logger)
    return runtime, runtime.deserialize_cuda_engine(stored)


@pytest.mark.gpu
@pytest.mark.skipif(RUNTIME != "tensorrt" or not torch.cuda.is_available(), reason="needs TensorRT's builder and a GPU")
@pytest.mark.parametrize("name", CASES)
def test_an_engine_computes_what_the_logic_does(trt, name, monkeypatch):
    fields, least, on_host = CASES[name](trt, 1)
    most = CASES[name](trt, 40)[1]
    with monkeypatch.context() as building:
        building.setenv("IS_BUILDING", "1")
        _runtime, engine = build_engine(trt, name, fields, least, most)
    context = engine.create_execution_context()
    for inputs in (most, least):
        expected = run_plugin(name, fields, inputs)
        bound = {f"in{index}": x if index in on_host else x.cuda() for index, x in enumerate(inputs)}
        for key, x in bound.items():
            assert context.set_input_shape(key, tuple(x.shape))
        results = {f"out{index}": torch.empty_like(x, device="cuda") for index, x in enumerate(expected)}
        for key, x in (bound | results).items():
            assert context.set_tensor_address(key, x.data_ptr())
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        torch.testing.assert_close([x.cpu() for x in results.values()], expected, rtol=0.01, atol=0.01)

"""The plugin library in a real TensorRT. Its lean runtime has a registry, and needs no GPU; engines need the whole."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveal
from foveal._tools.check import engines
from foveal.tensorrt import _plugins
from manual import blocks

LIBRARY = Path(foveal.__file__).with_name("libfoveal_tensorrt.so")
NAMESPACES = {"FovealAttention": "", "FovealCachedAttention": "", "AttentionPlugin": "", "GPTAttention": "tensorrt_llm"}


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

# `claim` registers a creator as another library would, and `owners` says who has each name.
PRELUDE = f"""
import ctypes, {RUNTIME} as trt
path, registry, others = {str(LIBRARY)!r}, trt.get_plugin_registry(), []

class Other(trt.IPluginCreatorV3One):
    def __init__(self, name, space):
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = name, "1", space
        self.field_names = trt.PluginFieldCollection([])

def claim(name, space=""):
    others.append(Other(name, space))
    return registry.register_creator(others[-1], space)

def owners():
    found = [registry.get_creator(name, "1", space) for name, space in {NAMESPACES}.items()]
    print(*("none" if x is None else "other" if isinstance(x, Other) else "foveal" for x in found))
"""


def run(script, **environment):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | environment)
    return result.stdout.split(), result.stderr


@pytest.mark.parametrize("opening", OPENINGS.values(), ids=OPENINGS)
@pytest.mark.parametrize(("replaced", "owners"), [("", ["none"] * 2), ("AttentionPlugin,GPTAttention", ["foveal"] * 2)])
def test_each_way_of_loading_registers_the_chosen_plugins(opening, replaced, owners):
    assert run(f"{PRELUDE}{opening}; owners()", FOVEAL_TENSORRT_REPLACE=replaced) == (["foveal"] * 2 + owners, "")


@pytest.mark.parametrize("order", ["claim('AttentionPlugin'); {}", "{}; claim('AttentionPlugin')"])
@pytest.mark.parametrize(("replaced", "owner"), [("", "other"), ("AttentionPlugin", "foveal")])
def test_another_library_keeps_its_name_unless_it_is_replaced(order, replaced, owner):
    found, _ = run(f"{PRELUDE}{order.format('ctypes.CDLL(path)')}; owners()", FOVEAL_TENSORRT_REPLACE=replaced)
    assert found == ["foveal", "foveal", owner, "none"]


def test_preloading_replaces_a_plugin_in_a_program_that_never_opens_foveal():
    folder = Path(importlib.util.find_spec(f"{RUNTIME}_libs").origin).parent
    runtime = next(folder.glob("libnvinfer_lean.so.*" if RUNTIME == "tensorrt_lean" else "libnvinfer.so.*"))
    preload = f"{runtime}:{LIBRARY.with_name('libfoveal_tensorrt_preload.so')}"
    script = (
        f"{PRELUDE}claim('GPTAttention', 'tensorrt_llm'); owners(); print(hasattr(ctypes.CDLL(None), 'getCreators'))"
    )
    found, _ = run(script, LD_PRELOAD=preload, FOVEAL_TENSORRT_REPLACE="GPTAttention")
    assert found == ["foveal", "foveal", "none", "foveal", "False"]


@pytest.mark.parametrize(
    ("script", "replaced", "words"),
    [
        (f"import ctypes; ctypes.CDLL({str(LIBRARY)!r})", "", "has not loaded libnvinfer.so.1"),
        (f"{PRELUDE}claim('FovealAttention'); ctypes.CDLL(path)", "", "FovealAttention is not registered"),
        (f"{PRELUDE}ctypes.CDLL(path)", "GptAttention", "FOVEAL_TENSORRT_REPLACE is refused"),
    ],
    ids=["no-tensorrt", "taken", "misspelt"],
)
def test_a_failed_registration_says_why(script, replaced, words):
    assert words in run(script, FOVEAL_TENSORRT_REPLACE=replaced)[1]


@pytest.fixture
def trt(monkeypatch):
    module = importlib.import_module(RUNTIME)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    monkeypatch.setenv("FOVEAL_TENSORRT_REPLACE", "AttentionPlugin,GPTAttention")
    _plugins.load()
    return module


@pytest.mark.parametrize("key", engines.CASES, ids=", ".join)
def test_a_creator_takes_good_fields_and_refuses_bad_ones(trt, key):
    name, case = key[0], engines.CASES[key](9)
    plugin = _plugins.create(name, "layer", case.fields)
    with pytest.raises(RuntimeError, match="refused the fields"):
        _plugins.create(name, "layer", case.fields | {"unheard_of": 1})
    if not name.startswith("Foveal"):
        restored = _plugins.creator_of(name).deserialize_plugin("layer", plugin.serialize()).clone()
        assert restored.num_outputs == len(case.expected)


def create_from_onnx(name, attributes):
    """TensorRT's ONNX parser finds a creator by the op type, and passes only the attributes that it advertises."""
    advertised = {field.name for field in _plugins.creator_of(name).field_names}
    return _plugins.create(name, "node", {key: x for key, x in attributes.items() if key in advertised})


def test_the_onnx_node_of_the_manual_names_a_plugin(trt):
    onnx = pytest.importorskip("onnx.parser")
    node = onnx.parse_node(blocks("docs/tensorrt.md", "onnx")[0])
    attributes = {x.name: x.f if x.type == x.FLOAT else x.i for x in node.attribute}
    assert attributes.keys() <= {field.name for field in _plugins.creator_of(node.op_type).field_names}
    assert create_from_onnx(node.op_type, attributes) is not None


def test_an_onnx_node_of_a_later_edge_llm_is_refused(trt):
    attributes = engines.CASES["AttentionPlugin", "in place"](9).fields
    assert create_from_onnx("AttentionPlugin", attributes) is not None
    with pytest.raises(RuntimeError, match="refused the fields"):
        create_from_onnx("AttentionPlugin", attributes | {"sliding_window_size": 128})


@pytest.mark.gpu
@pytest.mark.skipif(RUNTIME != "tensorrt" or not torch.cuda.is_available(), reason="needs TensorRT's builder and a GPU")
def test_an_engine_of_each_plugin_agrees_with_the_reference():
    assert subprocess.run([sys.executable, "-m", "foveal", "check", "--tensorrt"], cwd="/", check=False).returncode == 0

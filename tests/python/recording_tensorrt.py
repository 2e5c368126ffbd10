"""Stands in for the few parts of TensorRT and Torch-TensorRT that Foveal calls, with their signatures.

A network records each plugin layer, and at once feeds the layer's fields and inputs to the plugin's real logic.
"""

import enum
import operator
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
import torch._dynamo  # its import searches for tensorrt, and must not find the stand-in
from torch.utils._pytree import tree_map_only

from plugin_logic import run_plugin

Phase = enum.Enum("TensorRTPhase", "BUILD RUNTIME")
Priority = enum.Enum("ConverterPriority", "STANDARD HIGH")


@dataclass
class ITensor:
    value: torch.Tensor

    @property
    def shape(self):
        return tuple(self.value.shape)


@dataclass
class Plugin:
    kind: str
    fields: dict[str, np.ndarray]


def plugin_field(name, data, type):
    assert data.dtype == type
    return name, data


CREATORS = {
    ("AttentionPlugin", "1", ""): lambda name, field_collection: Plugin("AttentionPlugin", field_collection),
    ("FovealAttention", "1", ""): lambda name, field_collection, phase: Plugin("FovealAttention", field_collection),
}


class PluginLayer:
    def __init__(self, plugin, inputs):
        self.plugin = plugin
        self.outputs = run_plugin(plugin.kind, plugin.fields, [x.value.contiguous() for x in inputs])

    def get_output(self, index):
        return ITensor(self.outputs[index])


@dataclass
class ShuffleLayer:
    input: ITensor
    reshape_dims: tuple[int, ...] = ()

    def get_output(self, index):
        sizes = [size or self.input.shape[axis] for axis, size in enumerate(self.reshape_dims)]
        return ITensor(self.input.value.reshape(sizes))


@dataclass
class Network:
    layers: list[PluginLayer] = field(default_factory=list)

    def add_plugin_v2(self, inputs, plugin):
        assert plugin.kind == "AttentionPlugin"
        self.layers.append(PluginLayer(plugin, inputs))
        return self.layers[-1]

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        assert (plugin.kind, shape_inputs) == ("FovealAttention", [])
        self.layers.append(PluginLayer(plugin, inputs))
        return self.layers[-1]

    def add_shuffle(self, input):
        return ShuffleLayer(input)


class Engine(torch.fx.Interpreter):
    """Runs a node through the first converter that takes it, and leaves any other to torch."""

    def __init__(self, module, converters):
        super().__init__(module)
        self.extra_traceback = False
        self.converters = {}
        for node in module.graph.nodes:
            for takes, convert in converters.get(node.target, []):
                if takes(node, None):
                    self.converters.setdefault(node, convert)

    def __call__(self, *inputs):
        self.network = Network()
        return self.run(*inputs)

    def run_node(self, node):
        if node not in self.converters:
            return super().run_node(node)
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._argument)
        results = self.converters[node](SimpleNamespace(net=self.network), node.target, args, kwargs, node.name)
        return tree_map_only(ITensor, operator.attrgetter("value"), results)

    def _argument(self, node):
        """Constants stay torch tensors."""
        return self.env[node] if node.op == "get_attr" else tree_map_only(torch.Tensor, ITensor, self.env[node])


def force_causal_efficient_attention(module, settings):
    """What `attn_bias_is_causal`, which is on by default, does in Torch-TensorRT 2.11."""
    op = torch.ops.aten._scaled_dot_product_efficient_attention.default
    for node in module.graph.find_nodes(op="call_function", target=op):
        if node.args[3] is not None:
            node.update_arg(3, None)
            node.args = *node.args[:5], 0.0, True
    return module


class TorchTensorRT:
    def __init__(self, monkeypatch):
        self.__version__ = "2.11.0+cu130"
        self.creators, self.converters, self.engines = dict(CREATORS), {}, []
        self.dynamo = SimpleNamespace(compile=self.compile)
        self.lowering = SimpleNamespace(passes=[force_causal_efficient_attention])
        modules = {
            "tensorrt": SimpleNamespace(
                get_plugin_registry=lambda: SimpleNamespace(get_creator=self._get_creator),
                PluginField=plugin_field,
                PluginFieldCollection=dict,
                PluginFieldType=SimpleNamespace(INT32=np.int32, FLOAT32=np.float32),
                TensorRTPhase=Phase,
            ),
            "torch_tensorrt": self,
            "torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass": SimpleNamespace(
                ATEN_POST_LOWERING_PASSES=self.lowering
            ),
            "torch_tensorrt.dynamo.conversion": SimpleNamespace(
                dynamo_tensorrt_converter=self._converter, ConverterPriority=Priority
            ),
            "torch_tensorrt.dynamo.conversion.converter_utils": SimpleNamespace(
                get_trt_tensor=lambda ctx, input_val, name: tree_map_only(torch.Tensor, ITensor, input_val),
                cast_trt_tensor=lambda ctx, input_val, dtype, name: ITensor(input_val.value.to(dtype)),
            ),
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)

    def _get_creator(self, type, version, plugin_namespace=""):
        create = self.creators.get((type, version, plugin_namespace))
        return create and SimpleNamespace(create_plugin=create)

    def _converter(self, key, *, capability_validator, priority, supports_dynamic_shapes):
        """Torch-TensorRT's own converters come before those of standard priority."""
        assert priority is Priority.HIGH
        assert supports_dynamic_shapes
        return lambda convert: self.converters.setdefault(key, []).insert(0, (capability_validator, convert))

    def engine(self, module):
        for lower in self.lowering.passes:
            module = lower(module, None)
        self.engines.append(Engine(module, self.converters))
        return self.engines[-1]

    def compile(self, exported_program, **settings):
        return self.engine(exported_program.module())

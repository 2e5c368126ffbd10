"""Stands in for the few parts of TensorRT and Torch-TensorRT that Foveal calls, with their signatures.

A network records each plugin layer, and at once feeds the layer's fields and inputs to the plugin's real logic.
"""

import ctypes
import enum
import math
import operator
import sys
from collections import namedtuple
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch._dynamo  # its import searches for tensorrt, and must not find the stand-in
from torch.utils._pytree import tree_map_only

from plugin_logic import TYPES, fields_of, run_plugin

Phase = enum.Enum("TensorRTPhase", "BUILD RUNTIME")
Priority = enum.Enum("ConverterPriority", "STANDARD HIGH")
DataType = enum.Enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64", start=0)
AliasedOutput = namedtuple("AliasedOutput", "output_tensor input_binding_name kind")


@dataclass(eq=False)
class ITensor:
    value: torch.Tensor
    name: str = ""
    is_network_input: bool = False

    @property
    def shape(self):
        return tuple(self.value.shape)


CONVERTER_UTILS = {
    "get_trt_tensor": lambda ctx, input_val, name: tree_map_only(torch.Tensor, ITensor, input_val),
    "cast_trt_tensor": lambda ctx, input_val, dtype, name: ITensor(input_val.value.to(dtype)),
}


@dataclass
class Plugin:
    kind: str
    fields: dict[str, np.ndarray]


def plugin_field(name, data, type):
    assert data.dtype == type
    return name, data


def creator(kind):
    """Foveal's own plugins are IPluginV3, whose creators are told a phase."""
    fields = [SimpleNamespace(name=name, type=type) for name, type in fields_of(kind).items()]
    if kind.startswith("Foveal"):
        return SimpleNamespace(field_names=fields, create_plugin=lambda name, given, phase: Plugin(kind, given))
    return SimpleNamespace(field_names=fields, create_plugin=lambda name, given: Plugin(kind, given))


class PluginLayer:
    def __init__(self, plugin, inputs):
        self.plugin = plugin
        self.outputs = run_plugin(plugin.kind, plugin.fields, [x.value.contiguous() for x in inputs])

    def get_output(self, index):
        return ITensor(self.outputs[index])


@dataclass
class Network:
    layers: list[PluginLayer] = field(default_factory=list)

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        assert shape_inputs == []
        self.layers.append(PluginLayer(plugin, inputs))
        return self.layers[-1]


class Engine(torch.fx.Interpreter):
    """Runs a node through its converter, and any other in torch. `converter_of` gives None for those."""

    def __init__(self, module, converter_of, new_context=lambda net: SimpleNamespace(net=net, aliased_outputs=[])):
        super().__init__(module)
        self.extra_traceback, self.new_context = False, new_context
        self.converters = {node: convert for node in module.graph.nodes if (convert := converter_of(node))}

    def __call__(self, *inputs):
        self.network = Network()
        return self.run(*inputs)

    def run_node(self, node):
        if node not in self.converters:
            return super().run_node(node)
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._argument)
        context = self.new_context(self.network)
        results = self.converters[node](context, node.target, args, kwargs, node.name)
        inputs = {x.name: self.env[x] for x in node.all_input_nodes if x.op == "placeholder"}
        for output, name, _ in getattr(context, "aliased_outputs", ()):  # the runtime binds both to the input
            output.value = inputs[name].copy_(output.value)
        return tree_map_only(ITensor, operator.attrgetter("value"), results)

    def _argument(self, node):
        """Constants stay torch tensors."""
        wrap = partial(ITensor, name=node.name, is_network_input=node.op == "placeholder")
        return self.env[node] if node.op == "get_attr" else tree_map_only(torch.Tensor, wrap, self.env[node])


class Builder:
    """Takes a network of one plugin layer to an execution context on the CPU, and is each object on the way."""

    def __init__(self, logger):
        self.types, self.limits, self.shapes, self.addresses = {}, {}, {}, {}

    def create_network(self, flags=None):
        return self

    create_builder_config = create_optimization_profile = create_execution_context = create_network
    add_optimization_profile = mark_output = create_network

    def add_input(self, name, dtype, shape):
        self.types[name] = TYPES[dtype.value]
        return name

    def set_shape(self, input, min, opt, max):
        self.limits[input] = min, max

    def add_plugin_v2(self, inputs, plugin):
        self.inputs, self.plugin = inputs, plugin
        self.outputs = [SimpleNamespace(), SimpleNamespace()]
        return SimpleNamespace(get_output=self.outputs.__getitem__)

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        return self.add_plugin_v2(inputs, plugin)

    def build_serialized_network(self, network, config):
        return self

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return all(least <= size <= most for least, most, size in zip(*self.limits[name], shape, strict=True))

    def set_tensor_address(self, name, memory):
        self.addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        bound = [self.addresses[output.name] for output in self.outputs if vars(output)]
        return bool(run_plugin(self.plugin.kind, self.plugin.fields, list(map(self._tensor, self.inputs)), bound))

    def _tensor(self, name):
        dtype, shape = self.types[name], self.shapes[name]
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(self.addresses[name])
        return torch.frombuffer(memory, dtype=dtype).view(shape)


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
        self.__version__ = "2.15.0+cu130"
        self.creators, self.converters, self.engines = (
            {(name, "1", "") for name in ("FovealAttention", "FovealCachedAttention")},
            {},
            [],
        )
        self.dynamo = SimpleNamespace(compile=self.compile)
        self.lowering = SimpleNamespace(passes=[force_causal_efficient_attention])
        self.engine_cache = type("BaseEngineCache", (), {"get_hash": staticmethod(lambda gm, inputs, settings: "key")})
        modules = {
            "tensorrt": SimpleNamespace(
                get_plugin_registry=lambda: SimpleNamespace(get_creator=self._get_creator),
                PluginField=plugin_field,
                PluginFieldCollection=dict,
                PluginFieldType=SimpleNamespace(INT32=np.int32, FLOAT32=np.float32),
                TensorRTPhase=Phase,
                __version__="11.4.0",
                Logger=object,
                Builder=Builder,
                Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda stored: stored),
                DataType=DataType,
                NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=1),
            ),
            "torch_tensorrt": self,
            "torch_tensorrt.dynamo._engine_cache": SimpleNamespace(BaseEngineCache=self.engine_cache),
            "torch_tensorrt.dynamo.conversion._ConversionContext": SimpleNamespace(
                AliasedOutput=AliasedOutput, AliasKind=SimpleNamespace(USER="user")
            ),
            "torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass": SimpleNamespace(
                ATEN_POST_LOWERING_PASSES=self.lowering
            ),
            "torch_tensorrt.dynamo.conversion": SimpleNamespace(
                dynamo_tensorrt_converter=self._converter, ConverterPriority=Priority
            ),
            "torch_tensorrt.dynamo.conversion.converter_utils": SimpleNamespace(**CONVERTER_UTILS),
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)

    def _get_creator(self, type, version, plugin_namespace=""):
        return creator(type) if (type, version, plugin_namespace) in self.creators else None

    def _converter(self, key, *, capability_validator, priority, supports_dynamic_shapes):
        """Torch-TensorRT's own converters come before those of standard priority."""
        assert priority is Priority.HIGH
        assert supports_dynamic_shapes
        return lambda convert: self.converters.setdefault(key, []).insert(0, (capability_validator, convert))

    def _converter_of(self, node):
        return next((convert for takes, convert in self.converters.get(node.target, []) if takes(node, None)), None)

    def engine(self, module):
        for lower in self.lowering.passes:
            module = lower(module, None)
        self.engines.append(Engine(module, self._converter_of))
        return self.engines[-1]

    def compile(self, exported_program, **settings):
        return self.engine(exported_program.module())

"""ONNX Runtime's GroupQueryAttention on the CPU, as a peer. It appends to a contiguous cache in place, with no RoPE."""

import os
from typing import Any

import numpy
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

from foveal._tools.bench.inputs import Inputs

_FLOATS = "q", "k", "v", "past_k", "past_v"
_INTEGERS = "last_keys", "total_keys"
_OUTPUTS = "out", "present_k", "present_v"


class GroupQueryAttention:
    def __init__(self, inputs: Inputs) -> None:
        w = inputs.workload
        if not w.causal or w.head_dim != w.v_dim or inputs.dtype != torch.float32:
            raise ValueError("takes only causal float32 attention with one head size")
        if len(os.sched_getaffinity(0)) < min(torch.get_num_threads(), os.cpu_count() or 1):
            raise ValueError("its threads would inherit this thread's few cores; unset OMP_PROC_BIND")
        self._session = _new_session(num_heads=w.q_heads, kv_num_heads=w.kv_heads, local_window_size=w.window or -1)
        self._out = torch.empty(inputs.q.shape)
        k, v = (x[:, -w.q_len :].flatten(2).contiguous() for x in inputs.dense_kv[0])
        common = {
            "q": inputs.q.flatten(2).contiguous(),
            "k": k,
            "v": v,
            "last_keys": torch.full((w.batch,), w.kv_len - 1, dtype=torch.int32),
            "total_keys": torch.tensor([w.kv_len], dtype=torch.int32),
            "out": self._out.flatten(2),
        }
        self._tensors = []  # a binding holds only their addresses
        for kv in inputs.dense_kv:
            k, v = (x.transpose(1, 2).contiguous() for x in kv)
            self._tensors.append(common | {"past_k": k, "past_v": v, "present_k": k, "present_v": v})
        self._bindings = [self._bind(tensors) for tensors in self._tensors]

    def __call__(self, copy: int) -> Tensor:
        self._session.run_with_iobinding(self._bindings[copy])
        return self._out

    def _bind(self, tensors: dict[str, Tensor]) -> Any:
        binding = self._session.io_binding()
        for name, x in tensors.items():
            bind = binding.bind_output if name in _OUTPUTS else binding.bind_input
            bind(name, "cpu", 0, numpy.int32 if name in _INTEGERS else numpy.float32, list(x.shape), x.data_ptr())
        return binding


def _new_session(**attributes: Any) -> Any:
    names = _FLOATS + _INTEGERS
    node = helper.make_node("GroupQueryAttention", names, _OUTPUTS, domain="com.microsoft", **attributes)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, _type_of(name), None) for name in each] for each in (names, _OUTPUTS)
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, outputs), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _type_of(name: str) -> int:
    return TensorProto.INT32 if name in _INTEGERS else TensorProto.FLOAT

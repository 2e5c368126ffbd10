"""Runs a TensorRT plugin's logic on the CPU, with no TensorRT, through tests/tensorrt/tools/probe.cpp."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np
import pytest
import torch

# As TensorRT numbers them.
FIELD_TYPES = {"float32": 1, "float64": 2, "int8": 3, "int16": 4, "int32": 5, "int64": 10}
TYPES = (
    *(torch.float32, torch.float16, torch.int8, torch.int32, torch.bool),
    *(torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.int64),
)


class _Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int), ("length", c_int))


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_int), ("rank", c_int), ("shape", c_int64 * 8))


@functools.cache
def _probe():
    build = os.environ.get("FOVEAL_BUILD_DIR") or pytest.skip("needs the build that `make test` makes")
    library = ctypes.CDLL(str(Path(build, "tests", "tensorrt", "libfoveal_plugin_probe.so")))
    library.foveal_run_plugin.restype = c_char_p
    return library


def fields_of(name: str) -> dict[str, type]:
    """The names and the NumPy types of a plugin's fields."""
    describe, fields = _probe().foveal_plugin_field, {}
    describe.restype, number = c_char_p, c_int()
    types = {value: getattr(np, key) for key, value in FIELD_TYPES.items()}
    while field := describe(name.encode(), len(fields), ctypes.byref(number)):
        fields[field.decode()] = types[number.value]
    return fields


def run_plugin(name: str, fields: dict[str, np.ndarray], inputs: list[torch.Tensor], bound=()) -> list[torch.Tensor]:
    """Creates, stores, restores and enqueues a layer. A refusal is a ValueError. `bound` has outputs' addresses."""
    arrays = {key: np.ascontiguousarray(value) for key, value in fields.items()}
    given = [_Field(key.encode(), x.ctypes.data, FIELD_TYPES[x.dtype.name], x.size) for key, x in arrays.items()]
    inputs = [x.contiguous() for x in inputs]
    tensors = [_Tensor(x.data_ptr(), TYPES.index(x.dtype), x.dim(), tuple(x.shape)) for x in inputs]
    outputs = []

    @ctypes.CFUNCTYPE(c_void_p, c_int, c_int, POINTER(c_int64))
    def allocate(number, rank, shape):
        outputs.append(torch.empty(shape[:rank], dtype=TYPES[number]))
        return bound[len(outputs) - 1] if bound else outputs[-1].data_ptr()

    error = _probe().foveal_run_plugin(
        name.encode(),
        (_Field * len(given))(*given),
        len(given),
        (_Tensor * len(tensors))(*tensors),
        len(tensors),
        allocate,
    )
    if error is not None:
        raise ValueError(error.decode())
    return outputs

"""Exports an array through DLPack, and reads what torch's importer overlooks in the capsule."""

import ctypes
from typing import Any

from foveal._runtime._arguments import Array

_VERSIONED, _UNVERSIONED = b"dltensor_versioned", b"dltensor"
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    """DLTensor, with which an unversioned capsule starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of their own, since other libraries set the types of ctypes.pythonapi's shared attributes.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Array, name: str, stream: int | None, *, written: bool) -> Any:
    """A capsule that torch can import. The producer makes `stream` wait for the array's values."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)

    if _name_of(capsule) == _VERSIONED:
        managed = _VersionedTensor.from_address(_address_of(capsule, _VERSIONED))
        if managed.version[0] != 1:
            raise TypeError(f"{name} is exported in DLPack {managed.version[0]}; Foveal reads versions 0 and 1")
        tensor, is_writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
    else:  # which has no flag for an immutable array, and is what JAX exports
        tensor, is_writable = _Tensor.from_address(_address_of(capsule, _UNVERSIONED)), False

    if written and not is_writable:
        raise ValueError(
            f"{name} is read-only, or its library does not say otherwise; pass an array that can be written"
        )
    if tensor.strides and min(tensor.strides[: tensor.ndim], default=0) < 0:  # on which torch can abort the process
        raise ValueError(f"{name} has a negative stride, which only NumPy's arrays may have; pass a copy")
    return capsule

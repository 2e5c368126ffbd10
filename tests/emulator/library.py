"""The emulator's C functions, from gpu.cpp."""

import ctypes
import fcntl
import functools
import os
import subprocess
from ctypes import c_bool, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch

HERE = Path(__file__).parent


class Buffer(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char * 32), ("data", c_void_p), ("bytes", c_int64), ("writable", c_bool))


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("threads", c_int),
        ("shared_bytes", c_int),
        ("cluster", c_int),
        ("cluster_axis", c_int),
        ("pdl", c_bool),
    )


class TensorMapLayout(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("sizes", c_uint64 * 4), ("strides", c_uint64 * 3), ("box", c_uint32 * 4))


class Params(ctypes.Structure):
    """Of the kernels under kernels/."""

    _fields_ = (("map", ctypes.c_ubyte * 128), ("input", c_void_p), ("output", c_void_p), ("padding", c_int64 * 6))


def _build_folder() -> Path:
    """`make test` has built the emulator with all else. Otherwise it is built here, on its own."""
    if whole_build := os.environ.get("FOVEAL_BUILD_DIR"):
        return Path(whole_build, "tests", "emulator")
    folder = HERE.parents[1] / "build-emulator"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in (["-S", HERE, "-B", folder], ["--build", folder, "--parallel", str(os.cpu_count())]):
            subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    return folder


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_build_folder() / "libfoveal_emulator.so"))
    library.foveal_emulated_gpu.restype = c_void_p
    library.foveal_encode.restype = library.foveal_launch.restype = c_char_p
    return library


def emulated_gpu(arch: int, sms: int, seed: int) -> int:
    """The address of a cuda::Gpu."""
    return _library().foveal_emulated_gpu(arch, sms, c_uint64(seed))


def set_buffers(inputs: dict, outputs: dict) -> None:
    """Lets kernels touch these tensors, each from its first element to its last. Other values are passed over."""
    buffers = []
    for writable, tensors in [(True, outputs), (False, inputs)]:
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                buffers.append(Buffer(name.encode(), tensor.data_ptr(), (last + 1) * tensor.element_size(), writable))
    _library().foveal_set_buffers((Buffer * len(buffers))(*buffers), len(buffers))


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


def run_kernel(
    gpu: int,
    file: str,
    name: str,
    input: torch.Tensor,
    output: torch.Tensor,
    *,
    grid: tuple[int, ...] = (1, 1, 1),
    threads: int = 32,
    shared_bytes: int = 0,
    cluster: int = 1,
    layout: dict | None = None,
) -> None:
    """Launches a kernel of kernels/<file> on any cuda::Gpu.

    `layout` describes `input`, or with "stores" `output`, from `offset` bytes into it.
    """
    params = Params(input=input.data_ptr(), output=output.data_ptr())
    if layout:
        start = (output if layout.get("stores") else input).data_ptr() + layout["offset"]
        fields = TensorMapLayout(start, layout["sizes"], layout["strides"], layout["box"])
        _check(_library().foveal_encode(c_void_p(gpu), ctypes.byref(fields), params.map))
    set_buffers({"input": input}, {"output": output})
    text = "".join(f'#line 1 "{each}"\n{(HERE / "kernels" / each).read_text()}' for each in ("common.cuh", file))
    launch = Launch(grid, threads, shared_bytes, cluster)
    _check(
        _library().foveal_launch(
            c_void_p(gpu), name.encode(), text.encode(), ctypes.byref(launch), ctypes.byref(params)
        )
    )

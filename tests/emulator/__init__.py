"""Runs the GPU kernels on the host. docs/testing.md says what the emulator models and what it catches."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

import foveal
from emulator.library import emulated_gpu, set_buffers
from foveal import _core

ARCHS = {"cuda-hopper": 90, "cuda-portable": 86}
_attend, _merge = _core.attend, _core.merge


def _checked_attend(q, k, v, out, lse, options, cache, backend, stream, state, allocate):
    inputs = {"q": q, "k": k, "v": v, **options._asdict()}
    outputs = {"out": out, "lse": lse, "the state": state}
    if cache is not None:
        inputs |= {f"cache.{name}": value for name, value in cache._asdict().items() if name != "state"}
        if k is not None:
            outputs |= {name: inputs.pop(name) for name in ("cache.k", "cache.v")}
    set_buffers(inputs, outputs)

    def allocate_nans(size):
        workspace = allocate(size)
        workspace.view(torch.uint8).fill_(0xFF)
        set_buffers(inputs, outputs | {"the workspace": workspace})
        return workspace

    try:
        _attend(q, k, v, out, lse, options, cache, backend, stream, state, allocate and allocate_nans)
    except RuntimeError:
        if state is not None:
            state.zero_()  # a launch that was cut short leaves counters behind, which would fail later tests too
        raise


def _checked_merge(outs, lses, out, lse, backend, stream):
    parts = {f"{name}[{i}]": part for name, each in [("outs", outs), ("lses", lses)] for i, part in enumerate(each)}
    set_buffers(parts, {"out": out, "lse": lse})
    _merge(outs, lses, out, lse, backend, stream)


@contextmanager
def emulate(backend: str, *, seed: int = 0, sms: int = 4) -> Iterator[None]:
    """Runs calls on host tensors with that CUDA backend, on a made-up GPU. A fault in a kernel raises RuntimeError.

    The seed decides the order of CTAs, warps and lanes. Kernels may touch only the tensors of their own call.
    """
    _core.attach_host_gpu(emulated_gpu(ARCHS[backend], sms, seed))
    try:
        with foveal.use_backend(backend), mock.patch.multiple(_core, attend=_checked_attend, merge=_checked_merge):
            yield
    finally:
        _core.attach_host_gpu(0)

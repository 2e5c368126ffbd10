"""Runs the GPU kernels on the host. docs/reference/testing.md says what the emulator models and what it catches."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

import foveal
from emulator.library import emulated_gpu, set_buffers
from foveal import _core
from foveal._runtime._arguments import CACHE_POOLS

ARCHS = {"cuda-hopper": 90, "cuda-portable": 86}
_attend, _merge, _write_cache, _find_prefixes = _core.attend, _core.merge, _core.write_cache, _core.find_prefixes


def _checked_attend(q, k, v, out, lse, options, backend, stream, allocate):
    written = ("status", "out_block_scales", *(() if k is None else CACHE_POOLS))
    inputs = {"q": q, "k": k, "v": v, **options}
    outputs = {"out": out, "lse": lse} | {name: inputs.pop(name, None) for name in written}
    set_buffers(inputs, outputs)

    def allocate_nans(size):
        workspace = allocate(size)
        workspace.view(torch.uint8).fill_(0xFF)
        set_buffers(inputs, outputs | {"the workspace": workspace})
        return workspace

    _attend(q, k, v, out, lse, options, backend, stream, allocate and allocate_nans)


def _checked_write_cache(k, v, slots, options, backend, stream):
    inputs = {"k": k, "v": v, "slots": slots, **options}
    outputs = {name: inputs.pop(name, None) for name in ("status", *CACHE_POOLS)}
    set_buffers(inputs, outputs)
    _write_cache(k, v, slots, options, backend, stream)


def _checked_find_prefixes(table, lengths, page_size, prefixes, backend, stream):
    set_buffers({"table": table, "lengths": lengths}, {"prefixes": prefixes})
    _find_prefixes(table, lengths, page_size, prefixes, backend, stream)


def _checked_merge(outs, lses, out, lse, backend, stream):
    parts = {f"{name}[{i}]": part for name, each in [("outs", outs), ("lses", lses)] for i, part in enumerate(each)}
    set_buffers(parts, {"out": out, "lse": lse})
    _merge(outs, lses, out, lse, backend, stream)


@contextmanager
def emulate(backend: str, *, seed: int = 0, sms: int = 4, arch: int | None = None) -> Iterator[None]:
    """Runs calls on host tensors with that CUDA backend, on a made-up GPU. A fault in a kernel raises RuntimeError.

    The seed decides the order of CTAs, warps and lanes. Kernels may touch only the tensors of their own call.
    `arch=89` gives the portable kernels a GPU with FP8.
    """
    _core.attach_host_gpu(emulated_gpu(arch or ARCHS[backend], sms, seed))
    checked = {"attend": _checked_attend, "merge": _checked_merge, "write_cache": _checked_write_cache}
    checked["find_prefixes"] = _checked_find_prefixes
    try:
        with foveal.use_backend(backend), mock.patch.multiple(_core, **checked):
            yield
    finally:
        _core.attach_host_gpu(0)

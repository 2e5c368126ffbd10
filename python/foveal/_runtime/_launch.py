"""Runs a call on real torch tensors: allocates its results, and on a GPU supplies its stream, workspace and status."""

import functools
from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal._runtime import _backend, _results
from foveal._runtime._arguments import BLOCK_SCALES, CACHE_POOLS, Array, Options, OutAndLse, lse_shape, prefixes_shape


def new_status(like: Tensor) -> Tensor:
    return like.new_zeros(1, dtype=torch.int32)


def is_capturing(device: int) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def _shared_status(device: int) -> Tensor:
    with torch.inference_mode(False):  # it outlives the mode, and a caller may clear it
        shared: Tensor = _core.shared_status(device)
    return shared


def status(device: torch.device | str = "cuda") -> Tensor:
    """What `KVCache.status` is, for all of the device's calls that have no KVCache, compiled and captured ones too."""
    return _shared_status(_device_index(torch.empty(0, device=device)))[0]


def _current_stream(device: int) -> int:
    # torch.cuda.current_stream() builds an object, which takes microseconds.
    return torch._C._cuda_getCurrentRawStream(device) if device >= 0 else 0


def _device_index(tensor: Tensor) -> int:
    return tensor.get_device() if tensor.is_cuda else -1


def to_host(arguments: Any, device: torch.device) -> Any:
    """Copies the tensors in `arguments` for the reference, which reads host memory. Views of one storage stay so."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: copy(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            return [copy(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.device != device:
            raise ValueError(f"a tensor is on {value.device}, but the first is on {device}; move them to one device")
        storage = value.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone() if device.type == "cpu" else storage.cpu()
        view = torch.empty(0, dtype=value.dtype, device="cpu")
        return view.set_(storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride())

    return copy(arguments)


def attend(q: Tensor, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> OutAndLse:
    is_usual = out is None and not return_lse and "out_dtype" not in options and BLOCK_SCALES[0] not in options
    if is_usual and (likeness := _core.result_likeness(q, options.get("cache.v", v))):
        # torch takes longer to parse a keyword, and longer still for a shape.
        out = torch.empty_like(q) if likeness == 2 else torch.empty_like(q, memory_format=torch.contiguous_format)
    else:
        out, lse = _results.allocate(q, v, options, return_lse, out, lse)
    backend = _backend.chosen.get()
    device = q.get_device() if q.is_cuda else -1
    if (checker := _backend.checker.get()) and backend != _backend.REFERENCE:
        checker.attend(q, k, v, out, lse, options)
    elif device < 0 and backend < _backend.CUDA_PORTABLE:
        _core.attend(q, k, v, out, lse, options, backend, 0, None)
    elif backend == _backend.REFERENCE:
        _attend_on_host(q, k, v, out, lse, options)
    else:
        stream = _current_stream(device)
        if "status" not in options:
            options["status"] = _shared_status(device)
        _core.attend(q, k, v, out, lse, options, backend, stream, lambda size: q.new_empty(size, dtype=torch.bool))
    return out, lse


def _attend_on_host(
    q: Tensor, k: Tensor | None, v: Tensor | None, out: Tensor, lse: Tensor | None, options: Options
) -> None:
    host_q, host_k, host_v, host_out, host_lse, host_options = to_host((q, k, v, out, lse, options), q.device)
    _core.attend(host_q, host_k, host_v, host_out, host_lse, host_options, _backend.REFERENCE, 0, None)
    _results.deliver(host_out, out)
    if lse is not None:
        lse.copy_(host_lse)
    for name in options.keys() & ("out_block_scales", *(() if k is None else CACHE_POOLS)):
        options[name].copy_(host_options[name])


def write_cache(k: Tensor, v: Tensor | None, slots: Tensor, options: Options) -> None:
    backend, device = _backend.chosen.get(), _device_index(k)
    if backend == _backend.REFERENCE:
        host_k, host_v, host_slots, host_options = to_host((k, v, slots, options), k.device)
        _core.write_cache(host_k, host_v, host_slots, host_options, backend, 0)
        for name in options.keys() & CACHE_POOLS:
            options[name].copy_(host_options[name])
    elif checker := _backend.checker.get():
        checker.write_cache(k, v, slots, options)
    else:
        if "status" not in options:
            options["status"] = _shared_status(device)
        _core.write_cache(k, v, slots, options, backend, _current_stream(device))


def new_prefixes(table: Tensor) -> Tensor:
    return table.new_empty(prefixes_shape(table), dtype=torch.int32)


def find_prefixes(table: Tensor, lengths: Tensor, page_size: int, out: Tensor | None = None) -> Tensor:
    out, backend = new_prefixes(table) if out is None else out, _backend.chosen.get()
    if backend == _backend.REFERENCE and table.is_cuda:
        return out.copy_(find_prefixes(table.cpu(), lengths.cpu(), page_size, torch.empty_like(out, device="cpu")))
    _core.find_prefixes(table, lengths, page_size, out, backend, _current_stream(_device_index(table)))
    return out


def explain(q: Tensor, k: Array, v: Array, options: Options, return_lse: bool, out: Array, lse: Array) -> str:
    out, lse = _results.allocate(q, v, options, return_lse, _results.take_target(out, options), lse)
    backend = _backend.chosen.get()
    arguments = (q, k, v, out, lse, options)
    if backend == _backend.REFERENCE and q.is_cuda:
        arguments = to_host(arguments, q.device)
    return _core.explain(*arguments, backend)


def merge(outs: list[Tensor], lses: list[Tensor], out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    first = outs[0]
    out = first.new_empty(first.shape) if out is None else out
    lse = first.new_empty(lse_shape(first), dtype=torch.float32) if lse is None else lse
    backend = _backend.chosen.get()
    if backend == _backend.REFERENCE and first.is_cuda:
        host_outs, host_lses, host_out, host_lse = to_host((outs, lses, out, lse), first.device)
        _core.merge(host_outs, host_lses, host_out, host_lse, backend, 0)
        return out.copy_(host_out), lse.copy_(host_lse)
    if checker := _backend.checker.get():
        checker.merge(outs, lses, out, lse)
    else:
        _core.merge(outs, lses, out, lse, backend, _current_stream(_device_index(first)))
    return out, lse

"""Decode steps as CUDA graphs. A graph holds the addresses of a cache and the weights, and is dropped if they move."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers.cache_utils import Cache

from foveal._runtime import _backend
from foveal.transformers import _stock
from foveal.transformers._snapshot import Snapshot
from foveal.transformers._store import Store

_capturing = threading.Lock()  # torch allows one capture at a time
# The modules of these packages keep all their state in attributes, which a snapshot sees.
_KNOWN_PACKAGES = ("torch.", "transformers.", "kernels.", "peft.")
_CONSTANTS = (type(None), bool, int, float, str)
_Run = Callable[[dict[str, Any]], Any]


def warn(reason: str) -> None:
    warnings.warn(f"the fused model runs without CUDA graphs while {reason}", stacklevel=3)


def unsupported_reason(snapshot: Snapshot) -> str | None:
    """Why steps cannot be replayed. A replay runs no Python, so whatever affects a step must be in the snapshot."""
    decoder, *inner = snapshot.modules  # the decoder's own hooks and wrappers run outside the graph
    if not _stock.is_stock(type(decoder).forward):
        return f"its {type(decoder).__name__} has a forward pass whose code is unknown"
    for module in inner:
        if not type(module).__module__.startswith(_KNOWN_PACKAGES):
            return f"it has a {type(module).__name__}, whose code is unknown"
        is_adapter = type(module).__module__.startswith("peft.") and not _stock.has_own_forward(module)
        is_container = type(module).forward is torch.nn.Module.forward
        if _stock.has_hooks(module) or not (is_adapter or is_container or _stock.has_stock_forward(module)):
            return f"its {type(module).__name__} has a hook or a replaced forward pass"
    return None if snapshot.knows_addresses else "it has weights of a tensor subclass"


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class _HostTraffic(TorchDispatchMode):
    """Notes an op that reads a value on the host or copies one from there. A capture would fail at such an op."""

    op: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        name = func.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            waits = any(x is not None and x.dtype == torch.bool for x in args[1])
        elif name in ("_to_copy", "copy_"):
            waits = len({x.device for x in tensors}) > 1
        elif name == "lift_fresh":
            waits = not result.is_cpu
        elif name == "_grouped_mm":  # where torch has no kernel for it, it reads the groups' sizes and loops
            waits = result.is_cuda and (result.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] != 9)
        elif func.namespace not in ("aten", "prim", "foveal"):  # a mode does not see what a custom op calls
            waits = True
        else:
            waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if waits:
            self.op = name
        return result


class Graph:
    """It keeps no reference to the cache, which owns it."""

    def __init__(self, snapshot: Snapshot, run: _Run, inputs: dict[str, Any], capacity: int) -> None:
        self.snapshot, masks = snapshot, _masks_of(inputs)
        leaves, layout = _flatten(inputs)
        static = list(leaves)
        with torch.inference_mode(False):
            for index, x in enumerate(leaves):
                if isinstance(x, Tensor):  # a mask gets a column for each token that the cache has room for
                    static[index] = x.new_ones((*x.shape[:-1], capacity) if id(x) in masks else x.shape)
        self._inputs = [x for x in static if isinstance(x, Tensor)]
        self._copy_inputs(inputs)

        # A run before the replay writes the same cache slots, since no length advances.
        with _HostTraffic() as traffic:  # type: ignore[no-untyped-call]
            run(tree_unflatten(static, layout))
        self.reason = traffic.op and f"its step calls {traffic.op}, which may wait for the device"
        if not self.reason:
            self._replay, out = _capture(lambda: run(tree_unflatten(static, layout)))
            outputs, self._layout = _flatten(out)
            self._outputs = [Cache if isinstance(x, Cache) else x for x in outputs]

    def _copy_inputs(self, inputs: dict[str, Any]) -> None:
        tensors = (x for x in _flatten(inputs)[0] if isinstance(x, Tensor))
        for static, given in zip(self._inputs, tensors, strict=True):
            (static if static.shape == given.shape else static[..., : given.shape[-1]]).copy_(given)

    def replay(self, inputs: dict[str, Any]) -> Any:
        self._copy_inputs(inputs)
        self._replay()
        cache = next(x for x in inputs.values() if isinstance(x, Cache))
        outputs = [cache if x is Cache else x.clone() if isinstance(x, Tensor) else x for x in self._outputs]
        return tree_unflatten(outputs, self._layout)


def _flatten(values: Any) -> tuple[list[Any], Any]:
    return tree_flatten(values, is_leaf=lambda x: isinstance(x, Cache))


def _masks_of(inputs: dict[str, Any]) -> set[int]:
    """The ids of the padding, or of the row that a vision-language model has made for each type of layer."""
    mask = inputs.get("attention_mask")
    if isinstance(mask, dict):
        return {id(x) for x in mask.values() if x is not None and x.dtype == torch.bool}
    return {id(mask)} if mask is not None and mask.ndim == 2 else set()


def _kind_of(inputs: dict[str, Any], device: torch.device) -> Any:
    """What a graph depends on among a step's inputs. None if a replay could not follow one of them."""
    (leaves, layout), masks = _flatten(inputs), _masks_of(inputs)
    kinds: list[Any] = [layout]
    for x in leaves:
        if type(x) is Tensor and x.device == device and (x.ndim < 4 or id(x) in masks) and not x.requires_grad:
            kinds.append((x.shape[:-1] if id(x) in masks else x.shape, x.dtype))
        elif isinstance(x, _CONSTANTS):
            kinds.append(x)
        elif not isinstance(x, Cache):
            return None
    return tuple(kinds)


def replay(store: Store, snapshot: Snapshot, run: _Run, inputs: dict[str, Any]) -> Any:
    """None if no graph can serve the step. A store has one for each kind of step since the model last changed."""
    graphs, device = store.graphs, store.lengths.device
    if any(graph.snapshot is not snapshot for graph in graphs.values()):
        graphs.clear()
    if (kind := _kind_of(inputs, device)) is None:
        return None
    with _on(device) as stream, torch.no_grad():
        key = kind, _backend.chosen.get(), stream
        if (graph := graphs.get(key)) is None:
            with _capturing:
                graph = graphs[key] = Graph(snapshot, run, inputs, store.capacity)
            if graph.reason:
                warn(graph.reason)
        return None if graph.reason else graph.replay(inputs)


@contextmanager
def _on(device: torch.device) -> Iterator[torch.cuda.Stream]:
    with torch.cuda.device(device):
        yield torch.cuda.current_stream()


def _capture(step: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """Returns the replay, and the outputs that it writes."""
    stream = _capture_stream(torch.cuda.current_stream())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # each stream has workspaces of its own, which a capture cannot allocate
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        out = step()
    return graph.replay, out


@cache
def _capture_stream(replays_on: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen. Only graphs that cannot overlap may share one."""
    return torch.cuda.Stream(replays_on.device)

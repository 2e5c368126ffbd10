"""Decode steps as CUDA graphs. A graph holds the addresses of a cache and the weights, and is dropped if they move."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers.cache_utils import Cache

from foveal._runtime import _backend
from foveal.transformers import _stock
from foveal.transformers._capture import CaptureError, capture
from foveal.transformers._snapshot import Snapshot
from foveal.transformers._store import Store

_capturing = threading.Lock()  # torch allows one capture at a time
_replaying = threading.Lock()  # graphs share their memory, so a replay's outputs last only until the next replay
# The modules of these packages keep all their state in attributes, which a snapshot sees.
_KNOWN_PACKAGES = ("torch.", "transformers.", "kernels.", "peft.")
_CONSTANTS = (type(None), bool, int, float, str)
_STEPS_THAT_PAY = 3  # a capture costs about as much as two steps without a graph
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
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


class _Watch(TorchDispatchMode):
    """Notes an op at which a capture would fail: it reads a value on the host, copies one from there, or is random."""

    reason: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # inference mode hands these over whole, and only their parts have tags
                return func._op_dk(_COMPOSITE, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        name = func.overloadpacket.__name__
        crosses_devices = len({x.device for x in tensors}) > 1
        if name in ("index", "index_put", "index_put_"):  # these copy an index or a value from the host themselves
            waits = crosses_devices or any(x is not None and x.dtype == torch.bool for x in args[1])
        elif name in ("_to_copy", "copy_"):
            waits = crosses_devices
        elif name == "lift_fresh":
            waits = not result.is_cpu
        elif name == "_grouped_mm":  # where torch has no kernel for it, it reads the groups' sizes and loops
            waits = result.is_cuda and (result.dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] != 9)
        elif func.namespace not in ("aten", "prim", "foveal"):  # a mode does not see what a custom op calls
            waits = True
        else:
            waits = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if waits:
            self.reason = f"its step calls {name}, which may wait for the device"
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.reason = f"its step calls {name}, which draws random numbers"
        return result


class _Rehearsals(threading.local):
    """For each state of a model and each kind of step, why no graph can serve it, or None.

    A rehearsal costs ten steps or more, so later caches go without. It also makes a thread's handle of cuBLAS.
    """

    def __init__(self) -> None:
        self.reasons: WeakKeyDictionary[Snapshot, dict[Any, str | None]] = WeakKeyDictionary()


_rehearsals = _Rehearsals()


class Graph:
    """It keeps no reference to the cache, which owns it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.is_prepared = snapshot, False
        self.steps = 0  # of its kind, before it was prepared
        self.reason: str | None = None

    def prepare(self, key: Any, run: _Run, inputs: dict[str, Any], capacity: int) -> None:
        reasons = _rehearsals.reasons.setdefault(self.snapshot, {})
        (leaves, layout), masks = _flatten(inputs), _masks_of(inputs)
        static = list(leaves)
        with torch.inference_mode(False):
            for index, x in enumerate(leaves):
                if isinstance(x, Tensor):  # a mask gets a column for each token that the cache has room for
                    static[index] = x.new_ones((*x.shape[:-1], capacity) if id(x) in masks else x.shape)
        self._inputs = [x for x in static if isinstance(x, Tensor)]
        self._copy_inputs(leaves)

        def step() -> Any:
            return run(tree_unflatten(static, layout))

        self.reason = reasons[key] if key in reasons else _obstacle_in(step)
        if not self.reason:
            self.reason = self._capture(step)
        reasons[key], self.is_prepared = self.reason, True

    def _capture(self, step: Callable[[], Any]) -> str | None:
        """A rehearsal sees neither what a kernel's own host code calls, nor what other threads will."""
        try:
            self._replay, out = capture(step)
        except CaptureError as error:
            warnings.warn(f"a capture of the fused model failed, so such steps run without one: {error}", stacklevel=2)
            return "a capture of its step has failed"
        outputs, self._layout = _flatten(out)
        self._outputs = [Cache if isinstance(x, Cache) else x for x in outputs]
        return None

    def _copy_inputs(self, leaves: list[Any]) -> None:
        for static, given in zip(self._inputs, (x for x in leaves if isinstance(x, Tensor)), strict=True):
            (static if static.shape == given.shape else static[..., : given.shape[-1]]).copy_(given)

    def replay(self, leaves: list[Any]) -> Any:
        self._copy_inputs(leaves)
        cache = next(x for x in leaves if isinstance(x, Cache))
        with _replaying:
            self._replay()
            outputs = [cache if x is Cache else x.clone() if isinstance(x, Tensor) else x for x in self._outputs]
        return tree_unflatten(outputs, self._layout)


def _obstacle_in(step: Callable[[], Any]) -> str | None:
    """A run before the replay writes the same cache slots, since no length advances."""
    watch = _Watch()  # type: ignore[no-untyped-call]
    with watch:
        step()
    return watch.reason


def _flatten(values: Any) -> tuple[list[Any], Any]:
    return tree_flatten(values, is_leaf=lambda x: isinstance(x, Cache))


def _masks_of(inputs: dict[str, Any]) -> set[int]:
    """The ids of the padding, or of the row that a vision-language model has made for each type of layer."""
    mask = inputs.get("attention_mask")
    if isinstance(mask, dict):
        return {id(x) for x in mask.values() if x is not None and x.dtype == torch.bool}
    return {id(mask)} if mask is not None and mask.ndim == 2 else set()


def _kind_of(leaves: list[Any], masks: set[int], device: torch.device) -> Any:
    """What a graph depends on among a step's inputs. None if a replay could not follow one of them."""
    kinds: list[Any] = []
    for x in leaves:
        if type(x) is Tensor and x.device == device and (x.ndim < 4 or id(x) in masks) and not x.requires_grad:
            kinds.append((x.shape[:-1] if id(x) in masks else x.shape, x.dtype))
        elif isinstance(x, _CONSTANTS):
            kinds.append(x)
        elif not isinstance(x, Cache):
            return None
    return tuple(kinds)


def is_observed() -> bool:
    """Whether a mode of torch, the reference backend or `cross_check` must see each op, which a replay would skip."""
    if _backend.chosen.get() == _backend.REFERENCE or _backend.checker.get() or torch._C._len_torch_dispatch_stack():
        return True
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def replay(store: Store, snapshot: Snapshot, run: _Run, inputs: dict[str, Any], is_asked: bool) -> Any:
    """None if no graph can serve the step. A store has one for each kind of step since the model last changed.

    Unless graphs were asked for, there is no warning, and a capture waits until it is likely to pay.
    """
    graphs, device = store.graphs, store.lengths.device
    if any(graph.snapshot is not snapshot for graph in graphs.values()):
        graphs.clear()
    leaves, layout = _flatten(inputs)
    if (kind := _kind_of(leaves, _masks_of(inputs), device)) is None:
        return None
    with _on(device) as stream, torch.no_grad():
        key = layout, kind, _backend.chosen.get(), stream
        if (graph := graphs.get(key)) is None:
            graph = graphs[key] = Graph(snapshot)
        if not graph.is_prepared:
            graph.steps += 1
            if not is_asked and max(graph.steps, store.expected_length - store.length) < _STEPS_THAT_PAY:
                return None
            with _capturing:
                graph.prepare(key, run, inputs, store.capacity)
            if graph.reason and is_asked:
                warn(graph.reason)
        return None if graph.reason else graph.replay(leaves)


@contextmanager
def _on(device: torch.device) -> Iterator[torch.cuda.Stream]:
    with torch.cuda.device(device):
        yield torch.cuda.current_stream()

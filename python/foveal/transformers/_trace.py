"""Follows tensors through a forward pass: which step made each one, and whether anything else read it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(eq=False)
class Event:
    """A call of a function, or of a module with no children."""

    callee: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[Tensor]
    versions: list[int]


def tensors_of(*values: Any) -> list[Tensor]:
    """The plain tensors among the values and their containers."""
    found = []
    for x in values:
        if isinstance(x, tuple | list | dict):
            found += tensors_of(*(x.values() if isinstance(x, dict) else x))
        elif type(x) is Tensor and x.layout == torch.strided and x.numel() > 0:
            found.append(x)
    return found


def memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return tensor.untyped_storage().data_ptr()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version  # outside its mode, an inference tensor is read-only


def is_same_view(a: Tensor, b: Tensor) -> bool:
    strides = [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in (a, b)]
    return (a.data_ptr(), a.shape, a.dtype) == (b.data_ptr(), b.shape, b.dtype) and strides[0] == strides[1]


class Trace(TorchFunctionMode):
    """It keeps the outputs of all events alive, so that an address names one tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self._makers: dict[int, Event] = {}
        self._reads: Counter[int] = Counter()
        self._touched: set[int] = set()
        self._depth = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._depth:
            return func(*args, **kwargs or {})
        watched = [(x, version_of(x)) for x in tensors_of(args, kwargs) if memory_of(x) in self._makers]
        result = func(*args, **kwargs or {})
        for x, version in watched:
            results = {memory_of(each) for each in tensors_of(result)}
            if version_of(x) != version or results - {memory_of(x)}:  # neither a view nor a size reads values
                self._reads[memory_of(x)] += 1
            if version_of(x) != version or not (result is x or isinstance(result, torch.dtype | torch.device)):
                self._touched.add(memory_of(x))
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def run(self, callee: Any, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Calls `function` as one event. An input that it returns, as dropout does, has only passed through."""
        if self._depth:
            return function(*args, **keywords)
        with self.paused():
            result = function(*args, **keywords)
            inputs, outputs = set(map(memory_of, tensors_of(args, keywords))), tensors_of(result)
            new = set(map(memory_of, outputs)) - inputs
            if new or not outputs:
                self._reads.update(inputs & self._makers.keys())
                self.events.append(Event(callee, args, keywords, outputs, [version_of(x) for x in outputs]))
                self._makers.update(dict.fromkeys(new, self.events[-1]))
        return result

    def maker_of(self, tensor: Tensor) -> Event | None:
        """The event whose output the tensor views, unless that output has been written since."""
        event = self._makers.get(memory_of(tensor))
        return event if event and [version_of(x) for x in event.outputs] == event.versions else None

    def reads_of(self, tensor: Tensor) -> int:
        return self._reads[memory_of(tensor)]

    def is_touched(self, tensor: Tensor) -> bool:
        """Whether code outside all events has read the tensor, viewed it or asked for its shape."""
        return memory_of(tensor) in self._touched

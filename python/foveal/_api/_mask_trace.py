"""Records all that the value of a mask_mod depends on, so that a conversion is reused only while it is right.

FlexAttention calls mask_mod anew each time, so its closure, its globals and the tensors in them may change between
calls. A mask_mod cannot branch on its arguments, and so one run shows every op, constant and tensor that it uses.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class MaskTrace(TorchDispatchMode):
    """Runs a mask_mod on one score.

    Attributes:
        steps: each op with its constants, and with a number for each tensor.
        captured: the tensors that it read and did not make.
    """

    def __init__(self, mask_mod: Callable[..., Tensor], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        arguments = torch.zeros(4, dtype=torch.int64, device=device).unbind()
        self.steps: list[Any] = []
        self.captured: list[Tensor] = []
        self._tensors = list(arguments)  # kept alive, so that no id is used twice
        self._numbers = {id(x): number for number, x in enumerate(arguments)}
        self._read: set[int] = set()
        with self:
            result = mask_mod(*arguments)
        self.steps.append(self._describe(result))
        self.reads_batch, self.reads_head = 0 in self._read, 1 in self._read

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        self.steps.append((op, self._describe(args), self._describe(list(kwargs.items()))))
        results = op(*args, **kwargs)
        for x in results if isinstance(results, tuple | list) else (results,):
            if isinstance(x, Tensor):
                self._add(x)
        return results

    def _add(self, x: Tensor) -> None:
        self._numbers[id(x)] = len(self._tensors)
        self._tensors.append(x)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if not isinstance(value, Tensor):
            return repr(value)  # which tells 1 from 1.0 and True
        if id(value) not in self._numbers:
            self.captured.append(value)
            self._add(value)
        self._read.add(self._numbers[id(value)])
        return self._numbers[id(value)]

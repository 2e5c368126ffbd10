"""Stand-ins with which a layer's `result * torch.sigmoid(gate)` becomes the kernel's `gate`.

A layer names its gate only after its attention call, so the call waits for that product. The stand-ins are no tensors:
any use of them that is not written here raises, and the probe then leaves the gate in the layer.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Sigmoid:
    """Of a gate, and not computed."""

    def __init__(self, gate: Tensor) -> None:
        self.gate = gate

    def unsqueeze(self, dim: int) -> "Sigmoid":
        return Sigmoid(self.gate.unsqueeze(dim))

    def __mul__(self, result: Any) -> Tensor:
        if not isinstance(result, Result):
            raise TypeError("a fused layer multiplies its gate by something other than the result of its attention")
        return result * self


class Result:
    """Of an attention call that has not run. `attend` takes the gate, and returns [B, S, H, Dv]."""

    def __init__(self, attend: Callable[[Tensor], Tensor], made: tuple[int, ...], seen: tuple[int, ...]) -> None:
        """`made` is the shape that the kernel writes, and `seen` the one that the layer has given it since."""
        self._attend, self._made, self._seen = attend, made, seen

    def reshape(self, *shape: int) -> "Result":
        rest = math.prod(self._made) // math.prod([size for size in shape if size != -1])
        return Result(self._attend, self._made, tuple(rest if size == -1 else size for size in shape))

    view = reshape

    def contiguous(self) -> "Result":
        return self

    def __mul__(self, factor: Any) -> Tensor:
        if not isinstance(factor, Sigmoid):
            raise TypeError("a fused layer multiplies the result of its attention by something other than its gate")
        gate = factor.gate
        if gate.shape == self._seen:
            gate = gate.reshape(self._made)
        elif self._seen != self._made or gate.shape != (*self._made[:-1], 1):
            raise TypeError("a fused layer's gate has neither a value for each channel nor one for each head")
        out = self._attend(gate).reshape(self._seen)
        return out if out.dtype == gate.dtype else out.to(torch.promote_types(out.dtype, gate.dtype))


def result_of(attend: Callable[[Tensor], Tensor], q: Tensor, v: Tensor) -> Result:
    """q and v are [B, heads, tokens, channels]."""
    shape = q.shape[0], q.shape[2], q.shape[1], v.shape[3]
    return Result(attend, shape, shape)


class _Torch:
    """What the layer's `forward` finds under the name `torch`."""

    sigmoid = Sigmoid

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


STAND_INS = {"torch": _Torch()}

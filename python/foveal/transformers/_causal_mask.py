"""A causal mask that transformers can pass around as a 4-D tensor, and whose Sq x Sk values are built only if read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

_LAYOUT = ("size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "_is_view")
_VIEWS = tuple(getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real"))
_ALL = slice(None)


class Band(NamedTuple):
    keys: int  # the last query lines up with the last of these; a static cache has more slots
    window: int | None
    padding: Tensor | None  # bool [B, 1, 1, keys], True for a token

    def dense(self, shape: tuple[int, ...], device: Any) -> Tensor:
        own = torch.arange(self.keys - shape[2], self.keys, device=device)[:, None]
        key = torch.arange(shape[3], device=device).expand(shape)
        seen = key <= own if self.window is None else (key <= own) & (key > own - self.window)
        return seen if self.padding is None else seen & pad(self.padding, (0, shape[3] - self.keys))


class CausalMask(Tensor):
    """To all other code it is the bool [B, 1, Sq, Sk] mask that "sdpa" would get. The backend reads `band` instead."""

    band: Band | None  # None once the values are built, since their reader may also write them
    _built: Tensor

    @staticmethod
    def of(band: Band, shape: tuple[int, ...], device: Any) -> Tensor:
        stand_in = torch.ones((), dtype=torch.bool, device=device).expand(shape)
        if type(stand_in) is not Tensor:  # torch.export's fake tensors take no subclass
            return band.dense(shape, device)
        mask = stand_in.as_subclass(CausalMask)
        mask.band = band
        return mask

    def dense(self) -> Tensor:
        if self.band is not None:
            self._built, self.band = self.band.dense(self.shape, self.device), None
        return self._built

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _reads_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    # Models apply these to a mask on its way to a layer, so they must keep the band.

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        target = torch.empty(0, dtype=torch.bool, device=self.device).to(*args, **kwargs)
        if self.band is None or target.dtype != torch.bool:
            return self.dense().to(*args, **kwargs)
        keys, window, padding = self.band
        return self.of(Band(keys, window, None if padding is None else padding.to(target)), self.shape, target.device)

    def __getitem__(self, index: Any) -> Tensor:
        """Gemma 4 drops its first queries."""
        if self.band is not None and isinstance(index, tuple) and len(index) == 4:
            rows = index[2]
            if all(isinstance(x, slice) for x in index) and index == (_ALL, _ALL, slice(rows.start, None), _ALL):
                shape = torch.empty(self.shape, device="meta")[index].shape
                return self.of(self.band, shape, self.device)
        return self.dense()[index]


def _reads_values(func: Callable[..., Any]) -> bool:
    """Models and Dynamo ask a mask for much that is not its values."""
    name = func.__name__
    if name == "__get__":
        return func in _VIEWS
    return not (name in _LAYOUT or name.startswith("is_"))

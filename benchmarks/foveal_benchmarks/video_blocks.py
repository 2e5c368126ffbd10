"""The blocks of keys that each block of a video's queries sees, and the check of a result."""

import math
from functools import cached_property

import torch
from torch import Tensor

from foveal._tools import oracle
from foveal._tools.bench.inputs import MOST_EIGHT_BIT_ERROR, spread

BLOCK = 64  # tokens in a tile of the video, and in a block of Sol-Attn
CHECKED_BLOCKS = 4  # of each head's queries


class Blocks:
    """`keep` is bool [H, blocks of queries, blocks of keys], for a q, k and v of [1, S, H, D] in whole blocks."""

    def __init__(self, qkv: tuple[Tensor, ...], keep: Tensor) -> None:
        self.qkv, self.keep = qkv, keep.to(qkv[0].device).contiguous()
        self.size = qkv[0].shape[1] // keep.shape[1]

    def lists(self) -> tuple[Tensor, Tensor]:
        """int32 counts [1, H, blocks], and indices [1, H, blocks, blocks] that begin with the kept blocks, in order."""
        keep = self.keep[None].int()
        return keep.sum(-1, dtype=torch.int32), keep.argsort(dim=-1, descending=True, stable=True).int()

    def error(self, out: Tensor, in_eight_bits: bool = False) -> tuple[float, float]:
        """The relative L2 error on a sample of every head's queries, and the most that is allowed there."""
        rows, exact, limit = self._sample
        found = torch.stack([out[0, each, head] for head, each in enumerate(rows)])
        error = float((found - exact).norm() / exact.norm()) if out.isfinite().all() else math.inf
        return error, MOST_EIGHT_BIT_ERROR if in_eight_bits else limit

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, float]:
        blocks = self._checked_blocks().to(self.keep.device)
        rows = (self.size * blocks[..., None] + torch.arange(self.size, device=blocks.device)).flatten(1)

        def attend(head: int, dtype: torch.dtype) -> Tensor:
            q, k, v = (x[:, :, head, None].to(dtype) for x in self.qkv)
            keys = self._seen(k, v, self.keep[head, rows[head] // self.size])
            return oracle.attend(q[:, rows[head]], *keys).out[0, :, 0]

        exact, plain = (
            torch.stack([attend(head, dtype) for head in range(len(rows))])
            for dtype in (torch.float64, self.qkv[0].dtype)
        )
        return rows, exact, oracle.allowed_error(plain, exact) / float(exact.norm())

    def _checked_blocks(self) -> Tensor:
        return spread(self.keep.shape[1], CHECKED_BLOCKS).expand(len(self.keep), -1)

    def _seen(self, k: Tensor, v: Tensor, keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The oracle's k, v and mask, from a row of `keep` for each query."""
        return k, v, keep.repeat_interleave(self.size, -1)


class SolBlocks(Blocks):
    """Those that the contract's rule makes exact. Any other block counts as copies of its means."""

    def __init__(self, qkv: tuple[Tensor, ...], tau: float) -> None:
        q, k = (_means(x.double())[0].transpose(0, 1) for x in qkv[:2])
        c = q / math.sqrt(q.shape[-1]) / math.log(2)
        variance, mean = torch.var_mean(k, 1, correction=0, keepdim=True)
        self._excess = c @ (k - mean).mT / (c.square() @ variance.mT + 1e-6).sqrt() - tau
        numbers = torch.arange(k.shape[1], device=k.device)
        super().__init__(qkv, (self._excess > 0) | ((numbers[:, None] - numbers).abs() <= 1))

    def _checked_blocks(self) -> Tensor:
        """Those whose choices are clearest, since a backend may choose either way within rounding of the threshold."""
        return self._excess.abs().amin(-1).topk(CHECKED_BLOCKS).indices

    def _seen(self, k: Tensor, v: Tensor, keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        copies = torch.cat([keep.repeat_interleave(BLOCK, -1), BLOCK * ~keep], -1)
        return torch.cat([k, _means(k)], 1), torch.cat([v, _means(v)], 1), copies.log()


def _means(x: Tensor) -> Tensor:
    return x.reshape(1, -1, BLOCK, *x.shape[2:]).mean(2)


def at_random(heads: int, blocks: int, share: float) -> Tensor:
    """Every block of queries keeps as many."""
    return torch.rand(heads, blocks, blocks).argsort(-1) < round(share * blocks)


def in_window(heads: int, grid: tuple[int, ...], window: tuple[int, ...]) -> Tensor:
    """Both are in tiles, and a tile's tokens are consecutive. At an edge the window moves inward and keeps its size."""
    tiles, sizes = torch.cartesian_prod(*map(torch.arange, grid)), torch.tensor(window)
    first = (tiles - sizes // 2).clamp(min=0).minimum(torch.tensor(grid) - sizes)[:, None]
    return ((tiles >= first) & (tiles < first + sizes)).all(-1).expand(heads, -1, -1)

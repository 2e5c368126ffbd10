"""Random inputs for a workload, and the check of a result."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from foveal.bench.workloads import Workload

PAGE_SIZE = 16
ROTATED_BYTES = 300_000_000  # of caches that decode visits in turn, so that no processor cache holds the next one
MOST_COPIES = 256


@dataclass(frozen=True)
class Step:
    """What a decode step is given before RoPE and the append."""

    q: Tensor
    k: Tensor
    v: Tensor
    k_pages: Tensor  # [pages, PAGE_SIZE, Hkv, D]
    v_pages: Tensor
    page_table: Tensor
    stored: Tensor
    rope_table: Tensor


class Inputs:
    """Tensors are [B, S, H, D]. For decode, `q`, `k` and `v` are what `step` comes to after RoPE and the append."""

    def __init__(self, workload: Workload, dtype: torch.dtype, rotated_bytes: int = ROTATED_BYTES) -> None:
        self.workload, self.dtype, self.device = workload, dtype, workload.device
        w = workload
        self.q = self._normal(w.batch, w.q_len, w.q_heads, w.head_dim)
        self.bias = self._normal(1, w.q_heads, w.q_len, w.kv_len) if w.mask == "bias" else None
        self.copies = 1
        if w.decodes:
            self._set_up_decode(rotated_bytes)
        else:
            self._kv = [self._normal(w.batch, w.kv_len, w.kv_heads, dim) for dim in (w.head_dim, w.v_dim)]

    def _set_up_decode(self, rotated_bytes: int) -> None:
        w = self.workload
        counts = ((w.lengths() + PAGE_SIZE - 1) // PAGE_SIZE).tolist()
        table = torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        frequencies = 5e5 ** -(torch.arange(0, w.head_dim, 2, device=self.device) / w.head_dim)
        angles = self._range(max(counts) * PAGE_SIZE)[:, None] * frequencies
        self.step = step = Step(
            self.q,
            *(self._normal(w.batch, w.q_len, w.kv_heads, dim) for dim in (w.head_dim, w.v_dim)),
            *(self._normal(sum(counts), PAGE_SIZE, w.kv_heads, dim) for dim in (w.head_dim, w.v_dim)),
            page_table=table.to(self.device, torch.int32),
            stored=(w.lengths() - w.q_len).to(self.device, torch.int32),
            rope_table=torch.stack([angles.cos(), angles.sin()], -1),
        )
        self.copies = min(rotated_bytes // (step.k_pages.nbytes + step.v_pages.nbytes) + 1, MOST_COPIES)

        positions = step.stored[:, None] + self._range(w.q_len)
        cos, sin = step.rope_table[positions][:, :, None].unbind(-1)

        def rotated(x: Tensor) -> Tensor:
            first, second = x.float().chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(self.dtype)

        slots = step.page_table.gather(1, positions // PAGE_SIZE).long(), positions % PAGE_SIZE
        self.q = rotated(step.q)
        self._kv = [step.k_pages.index_put(slots, rotated(step.k)), step.v_pages.index_put(slots, step.v)]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _range(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def _kv_of(self, sequences: slice, length: int) -> list[Tensor]:
        if not self.workload.decodes:
            return [x[sequences] for x in self._kv]
        return [pages[self.step.page_table[sequences]].flatten(1, 2)[:, :length] for pages in self._kv]

    @cached_property
    def dense_kv(self) -> list[list[Tensor]]:
        """k and v, once for each copy. A decode cache keeps the tokens of a head together, as transformers does."""
        if self.workload.mask == "ragged":
            raise ValueError("needs sequences of one length")
        if not self.workload.decodes:
            return [self._kv]
        kv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in self._kv_of(slice(None), self.workload.kv_len)]
        return [kv] + [[x.clone() for x in kv] for _ in range(self.copies - 1)]

    def paged_kv(self) -> list[list[Tensor]]:
        """Fresh pools, so that no contender finds the new tokens appended by another."""
        return [[self.step.k_pages.clone(), self.step.v_pages.clone()] for _ in range(self.copies)]

    @cached_property
    def dense_mask(self) -> Tensor | None:
        """For whoever has no flag for the workload's mask. It has only the axes along which it varies."""
        w = self.workload
        if w.mask in ("none", "bias"):
            return self.bias
        return w.sees(
            self._range(w.batch).view(-1, 1, 1, 1), self._range(w.q_len).view(1, 1, -1, 1), self._range(w.kv_len)
        )

    def error(self, out: Tensor) -> tuple[float, float]:
        """The relative L2 error on a sample of rows, and the most that Foveal's contract allows there."""
        (sequences, rows, heads), expected, limit = self._sample
        found = out[sequences][:, rows][:, :, heads] if out.isfinite().all() else math.inf
        return float((found - expected).norm() / expected.norm()), limit

    @cached_property
    def _sample(self) -> tuple[list[Tensor], Tensor, float]:
        w = self.workload
        sample = [_spread(*each).to(self.device) for each in ((w.batch, 3), (w.q_len, 96), (w.q_heads, 4))]
        exact, plain = (
            torch.stack([self._plain(sequence, *sample[1:], dtype) for sequence in sample[0]])
            for dtype in (torch.float64, self.dtype)
        )
        return sample, exact, 2 * float((plain - exact).norm() / exact.norm()) + torch.finfo(self.dtype).eps

    def _plain(self, sequence: Tensor, rows: Tensor, heads: Tensor, dtype: torch.dtype) -> Tensor:
        w, b = self.workload, int(sequence)
        length = int(w.lengths()[b])
        kv_heads = heads // (w.q_heads // w.kv_heads)
        k, v = (x[0][:, kv_heads].transpose(0, 1).to(dtype) for x in self._kv_of(slice(b, b + 1), length))
        scores = self.q[b, rows][:, heads].transpose(0, 1).to(dtype) @ k.mT * w.head_dim**-0.5
        if self.bias is not None:
            scores += self.bias[0, heads[:, None], rows]
        scores.masked_fill_(~w.sees(sequence, rows[:, None], self._range(length)), -math.inf)
        return (scores.softmax(-1) @ v).transpose(0, 1)


def _spread(size: int, count: int) -> Tensor:
    """The first index, the last and some between."""
    return torch.cat([torch.tensor([0, size - 1]), torch.randint(size, (count - 2,))]).unique()

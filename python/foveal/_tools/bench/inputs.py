"""Random inputs for a workload, and the check of a result."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from foveal._tools import oracle
from foveal._tools.bench.features import channel_bytes, feature_of
from foveal._tools.bench.workloads import EIGHT_BIT, Workload

PAGE_SIZE = 16
ROTATED_BYTES = 300_000_000  # of caches that decode visits in turn, so that no processor cache holds the next one
MOST_COPIES = 256
MOST_EIGHT_BIT_ERROR = 0.08  # beyond the rounding of any kernel with 8-bit products, on normal inputs


@dataclass(frozen=True)
class CacheBefore:
    """The cache of a call, before the append and any quantisation."""

    k_pages: Tensor  # [pages, PAGE_SIZE, Hkv, D]
    v_pages: Tensor
    page_table: Tensor
    stored: Tensor  # the lengths
    rope_table: Tensor
    first_rotated: int  # the channel at which RoPE starts


class Inputs:
    """Tensors are [B, S, H, D]. `given` is the q, k and v that Foveal gets.

    The peers and the oracle get `q` and `dense_kv`, to which any bias, norm, RoPE and append have been applied.
    """

    def __init__(self, workload: Workload, dtype: torch.dtype, rotated_bytes: int = ROTATED_BYTES) -> None:
        self.workload, self.dtype, self.device = workload, dtype, workload.device
        w = workload
        self.feature = feature_of(w, dtype)
        self.bias = self._normal(1, w.q_heads, w.q_len, w.kv_len) if w.mask == "bias" else None
        self.copies = 1
        keys = w.batch, w.q_len if w.cached else w.kv_len, w.kv_heads
        self.given = (
            self._normal(w.batch, w.q_len, w.q_heads, w.head_dim),
            self._normal(*keys, w.head_dim),
            self._normal(*keys, w.v_dim),
        )
        q, k, v = (self.feature.before_rope(name, x.float()) for name, x in zip("qkv", self.given, strict=True))
        if w.cached:
            self.step = self._new_step()
            q, k = self._rotated(q), self._rotated(k)
        if w.decodes:
            elements = self.step.k_pages.numel() + (0 if w.latent else self.step.v_pages.numel())
            self.copies = copies_of(int(elements * channel_bytes(w, dtype)), rotated_bytes)
        self.q, self._kv = q.to(dtype), [k.to(dtype), v.to(dtype)]
        if w.cached:
            slots = self._slots(self._range(w.batch)[:, None], self.step.stored[:, None] + self._range(w.q_len))
            k = self.step.k_pages.index_put(slots, self._kv[0])
            self._kv = [k, k[..., : w.v_dim] if w.latent else self.step.v_pages.index_put(slots, self._kv[1])]

    def _new_step(self) -> CacheBefore:
        w = self.workload
        counts = ((w.lengths() + PAGE_SIZE - 1) // PAGE_SIZE).tolist()
        table = torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        first_rotated = w.v_dim if w.latent else 0
        pairs = (w.head_dim - first_rotated) // 2
        angles = self._range(max(counts) * PAGE_SIZE)[:, None] * 5e5 ** -(self._range(pairs) / pairs)

        def pool(dim: int) -> Tensor:
            return self._normal(sum(counts), PAGE_SIZE, w.kv_heads, dim)

        k_pages = pool(w.head_dim)
        return CacheBefore(
            k_pages=k_pages,
            v_pages=k_pages[..., : w.v_dim] if w.latent else pool(w.v_dim),
            page_table=table.to(self.device, torch.int32),
            stored=(w.lengths() - w.q_len).to(self.device, torch.int32),
            rope_table=torch.stack([angles.cos(), angles.sin()], -1),
            first_rotated=first_rotated,
        )

    def _rotated(self, x: Tensor) -> Tensor:
        step, depths = self.step, self.feature.depths
        positions = step.stored[:, None] + (self._range(self.workload.q_len) if depths is None else depths)
        cos, sin = step.rope_table[positions][:, :, None].unbind(-1)
        first, second = x[..., step.first_rotated :].chunk(2, -1)
        return torch.cat([x[..., : step.first_rotated], first * cos - second * sin, second * cos + first * sin], -1)

    def _slots(self, sequences: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        holders, places = self.feature.slot(sequences, keys)
        return self.step.page_table[holders, places // PAGE_SIZE].long(), places % PAGE_SIZE

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _range(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def _kv_of(self, sequences: slice, length: int) -> list[Tensor]:
        if not self.workload.cached:
            return [x[sequences] for x in self._kv]
        slots = self._slots(self._range(self.workload.batch)[sequences, None], self._range(length))
        return self.feature.as_stored(*(pages[slots] for pages in self._kv))

    @cached_property
    def dense_kv(self) -> list[list[Tensor]]:
        """k and v, once for each copy. A decode cache keeps the tokens of a head together, as transformers does."""
        if self.workload.mask == "ragged":
            raise ValueError("needs sequences of one length")
        if not self.workload.cached:
            return [self._kv]
        kv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in self._kv_of(slice(None), self.workload.kv_len)]
        return [kv] + [[x.clone() for x in kv] for _ in range(self.copies - 1)]

    def paged_kv(self) -> list[list[Tensor]]:
        """Fresh pools in q's dtype, so that no contender finds the new tokens appended by another."""
        w, pools = self.workload, (self.step.k_pages.clone() for _ in range(self.copies))
        return [[k, k[..., : w.v_dim] if w.latent else self.step.v_pages.clone()] for k in pools]

    def appended_kv(self) -> list[Tensor]:
        """Pools that hold the new tokens already."""
        return [pages.clone() for pages in self._kv]

    @cached_property
    def dense_mask(self) -> Tensor | None:
        """For a contender that has no flag for the workload's mask. It has only the axes along which it varies."""
        w = self.workload
        if w.mask in ("none", "bias"):
            return self.bias
        return w.sees(
            self._range(w.batch).view(-1, 1, 1, 1), self._range(w.q_len).view(1, 1, -1, 1), self._range(w.kv_len)
        )

    def error(self, out: Tensor) -> tuple[float, float]:
        """The relative L2 error on a sample of rows, and the most that is allowed there."""
        (sequences, rows, heads), expected, limit = self._sample
        found = out[sequences][:, rows][:, :, heads] if out.isfinite().all() else math.inf
        error = float((found - expected).norm() / expected.norm())
        return error, MOST_EIGHT_BIT_ERROR if self.workload.feature == EIGHT_BIT else limit

    @cached_property
    def _sample(self) -> tuple[list[Tensor], Tensor, float]:
        w = self.workload
        sample = [spread(*each).to(self.device) for each in ((w.batch, 3), (w.q_len, 96), (w.q_heads, 4))]
        sequences, rows, heads = sample
        exact, plain = (
            torch.stack([self._plain(sequence, rows, heads, dtype) for sequence in sequences])
            for dtype in (torch.float64, self.dtype)
        )
        return sample, exact, oracle.allowed_error(plain, exact) / float(exact.norm())

    def _plain(self, sequence: Tensor, rows: Tensor, heads: Tensor, dtype: torch.dtype) -> Tensor:
        w, feature, b = self.workload, self.feature, int(sequence)
        length = int(w.lengths()[b])
        kv_heads = heads // (w.q_heads // w.kv_heads)
        k, v = (x[:, :, kv_heads].to(dtype) for x in self._kv_of(slice(b, b + 1), length))
        own, keys = rows[:, None] + length - w.q_len, self._range(length)
        masks = (
            None if self.bias is None else self.bias[0, heads[:, None], rows],
            feature.bias(heads[:, None, None], keys - own) if feature.bias else None,
            feature.sees(own, keys) if feature.sees else w.sees(sequence, rows[:, None], keys),
        )
        softcap, sinks = feature.options.get("softcap"), feature.options.get("sinks")
        q = self.q[b, rows][None, :, heads].to(dtype)
        return oracle.attend(q, k, v, *masks, softcap=softcap, sinks=None if sinks is None else sinks[heads]).out[0]


def copies_of(cache_bytes: int, rotated_bytes: int) -> int:
    return min(rotated_bytes // cache_bytes + 1, MOST_COPIES)


def spread(size: int, count: int) -> Tensor:
    """The first index, the last and some between."""
    indices: Tensor = torch.cat([torch.tensor([0, size - 1]), torch.randint(size, (count - 2,))]).unique()
    return indices

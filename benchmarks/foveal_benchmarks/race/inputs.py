"""Random tensors for a step, and the check of a result."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

import foveal
from foveal._api._sweep import blank
from foveal._runtime._arguments import prefixes_shape
from foveal._tools import oracle
from foveal._tools.bench.inputs import MOST_EIGHT_BIT_ERROR, copies_of, spread
from foveal_benchmarks.race.step import DTYPE, RECORD_BYTES, Step

CHECKED_QUERIES = 16  # of each request


class Inputs:
    """The tensors that all contenders share. An FP8 cache has the scale 1, as vLLM's has by default."""

    def __init__(self, step: Step, rotated_bytes: int = 0) -> None:
        self.step, layer = step, step.layer
        self.q = self._normal(DTYPE, step.tokens, layer.q_heads, layer.head_dim)
        self.starts = [0, *accumulate(request.tokens for request in step.requests)]
        self.q_offsets = self.integers(self.starts)
        self.lengths = self.integers([request.keys for request in step.requests])
        self.page_table = self._page_table()

        # A server has just written the keys of a fresh prompt, so only histories must be absent from the L2 cache.
        cache_bytes = step.pool_pages * layer.page_size * layer.key_bytes
        copies = copies_of(cache_bytes, rotated_bytes) if step.keys > step.tokens else 1
        shape = step.pool_pages, layer.page_size, layer.kv_heads, layer.head_dim
        k = self._normal(layer.cache_dtype, *shape)
        if layer.selected:  # only the selected keys are read, so the selections rotate
            copies = copies_of(step.visible_keys * layer.key_bytes, rotated_bytes)
            self.selections = [self._selection(layer.selected) for _ in range(copies)]
            pool = self._records(k) if layer.records else k
            self.pools = [(pool, pool[..., : layer.latent])] * copies
        elif layer.latent:
            self.pools = [(each, each[..., : layer.latent]) for each in _repeated(k, copies)]
        else:
            v = self._normal(layer.cache_dtype, *shape)
            self.pools = list(zip(_repeated(k, copies), _repeated(v, copies), strict=True))

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.step.device)

    def _normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPE, device=self.step.device).to(dtype)

    def _page_table(self) -> Tensor:
        step = self.step
        columns = list(map(step.own_pages, step.requests))
        ids = 1 + torch.randperm(step.pool_pages - 1, dtype=torch.int32)
        shared, *own = ids.split([step.pages_for(step.shared), *map(len, columns)])
        table = torch.zeros(len(columns), step.table_width, dtype=torch.int32)
        table[:, : len(shared)] = shared
        for row, pages, each in zip(table, columns, own, strict=True):
            row[pages.start : pages.stop] = each
        return table.to(step.device)

    def _selection(self, count: int) -> Tensor:
        """[T, 1, count] slots of the pool, in no order. A prompt's queries select among its history."""
        size, slots = self.step.layer.page_size, []
        for (tokens, keys), pages in zip(self.step.requests, self.page_table, strict=True):
            chosen = torch.rand(tokens, keys - tokens + 1, device=self.step.device).topk(count).indices
            slots.append(pages[chosen // size] * size + chosen % size)
        return torch.cat(slots)[:, None].int()

    def _records(self, latents: Tensor) -> Tensor:
        pool = latents.new_empty((*latents.shape[:-1], RECORD_BYTES), dtype=torch.uint8)
        tokens = latents.flatten(0, 1)
        cache = foveal.KVCache(pool, pool[..., : self.step.layer.latent])
        foveal.write_cache(tokens, None, cache, torch.arange(len(tokens), device=pool.device))
        return pool

    def prefixes(self) -> Tensor:
        """Found once for all layers of a step, so not timed. Nor is a peer's plan."""
        found: Tensor = foveal.find_prefixes(foveal.KVCache(*self.pools[0], self.lengths, page_table=self.page_table))
        return found

    def gathered(self, index: int, copy: int = 0) -> list[Tensor]:
        """One request's k and v, as [1, keys, Hkv, D] in q's dtype."""
        keys = self.step.requests[index].keys
        pages = self.page_table[index, : self.step.pages_for(keys)]
        if self.step.layer.records:
            k = latents_of(self.pools[copy][0][pages].flatten(0, 1)[None, :keys])
            return [k, k[..., : self.step.layer.latent]]
        return [pool[pages].flatten(0, 1)[None, :keys].to(DTYPE) for pool in self.pools[copy]]

    def mask(self, index: int, queries: Tensor) -> Tensor:
        """[queries, keys] of one request."""
        tokens, keys = self.step.requests[index]
        if self.step.layer.selected:
            size, places = self.step.layer.page_size, torch.arange(keys, device=self.step.device)
            slots = self.page_table[index, places // size] * size + places % size
            return torch.stack([torch.isin(slots, own) for own in self.selections[0][self.starts[index] + queries]])
        behind = queries[:, None] + keys - tokens - torch.arange(keys, device=self.step.device)
        return (behind >= 0) & (behind < (self.step.layer.window or keys))


class Blanks(Inputs):
    """The same shapes with no memory, from which the planner names Foveal's kernels."""

    def integers(self, values: list[int]) -> Tensor:
        return blank(torch.int32, len(values))

    def _normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return blank(dtype, *shape)

    def _page_table(self) -> Tensor:
        return blank(torch.int32, len(self.step.requests), self.step.table_width)

    def _selection(self, count: int) -> Tensor:
        return blank(torch.int32, self.step.tokens, 1, count)

    def _records(self, latents: Tensor) -> Tensor:
        return blank(torch.uint8, *latents.shape[:-1], RECORD_BYTES)

    def prefixes(self) -> Tensor:
        return blank(torch.int32, *prefixes_shape(self.page_table))


def latents_of(records: Tensor) -> Tensor:
    """A record is 512 codes, a float32 scale for each 128, and 64 channels as they are."""
    codes, scales, tail = (part.contiguous() for part in records.split([512, 16, 128], -1))
    values = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([values.to(DTYPE), tail.view(DTYPE)], -1)


def _repeated(pool: Tensor, copies: int) -> list[Tensor]:
    return [pool, *(pool.clone() for _ in range(copies - 1))]


class _Sample(NamedTuple):
    rows: Tensor  # of the packed result
    exact: Tensor
    limit: float  # on the relative error


class Check:
    """Judges each request alone, on every head, since a long request's small values would vanish in a common norm."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def error_of(self, in_eight_bits: bool) -> Callable[[Tensor], tuple[float, float]]:
        """The check gives the relative L2 error and the limit of the request that is nearest to its limit."""

        def error(out: Tensor) -> tuple[float, float]:
            limits = [MOST_EIGHT_BIT_ERROR if in_eight_bits else sample.limit for sample in self._samples]
            if not out.isfinite().all():
                return math.inf, limits[0]
            errors = torch.stack([(out[rows] - exact).norm() / exact.norm() for rows, exact, _ in self._samples])
            return max(zip(errors.tolist(), limits, strict=True), key=lambda pair: pair[0] / pair[1])

        return error

    @cached_property
    def _samples(self) -> list[_Sample]:
        return list(map(self._sample, range(len(self._inputs.step.requests))))

    def _sample(self, index: int) -> _Sample:
        inputs, step = self._inputs, self._inputs.step
        queries = spread(step.requests[index].tokens, CHECKED_QUERIES).to(step.device)
        rows, mask = inputs.starts[index] + queries, inputs.mask(index, queries)
        operands = inputs.q[rows][None], *inputs.gathered(index)

        def attend(dtype: torch.dtype) -> Tensor:
            q, k, v = (x.to(dtype) for x in operands)
            return oracle.attend(q, k, v, mask, softcap=step.layer.softcap).out[0]

        exact = attend(torch.float64)
        return _Sample(rows, exact, oracle.allowed_error(attend(DTYPE), exact) / float(exact.norm()))

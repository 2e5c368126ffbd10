"""One layer's attention in one step of a server: packed queries on a paged cache that holds every key already."""

import math
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

DTYPE = torch.bfloat16
MOST_DRAFT_TOKENS = 8
RECORD_BYTES = 656
TABLE_STEP = 128  # vLLM rounds a page table up to this many keys


class Layer(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None
    fp8: bool = False  # whether the cache is E4M3
    latent: int | None = None  # V is this many first channels of K
    page_size: int = 16
    selected: int | None = None  # each query sees this many of its request's keys, drawn at random
    records: bool = False  # whether the latents are DeepSeek's records

    @property
    def v_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_dim)

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else DTYPE

    @property
    def key_bytes(self) -> int:
        """Of one token's K and V."""
        if self.records:
            return RECORD_BYTES
        return self.kv_heads * self.head_dim * (1 if self.latent else 2) * self.cache_dtype.itemsize


class Request(NamedTuple):
    tokens: int  # the queries, which are the last keys
    keys: int

    @property
    def decodes(self) -> bool:
        return self.tokens <= MOST_DRAFT_TOKENS and self.tokens < self.keys


@dataclass(frozen=True)
class Step:
    suite: str
    name: str
    layer: Layer
    requests: tuple[Request, ...]
    peers: tuple[str, ...]  # those that a goal needs
    shared: int = 0  # first keys, in whole pages that all requests have in common
    bound: int | None = None  # on a request's keys, if looser than `kv_len`
    device: str = "cuda"
    with_prefixes: bool = False  # whether Foveal's call has `prefixes`
    plain: "Step | None" = None  # what this step's cost is measured from, in the same rounds

    @property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    @property
    def keys(self) -> int:
        return sum(request.keys for request in self.requests)

    @property
    def q_len(self) -> int:
        return max(request.tokens for request in self.requests)

    @property
    def kv_len(self) -> int:
        return max(request.keys for request in self.requests)

    @property
    def max_kv_len(self) -> int:
        """What the contenders are told."""
        return self.bound or self.kv_len

    @property
    def table_width(self) -> int:
        return self.pages_for(TABLE_STEP * math.ceil(self.max_kv_len / TABLE_STEP))

    @property
    def pool_pages(self) -> int:
        """Page 0 belongs to no request, and fills the rest of the page table."""
        return 1 + self.pages_for(self.shared) + sum(len(self.own_pages(request)) for request in self.requests)

    def pages_for(self, keys: int) -> int:
        return math.ceil(keys / self.layer.page_size)

    def own_pages(self, request: Request) -> range:
        """Columns of the page table. As in vLLM, the pages behind a window have been freed."""
        return range(self._first_own_key(request) // self.layer.page_size, self.pages_for(request.keys))

    def _first_own_key(self, request: Request) -> int:
        return max(self.shared, request.keys - request.tokens + 1 - (self.layer.window or request.keys))

    @property
    def operations(self) -> int:
        """Of the visible query-key pairs."""
        layer = self.layer
        seen = torch.cat([torch.arange(keys - tokens, keys) + 1 for tokens, keys in self.requests])
        pairs = int(seen.clamp(max=layer.selected or layer.window or self.kv_len).sum())
        return 2 * pairs * layer.q_heads * (layer.head_dim + layer.v_dim)

    @property
    def visible_keys(self) -> int:
        """With selected keys, at most this many."""
        if selected := self.layer.selected:
            return sum(min(tokens * selected, keys) for tokens, keys in self.requests)
        return self.shared + sum(request.keys - self._first_own_key(request) for request in self.requests)

    @property
    def moved_bytes(self) -> int:
        """q, the result and each visible key, once."""
        layer = self.layer
        rows = self.tokens * layer.q_heads
        return self.visible_keys * layer.key_bytes + rows * (layer.head_dim + layer.v_dim) * DTYPE.itemsize

    @property
    def feature(self) -> str:
        """The step in a few words."""
        layer = self.layer
        decodes = [request.tokens for request in self.requests if request.decodes]
        chunks = [request.tokens for request in self.requests if not request.decodes]
        parts = (
            f"{layer.q_heads}/{layer.kv_heads} x {layer.head_dim}",
            layer.fp8 and "FP8",
            layer.records and "records",
            layer.window and f"window {layer.window}",
            layer.selected and f"{layer.selected} selected keys",
            chunks and f"{sum(chunks)} prompt tokens in {len(chunks)}",
            decodes and f"decode {len(decodes)} x {max(decodes)}",
            self.bound and f"bound {self.bound}",
        )
        return ", ".join(str(part) for part in parts if part)

    def shrunk(self, factor: int) -> "Step":
        """With the requests and their lengths divided, and a name that says so. The first and last requests stay."""
        if factor == 1:
            return self
        shared = self.layer.page_size * self.pages_for(self.shared // factor)

        def shorter(request: Request) -> Request:
            fewest = min(request.tokens, MOST_DRAFT_TOKENS + 1)  # so that a chunk does not become a draft
            tokens = max(math.ceil(request.tokens / factor), fewest)
            return Request(tokens, shared + tokens + math.ceil((request.keys - request.tokens - self.shared) / factor))

        requests = tuple(map(shorter, (*self.requests[:-1:factor], self.requests[-1])))
        layer = self.layer._replace(selected=self.layer.selected and math.ceil(self.layer.selected / factor))
        plain = self.plain and self.plain.shrunk(factor)
        return replace(self, name=f"{self.name}/{factor}", layer=layer, requests=requests, shared=shared, plain=plain)


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    """From `low` to `high`, both included."""
    return min(int(low * ((high + 1) / low) ** rng.random()), high)

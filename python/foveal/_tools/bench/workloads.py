"""The rows of workloads.csv."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from foveal._tools.bench import sheet

BUILT_IN = Path(__file__).with_name("workloads.csv")
MASKS = ("none", "causal", "window", "padding", "documents", "bias", "ragged")
DOCUMENTS = 8
MOST_DECODE_TOKENS = 16
EIGHT_BIT = "8-bit"  # the feature of a row that runs with each precision
GROWTH = "growth"  # how the name of a suite of lengths ends
PAGED_READ, PAGED_APPEND, MIXED = "paged-read", "paged-append", "mixed"  # the features of prompts in a cache
DRAWN = "drawn"  # the suite of the random steps of `foveal race`


class Described(Protocol):
    """What the filters and the CSV file need of a row."""

    @property
    def suite(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def feature(self) -> str: ...
    @property
    def kv_len(self) -> int: ...
    @property
    def keys(self) -> int: ...


D = TypeVar("D", bound=Described)


@dataclass(frozen=True)
class Workload:
    suite: str
    name: str
    batch: int
    q_len: int
    kv_len: int  # with the new tokens
    q_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    mask: str  # one of MASKS; "window" is followed by its size
    feature: str = ""  # EIGHT_BIT, or one of features.FEATURES

    @property
    def device(self) -> str:
        return "cpu" if self.suite.startswith("cpu") else "cuda"

    @property
    def grows(self) -> bool:
        """Whether its suite compares lengths with each other."""
        return self.suite.endswith(GROWTH)

    @property
    def curve(self) -> Hashable:
        """Equal for rows that differ only in their lengths."""
        return replace(self, name="", q_len=0, kv_len=0), self.decodes

    @property
    def window(self) -> int | None:
        return int(self.mask.removeprefix("window")) if self.mask.startswith("window") else None

    @property
    def causal(self) -> bool:
        """Whether a causal flag and `window` describe the whole mask."""
        return self.mask in ("causal", "ragged") or self.window is not None

    @property
    def decodes(self) -> bool:
        return self.mask == "ragged" or (self.causal and self.q_len <= MOST_DECODE_TOKENS)

    @property
    def cached(self) -> bool:
        return self.decodes or self.feature in (PAGED_READ, PAGED_APPEND)

    @property
    def latent(self) -> bool:
        """Whether V is the first channels of K, and RoPE turns only the others."""
        return self.feature == "latent"

    def length(self, sequence: Tensor) -> Tensor | int:
        return torch.where(sequence == 0, self.kv_len, 128 * sequence) if self.mask == "ragged" else self.kv_len

    def lengths(self) -> Tensor:
        return torch.as_tensor(self.length(torch.arange(self.batch))).expand(self.batch)

    @property
    def keys(self) -> int:
        """Of all sequences."""
        return int(self.lengths().sum())

    def key_range(self, sequence: Tensor, row: Tensor) -> tuple[Tensor | int, Tensor | int]:
        """The first key that a query sees, and the end of those that it sees."""
        own_key = row + self.length(sequence) - self.q_len
        if self.mask == "padding":
            return 0, self.kv_len * (4 - sequence % 4) // 4
        if self.mask == "documents":
            return own_key - own_key % (self.kv_len // DOCUMENTS), own_key + 1
        if self.window:
            return (own_key + 1 - self.window).clamp(min=0), own_key + 1
        return 0, own_key + 1 if self.causal else self.kv_len

    def sees(self, sequence: Tensor, row: Tensor, key: Tensor) -> Tensor:
        begin, end = self.key_range(sequence, row)
        return (key >= begin) & (key < end)

    def rate(self, microseconds: float, dtype: torch.dtype) -> tuple[float, str]:
        """The rate and its unit. Decode counts the bytes of the cache, and prefill the FLOPs of the visible pairs."""
        channels = self.head_dim + (0 if self.latent else self.v_dim)
        if self.decodes or self.feature == MIXED:
            return self.keys * self.kv_heads * channels * dtype.itemsize / microseconds / 1e3, "GB/s"
        begin, end = self.key_range(torch.arange(self.batch)[:, None], torch.arange(self.q_len))
        pairs = int(torch.as_tensor(end - begin).clamp(min=0).expand(self.batch, self.q_len).sum())
        gigaflops = 2 * pairs * self.q_heads * channels / microseconds / 1e3
        return (gigaflops, "GFLOP/s") if self.device == "cpu" else (gigaflops / 1e3, "TFLOP/s")


def matching(known: Sequence[D], patterns: Sequence[str]) -> list[D]:
    """A pattern is a suite, or a row's name with wildcards. Each must match some row."""

    def matches(row: D, pattern: str) -> bool:
        return row.suite == pattern.lower() or fnmatchcase(row.name, pattern)

    for pattern in patterns:
        if not any(matches(row, pattern) for row in known):
            suites = ", ".join(dict.fromkeys(row.suite for row in known))
            raise ValueError(f"no row matches {pattern!r}; use a suite ({suites}) or a row such as {known[0].name}")
    return [row for row in known if any(matches(row, pattern) for pattern in patterns)]


def read(path: Path) -> list[Workload]:
    required = [field.name for field in fields(Workload) if field.name != "feature"]
    rows = sheet.rows(path, required, optional=["feature"], advice="a line above its rows must name them")
    workloads = list(map(_parse, rows))
    if not workloads:
        raise ValueError(f"{path} has no rows under its header")
    for suite in {workload.suite for workload in workloads if workload.feature == EIGHT_BIT and not workload.grows}:
        if others := [w.name for w in workloads if w.suite == suite and w.feature != EIGHT_BIT]:
            raise ValueError(f"the suite {suite} has {EIGHT_BIT} rows, but {others[0]} is none; give it another suite")
    return workloads


def _parse(row: sheet.Row) -> Workload:
    cells = row.cells
    sizes = {field.name: row.count(field.name) for field in fields(Workload) if field.type is int}
    mask, feature = cells["mask"].lower(), cells.get("feature", "").lower()
    w = Workload(suite=cells["suite"].lower(), name=cells["name"], mask=mask, feature=feature, **sizes)
    if not (w.suite and w.name):
        problem = "suite or name is empty; give both"
    elif mask == "window" or re.sub(r"^window[1-9]\d{0,8}$", "window", mask) not in MASKS:
        problem = f"mask is {mask!r}; use one of {', '.join(MASKS).replace('window', 'window1024')}"
    elif w.q_heads % w.kv_heads:
        problem = f"q_heads is {w.q_heads}; use a multiple of kv_heads, {w.kv_heads}"
    elif w.q_len > w.kv_len and (w.causal or mask == "documents"):
        problem = f"q_len is {w.q_len}; with the mask {mask}, use at most kv_len, {w.kv_len}"
    elif w.kv_len < DOCUMENTS and mask == "documents":
        problem = f"kv_len is {w.kv_len}; use at least {DOCUMENTS}, one for each document"
    else:
        return w
    raise ValueError(f"{row.place}: {problem}")

"""The options that have several parts. docs/contract.md gives each one's formula."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from operator import index
from typing import Any, Literal

import numpy as np

from foveal import _core
from foveal._runtime._arguments import INT32_BOUNDS, Array, check_positive
from foveal._runtime._frameworks import HAS_TORCH, on_device

if HAS_TORCH:
    import torch


class CopiedToGpus:
    """An option that keeps the GPU copies of its host tables in `_copies`. A pickle or a copy starts with none."""

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_copies": {}}


def own_table(table: Array, device: Any) -> Array:
    """As `on_device`, in memory whose edits torch counts, so that `move_to_device_of` need not compare the contents."""
    if not HAS_TORCH:
        return on_device(table, device)
    with torch.inference_mode(False):
        return torch.tensor(table, device=device)


@dataclass(frozen=True, eq=False)
class QKNorm:
    """RMS norm of each head of q and of k, before RoPE: weight * x / sqrt(mean(x^2) + epsilon).

    Args:
        q, k: the weights, [D]. None leaves that operand as it is. For Gemma, pass 1 + weight.
        v: the weights of the same norm of v, [Dv].
        across_heads: the mean is over all of a token's heads, as in OLMo. The weights are then [heads, channels].
    """

    q: Array | None = None
    k: Array | None = None
    _: KW_ONLY
    epsilon: float = 1e-6
    v: Array | None = None
    across_heads: bool = False


@dataclass(frozen=True)
class BlockSparse:
    """A causal pattern of square blocks, as in Phi-3-small.

    A query in block P sees block J if P - J < local_blocks or (J + head * head_step + 1) % vertical_stride == 0.
    """

    block_size: int
    local_blocks: int
    vertical_stride: int
    _: KW_ONLY
    head_step: int = 0


@dataclass(frozen=True, eq=False)
class BlockMap:
    """Keeps or hides whole blocks of `rows` queries by `keys` keys.

    Args:
        keep: bool; broadcasts to [B, H, ceil(Sq / rows), ceil(Sk / keys)].
    """

    keep: Array
    _: KW_ONLY
    rows: int = 128
    keys: int = 128


@dataclass(frozen=True, eq=False)
class BitMask:
    """A mask of one bit per score, which is set to keep it.

    Args:
        words: int32. In "rows" they broadcast to [B, H, Sq, ceil(Sk / 32)], and key j is bit j % 32 of word j // 32.
        layout: "tensorrt_llm" is that library's packed mask, [padded rows, 8 ceil(Sk / 256)].
        first_rows: for "tensorrt_llm", int32 [B]: each sequence's first padded row.
    """

    words: Array
    _: KW_ONLY
    layout: Literal["rows", "tensorrt_llm"] = "rows"
    first_rows: Array | None = None


@dataclass(frozen=True, eq=False)
class Tree:
    """Draft tokens of speculative decoding. Each sees all that came before the draft, and the drafts whose bit is set.

    Args:
        words: int32 [B, S, ceil(S / 32)], or [T, ceil(max_q_len / 32)] if packed.
        depths: int32 [B, S] or [T]: each draft's position, counted from the first one's.
    """

    words: Array
    depths: Array | None = None


@dataclass(frozen=True, eq=False)
class KeyList:
    """The keys that each block of `rows` queries sees. A call's time follows the entries, and not the sequence.

    Args:
        indices: int32 [B, H or Hkv, ceil(Sq / rows), n]; all axes but the last broadcast. Entry e shows the `keys` keys
            from e * keys on, and a negative entry none. A key counts as often as it is listed.
        counts: int32; broadcasts to the first three axes: how many first entries of each list are read.
        slots: entries count the slots of the cache's pool, page * page_size + offset, rather than a sequence's keys.
    """

    indices: Array
    _: KW_ONLY
    rows: int = 1
    keys: int = 1
    counts: Array | None = None
    slots: bool = False


@dataclass(frozen=True, eq=False)
class Alibi(CopiedToGpus):
    """Adds slope * (j - p) to the score of the key at position j, for the query at position p.

    Args:
        slopes: float32 [H] or [B, H]. Slopes on the host are copied to a GPU when first used there, and after an edit.
        scaled: whether the bias is multiplied by `scale` too, as in Falcon.
        symmetric: adds slope * -|j - p| instead, for encoders.
    """

    slopes: Array
    _: KW_ONLY
    scaled: bool = False
    symmetric: bool = False
    _copies: dict[Any, Array] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def for_heads(
        cls,
        heads: int,
        *,
        rank: int = 0,
        ranks: int = 1,
        scaled: bool = False,
        symmetric: bool = False,
        device: Any = None,
    ) -> "Alibi":
        """The usual slopes, as in BLOOM. With tensor parallelism, `heads` counts those of one `rank` among `ranks`."""
        check_positive("heads", heads)
        slopes = np.empty(heads, np.float32)
        _core.fill_alibi_slopes(slopes, rank, ranks)
        return cls(own_table(slopes, device), scaled=scaled, symmetric=symmetric)


@dataclass(frozen=True, eq=False)
class Sol(CopiedToGpus):
    """Sol-Attn, an approximation for video: queries see the key blocks that matter most, and the means of the rest.

    Args:
        tau: the higher, the fewer blocks are exact. 1 keeps about a sixth.
        keep: ranges (begin, end) of tokens whose keys and queries stay exact, such as the text's; or int32 [n, 2] or
            [B, n, 2]. As in a slice, a negative bound counts from the end, and in a pair None is the end.
    """

    tau: float = 1.0
    _: KW_ONLY
    keep: Array | Sequence[tuple[int, int | None]] = None
    _copies: dict[Any, Array] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.tau, bool) or not isinstance(self.tau, Real):
            raise TypeError(f"tau is {self.tau!r}; pass a number")
        if not isinstance(self.keep, Sequence):
            return
        if not all(isinstance(each, Sequence) and len(each) == 2 for each in self.keep):
            raise TypeError(f"keep is {self.keep!r}; pass a list of pairs (begin, end)")
        pairs = [[index(begin), INT32_BOUNDS[1] if end is None else index(end)] for begin, end in self.keep]
        table = np.array(pairs, np.int64).clip(*INT32_BOUNDS).astype(np.int32)
        object.__setattr__(self, "keep", own_table(table.reshape(-1, 2), None))


def check_sparsity(sparsity: Sol | None, **dense_counts: int) -> None:
    """Checks an adapter's sparsity, and its counts of first steps or layers that stay exact."""
    if not (sparsity is None or isinstance(sparsity, Sol)):
        raise TypeError(f"sparsity is a {type(sparsity).__name__}; pass a foveal.Sol")
    for name, count in dense_counts.items():
        if type(count) is not int or count < 0 or (count and sparsity is None):
            raise ValueError(f"{name} is {count!r}; pass a count of at least 0, and a sparsity for the rest")


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """T5's bias.

    Args:
        table: [H, query positions, key positions] or, with `max_distance`, [H, buckets].
        max_distance: distances from here on share the last bucket.
        bidirectional: whether the keys after a query have half of the buckets.
    """

    table: Array
    _: KW_ONLY
    max_distance: int = 0
    bidirectional: bool = False

"""One call, described so fully that its repr reproduces it."""

from dataclasses import dataclass, fields
from typing import Literal

FloatName = Literal["float16", "bfloat16", "float32"]
Layout = Literal["contiguous", "heads_first", "sliced", "mixed"]
MaskPattern = Literal["random", "bias", "blocks", "first_keys", "last_keys", "rows"]
Scores = Literal["normal", "peaked", "rising", "falling", "rising_rows", "spike", "low"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    dtype: FloatName = "bfloat16"
    dim: int = 64
    v_dim: int = 64
    kv_heads: int = 1
    group: int = 1

    q_lens: tuple[int, ...] = (1,)  # all equal if `rows` is "dense"
    kv_lens: tuple[int, ...] = (1,)  # with new tokens and left padding; all equal unless packed or cached
    rows: Literal["dense", "padded", "packed"] = "dense"  # "padded" passes q_lengths, and "packed" offsets
    spare: int = 0  # rows of q and slots of the cache that no sequence needs
    bounds: bool = False  # pass max_q_len and max_kv_len

    cache: Literal["linear", "paged"] | None = None
    page_size: int = 16
    left_padding: tuple[int, ...] | None = None
    append: bool = True
    lengths_include_new: bool = False
    rope: Literal["neox", "gptj"] | None = None
    rope_dim: int = 0

    causal: bool | Literal["top_left"] = False
    window: tuple[int | None, int | None] | None = None
    mask: FloatName | Literal["bool"] | None = None
    mask_axes: str = "bhqk"  # the others broadcast
    mask_pattern: MaskPattern = "random"
    mask_lowest: bool = False  # a float mask hides with its lowest finite value, and not with -inf

    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    lse: bool = True

    layout: Layout = "contiguous"  # none of these costs a row its alignment
    misaligned: tuple[str, ...] = ()  # of "q", "k", "v", "out" and "mask": those whose rows start at odd addresses
    transposed: tuple[str, ...] = ()  # those whose last axis is not contiguous
    scores: Scores = "normal"
    seed: int = 0

    def __repr__(self) -> str:
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def batch(self) -> int:
        return len(self.q_lens)

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def appends(self) -> bool:
        return self.cache is not None and self.append

    @property
    def keys_are_ragged(self) -> bool:
        return self.cache is not None or self.rows == "packed"

    @property
    def q_extent(self) -> int:
        """The rows of one sequence, were all padded to one length."""
        return self.q_lens[0] if self.rows == "dense" else max(*self.q_lens, 1) + self.spare

    @property
    def kv_extent(self) -> int:
        return max(*self.kv_lens, 1) + self.spare if self.keys_are_ragged else self.kv_lens[0]

    @property
    def effective_scale(self) -> float:
        return self.dim**-0.5 if self.scale is None else self.scale

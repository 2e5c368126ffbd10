"""One call, described so fully that its repr reproduces it."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

FloatName = Literal["float16", "bfloat16", "float32"]
Layout = Literal["contiguous", "heads_first", "sliced", "mixed"]
MaskPattern = Literal["random", "bias", "blocks", "first_keys", "last_keys", "rows"]
Stored = Literal["float8_e4m3fn", "float8_e5m2", "int8", "float4_e2m1fn_x2"]
Scores = Literal["normal", "peaked", "offset", "rising", "falling", "rising_rows", "spike", "low"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Case:
    dtype: FloatName = "bfloat16"
    dim: int = 64
    v_dim: int = 64
    kv_heads: int = 1
    group: int = 1

    q_lens: tuple[int, ...] = (1,)  # all equal if `rows` is "dense"
    kv_lens: tuple[int, ...] = (1,)  # with new tokens and left padding; all equal unless `keys_are_ragged`
    rows: Literal["dense", "padded", "packed"] = "dense"  # "padded" passes q_lengths, and "packed" offsets
    padded_keys: bool = False  # pass kv_lengths
    spare: int = 0  # rows of q and slots of the cache that no sequence needs
    bounds: bool = False  # pass max_q_len and max_kv_len

    cache: Literal["linear", "paged"] | None = None
    page_size: int = 16
    left_padding: tuple[int, ...] | None = None
    append: bool = True
    new_lens: tuple[int, ...] | None = None  # the tokens to append, if not one for each query
    lengths_include_new: bool = False
    latent: bool = False
    v_table: bool = False
    second_pool: bool = False
    ring: tuple[int, int] | None = None  # its size and its start
    position_shift: bool = False
    beam_width: int | None = None  # the beams of a request have the same lengths
    prompt_lens: tuple[int, ...] | None = None

    fused: bool = False  # q, k and v are parts of one tensor
    qkv_bias: str = ""  # those of "qkv" that have one
    qk_norm: str = ""
    across_heads: bool = False
    logn: bool = False
    rope: Literal["neox", "gptj"] | None = None
    rope_dim: int = 0
    rope_first: int = 0
    rope_tables: bool = False  # one for each sequence
    cos_and_sin: Literal["float32", "like_q"] | None = None  # passed in place of the table
    positions: Literal["ids", "axes"] | None = None
    position_offsets: bool = False

    causal: bool | Literal["top_left"] = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    prefix_lens: tuple[int, ...] | None = None
    sink_tokens: int = 0
    block_sparse: tuple[int, int, int, int] | None = None  # the fields of foveal.BlockSparse
    block_map: tuple[int, int] | None = None  # the rows and the keys of a block
    key_list: tuple[int, int] | None = None  # the rows of a list, and the keys of an entry
    list_heads: Literal["one", "kv_heads", "heads"] = "one"
    list_counts: bool = False
    bit_mask: Literal["rows", "tensorrt_llm"] | None = None
    tree: Literal["words", "depths"] | None = None  # "depths" passes both
    mask: FloatName | Literal["bool"] | None = None
    mask_axes: str = "bhqk"  # the others broadcast, in a block map and a bit mask too
    mask_pattern: MaskPattern = "random"
    mask_lowest: bool = False  # a float mask hides with its lowest finite value, and not with -inf

    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: Literal["h", "bh"] | None = None  # the axes of the slopes
    alibi_scaled: bool = False
    alibi_symmetric: bool = False
    relative_bias: FloatName | None = None
    buckets: tuple[int, int] | None = None  # how many, and max_distance
    bidirectional: bool = False
    gate: FloatName | None = None
    gate_per_head: bool = False
    lse: bool = True
    batch_invariant: bool = False

    precision: Literal["int8", "fp8"] | None = None
    stored: Stored | None = None  # the dtype of the cache or, with none, of q, k and v
    output: Literal["e4m3", "nvfp4"] | None = None
    scale_axes: Literal["", "h", "bh"] | None = "h"  # None passes no scales; those of a cache have no "b"
    grouped_q_scale: bool = False  # q has a scale for each KV head

    layout: Layout = "contiguous"  # rows stay aligned in each
    misaligned: tuple[
        str, ...
    ] = ()  # of "q", "k", "v", "out", "mask" and so on: those whose rows start at odd addresses
    transposed: tuple[str, ...] = ()  # those whose last axis is not contiguous
    scores: Scores = "normal"
    seed: int = 0

    def __repr__(self) -> str:
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def part(self, sequences: slice) -> "Case":
        names = "q_lens", "kv_lens", "left_padding", "new_lens", "prompt_lens", "prefix_lens"
        parts: dict[str, Any] = {name: each[sequences] for name in names if (each := getattr(self, name))}
        return replace(self, **parts)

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
        return self.cache is not None or self.rows == "packed" or self.padded_keys

    @property
    def appended_lens(self) -> tuple[int, ...]:
        return (self.new_lens or self.q_lens) if self.appends else (0,) * self.batch

    @property
    def transforms(self) -> bool:
        return bool(self.qkv_bias or self.qk_norm or self.rope or self.logn)

    @property
    def has_e4m3_inputs(self) -> bool:
        return bool(self.stored and not self.cache)

    @property
    def has_nvfp4_cache(self) -> bool:
        return self.stored == "float4_e2m1fn_x2"

    @property
    def share_of_hard_rows(self) -> float:
        """The rows that get the scores which `scores` names. Where these are huge, they carry all of the error."""
        return 0.03 if self.scores == "rising_rows" else 1

    @property
    def has_huge_scores(self) -> bool:
        return self.scores not in ("normal", "peaked", "offset")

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

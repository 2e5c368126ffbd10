"""Rotary embeddings and logn. Every scaling is only a table, so the kernels know none of them."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from foveal import _core
from foveal._api._options import CopiedToGpus, own_table
from foveal._api._rope_config import RopeConfig
from foveal._runtime._arguments import Array, check_positive
from foveal._runtime._frameworks import framework_of, on_device

Style: TypeAlias = Literal["neox", "gptj"]


@dataclass(frozen=True, eq=False)
class Rope(CopiedToGpus):
    """Rotates R channels of each query and key, by the token's position.

    Args:
        table: float32 [positions, R / 2, 2], the cosine and the sine of each pair's angle; with a leading axis B, each
            sequence has its own. A table on the host is copied to a GPU when it is first used there, and after an
            edit; that call synchronises, so it cannot be captured in a graph.
        style: pair i is channels i and i + R / 2 in "neox", and channels 2 i and 2 i + 1 in "gptj".
        first_channel: the first of the R.
        axes: int32 [R / 2], for M-RoPE and vision: which of a token's several `positions` turns each pair.
        cos, sin: in place of `table`, [positions, R / 2] or with B first, both float32 or both in q's dtype. They are
            read where they lie.
    """

    table: Array | None = None
    _: KW_ONLY
    style: Style = "neox"
    first_channel: int = 0
    axes: Array | None = None
    cos: Array | None = None
    sin: Array | None = None
    _copies: dict[Any, Array] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.cos is None and self.sin is None:
            framework_of(self.table, "table")
        elif self.table is not None:
            raise ValueError("table is given with cos or sin; pass the table, or else cos and sin")
        else:
            framework_of(self.cos, "cos")
            framework_of(self.sin, "sin")
        if self.style not in ("neox", "gptj"):
            raise ValueError(f"style is {self.style!r}; use 'neox' or 'gptj'")

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        positions: int | None = None,
        length: int | None = None,
        layer_type: str | None = None,
        style: Style | None = None,
        device: Any = None,
    ) -> "Rope":
        """Builds the RoPE of a transformers model, and refuses a model or a setting that it does not know.

        Args:
            config: a transformers config, or the contents of a config.json.
            positions: the rows of the table; `max_position_embeddings` by default. A table of dynamic or longrope
                scaling ends where a longer sequence would need other frequencies.
            length: of the sequence, on which those two scalings depend; by default, any up to the trained length.
            layer_type: which layers' table, if the model has one for each type, such as "sliding_attention".
            style: by default the model's, and "neox" with no `model_type`. An unknown `model_type` needs it.
            device: a torch device for the table.
        """
        for name, count in ("positions", positions), ("length", length):
            if count is not None:
                check_positive(name, count)
        settings = RopeConfig(config, layer_type, style)
        scaling, axes = settings.scaling(length), settings.axes()
        rows = positions or max(settings.max_length(), length or 0)
        if length or not positions:  # more positions with no length are ambiguous, and the core refuses them
            rows = min(rows, _core.max_rope_positions(scaling, length) or rows)
        table = np.empty((rows, settings.pairs(), 2), np.float32)
        _core.fill_rope_table(table, settings.theta(), scaling, length)
        return cls(
            own_table(settings.adjust(table), device),
            style=style or ("gptj" if settings.interleaves_pairs() else "neox"),
            first_channel=settings.first_channel(),
            axes=None if axes is None else own_table(np.array(axes, np.int32), device),
        )


def logn_table(positions: int, trained_length: int, *, device: Any = None) -> Array:
    """The usual value of `logn`: max(1, ln(p + 1) / ln(trained_length)) for each position p, on a torch device."""
    check_positive("positions", positions)
    table = np.empty(positions, np.float32)
    _core.fill_logn_table(table, trained_length)
    return on_device(table, device)
